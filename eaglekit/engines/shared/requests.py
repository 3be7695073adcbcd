"""What a release makes of a deployment's requests and its KV cache, whatever drafts for it."""

from eaglekit.engines.catalogue import GATING_ENGINES
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.reading import Attempt
from eaglekit.engines.releases.faults import has_fault
from eaglekit.engines.releases.release import Fault
from eaglekit.findings import Code, Finding
from eaglekit.options import CACHE_DTYPES

_LATER = "Use a later release, or leave that setting out."


def _check_sampling(attempt: Attempt, deployment: Deployment, method: str) -> None:
    release, samplings = attempt.release, deployment.samplings
    has_penalties = any(each.has_penalties for each in samplings)
    is_stated = {
        "min_p": any(each.min_p and not each.greedy for each in samplings),
        "logit_bias": any(each.logit_bias for each in samplings),
        "min_tokens": any(each.min_tokens for each in samplings),
    }
    name = next(filter(is_stated.get, is_stated), None)
    if name in ("min_p", "logit_bias") and has_fault(Fault.REFUSES_MIN_P_AND_BIAS, release, method):
        attempt.crashes(Code.ENGINE_SAMPLING, f"refuses a request with {name} while it speculates.", fix=_LATER)
    if name and has_fault(Fault.DROPS_MIN_P_AND_BIAS, release, method):
        attempt.is_not_covered(f"does not keep to {name} while it speculates.", _LATER, Code.ENGINE_SAMPLING)
    if has_penalties and release.engine not in GATING_ENGINES:
        attempt.is_not_covered("is not covered by eaglekit with penalties.")
    if has_penalties and has_fault(Fault.NO_DRAFTS_UNDER_PENALTIES, release, method):
        attempt.loses_acceptance(Code.ENGINE_SAMPLING, "drafts nothing for a request with a penalty.", fix=_LATER)
    if has_penalties and has_fault(Fault.LOOSE_PENALTIES, release, method):
        predicate = "does not keep to penalties within a round, so its answers are not the target's."
        attempt.is_not_covered(predicate, _LATER, Code.ENGINE_SAMPLING)


def _check_drawing(attempt: Attempt, deployment: Deployment, method: str) -> None:
    release = attempt.release
    can_sample = release.samples_drafts and not has_fault(Fault.ONLY_LIKELIEST_DRAFTS, release, method)
    if deployment.is_drawing and not can_sample:
        attempt.is_not_covered("has no option to sample these drafts.", "Leave out --sample-drafts.")


def _check_cache(attempt: Attempt, deployment: Deployment, method: str) -> None:
    release, dtype, target = attempt.release, deployment.settings.kv_cache_dtype, deployment.target
    fix = "Choose another --kv-cache-dtype."
    if dtype is None:
        return
    if dtype not in CACHE_DTYPES:
        attempt.is_not_covered(f"is not covered by eaglekit with a KV cache in {dtype}.")
    elif dtype not in release.cache_dtypes and dtype != target.cache_dtype:
        attempt.fails_to_start(Code.ENGINE_CACHE, f"has no KV cache in {dtype}.", fix=fix)
    elif dtype == "fp8_ds_mla" and not target.text.values.get("kv_lora_rank"):
        attempt.fails_to_start(Code.ENGINE_CACHE, f"has {dtype} only for a target with latent attention.", fix=fix)
    elif dtype == "fp8_ds_mla" and has_fault(Fault.ONE_CACHE_DTYPE, release, method):
        predicate = f"gives the drafter the target's KV cache type, {dtype}, which its attention cannot use."
        attempt.fails_to_start(Code.ENGINE_CACHE, predicate, fix=_LATER)
    elif dtype == "fp8_e5m2" and release.engine == "vllm" and _has_fp8_scales(deployment):
        attempt.fails_to_start(Code.ENGINE_CACHE, f"takes no KV cache in {dtype} for an FP8 checkpoint.", fix=fix)


def _has_fp8_scales(deployment: Deployment) -> bool:
    quantization = deployment.target.quantization
    return bool(quantization and (quantization.method in ("fp8", "modelopt") or quantization.cache_dtype))


def check_requests(attempt: Attempt, deployment: Deployment, method: str) -> None:
    """`method` is named as in the releases' faults."""
    _check_sampling(attempt, deployment, method)
    _check_drawing(attempt, deployment, method)
    _check_cache(attempt, deployment, method)


def check_sampler(deployment: Deployment) -> list[Finding]:
    """A trace or a baseline keeps the meaning that its settings had, and a run that names no engine has vLLM's."""
    engine, sampled_as = deployment.release.engine, "sglang" if deployment.settings.as_sglang else "vllm"
    is_asked = deployment.engines.is_asking and engine in GATING_ENGINES
    if not is_asked or engine == sampled_as or not any(each.penalty_differs_by_engine for each in deployment.samplings):
        return []
    message = f"The repetition penalty was applied as in {sampled_as}, not {engine}. Only vLLM's counts the prompt."
    return [Finding(Code.TRACE_MISMATCH, message, fix=f"Measure or record with --engine {engine}.", undecided=True)]
