"""The number type that an engine gives a drafter beside a float16 target, whose range ends at 65,504."""

from dataclasses import replace

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import EngineReading, Verdict
from eaglekit.engines.releases.release import Fault
from eaglekit.findings import Code, as_warning, errors

_IN_BFLOAT16 = "Serve the target with --dtype bfloat16."


def _stays_in_bfloat16(loading: Loading) -> bool:
    home, key = loading.checkpoint.config.first_stated(("dtype", "torch_dtype"))
    is_bfloat16 = home.text(key) == "bfloat16" if key else loading.trained.dtype == "BF16"
    return is_bfloat16 and loading.has(Fault.KEEPS_BFLOAT16)


def choose_drafter_dtype(loading: Loading, drafter: Drafter) -> None:
    """Block drafters are known to overflow there, so only a measurement can pass one."""
    served = loading.deployment.launch_dtype or loading.target.dtype
    if served != "float16" or loading.release.container == "gguf":
        return
    loading.dtype = "bfloat16" if _stays_in_bfloat16(loading) else "float16"
    if loading.dtype == "float16" and drafter.method.drafts_in_one_pass:
        predicate = "runs the drafter in the target's float16, where its activations can overflow."
        loading.is_not_covered(predicate, f"`eaglekit validate` measures it in that type. {_IN_BFLOAT16}", Code.FLOAT16)


def may_overflow(reading: EngineReading) -> bool:
    return any(each.code is Code.FLOAT16 for each in errors(reading.findings))


def with_overflow_settled(reading: EngineReading) -> EngineReading:
    """By a measurement in float16, which reports an overflow itself, or by a launch in bfloat16."""
    findings = tuple(
        replace(as_warning(each), consequence="", verdict=Verdict.FINE.value, fix=_IN_BFLOAT16)
        if each.code is Code.FLOAT16
        else each
        for each in reading.findings
    )
    return replace(reading, findings=findings, verdict=reading.verdict if errors(findings) else Verdict.FINE)
