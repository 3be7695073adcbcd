"""Safe transform: keep an engine from quantizing plain draft modules, and dequantize where it cannot load them."""

from dataclasses import replace

from eaglekit.conversion.work import Refusal, Work
from eaglekit.engines import sglang, vllm_serving
from eaglekit.engines.quantization import METHODS, Module, plain_modules, quantizes, refuse_slow_patterns, with_ignored
from eaglekit.engines.reading import Profile
from eaglekit.files.quantized import Quantization
from eaglekit.findings import Code, Finding, listing

_NAME = "ignore list"


def _loads_quantized(profile: Profile, work: Work, method: str) -> bool:
    weights = work.drafter.weights
    quantizable = {module.weight for module in _modules(profile, work)}
    outside = any(t.parts and not name.startswith("layers.") and name not in quantizable for name, t in weights.items())
    if profile.engine == "trtllm":
        return method == "modelopt"
    by_stage = work.serving.pipeline_parallel and vllm_serving.counts_stage_layers(profile, work.drafter)
    newer_vllm = profile.engine == "vllm" and not vllm_serving.is_old(profile) and not by_stage
    return (newer_vllm or profile.engine == "sglang") and not outside


def _modules(profile: Profile, work: Work) -> list[Module]:
    if profile.engine == "vllm":
        return vllm_serving.modules(profile, work.drafter, work.target)
    return sglang.modules(work.drafter) if profile.engine == "sglang" else []


def dequantize_if_needed(work: Work, stored: frozenset[str]) -> None:
    """`stored` names the weights that were quantized before the other transforms."""
    drafter, quantization = work.drafter, work.drafter.quantization
    if not quantization:
        return
    unable = [profile.name for profile in work.profiles if not _loads_quantized(profile, work, quantization.method)]
    reasons = {
        f"{listing(unable)} cannot load them as they are": unable,
        f"the {work.options.layout} layout holds plain weights": work.options.layout,
        "a transform changed quantized weights": any(
            n in drafter.weights and not drafter.weights[n].parts for n in stored
        ),
        "--dtype asks for plain weights": work.options.dtype,
    }
    if why := next((why for why, applies in reasons.items() if applies), None):
        work.change({name: replace(tensor, parts={}) for name, tensor in drafter.weights.items()}, quantization=None)
        work.did("quantization", f"dequantized the {quantization.method} weights to float32", why)
        if quantization.rounds_activations:
            work.findings.append(
                Finding(Code.LOSSY, "The dequantized drafter no longer rounds activations.", "warning")
            )


def _list_in_target(work: Work, quantization: Quantization, profiles: list[Profile], why: str) -> None:
    target = work.target
    # fc and the head are left out: only later releases quantize them, and those read the drafter's config.
    modules = [m for profile in profiles for m in _modules(profile, work) if m.weight.startswith("layers.")]
    refuse_slow_patterns(quantization, modules)
    if not any(quantizes(quantization, name) for module in modules for name in module.names):
        work.skipped(_NAME, "the target's list covers the draft layers already")
        return
    if work.serving.pipeline_parallel and any(vllm_serving.counts_stage_layers(p, work.drafter) for p in profiles):
        raise Refusal(
            f"Under pipeline parallelism {profiles[0].name} gives the draft layer the name of a target layer, "
            "so no ignore list can cover the one without the other.",
            "Use vLLM 0.35, or serve without pipeline parallelism.",
            Code.QUANTIZATION_SCOPE,
        )
    work.require_target_out(f"The ignore list must go into the target's config: {why}")
    listed = with_ignored(quantization, modules)
    names = {name.rpartition(".")[0] for name in target.tensors() if ".layers." in name}
    quantization.refuse_slow_patterns(names)
    if caught := sorted(name for name in names if quantizes(quantization, name) and not quantizes(listed, name)):
        message = f"An ignore list for the draft layers would also cover the target's {listing(caught)}."
        raise Refusal(message, "Use vLLM 0.32 or later, which needs no list there.", Code.QUANTIZATION_SCOPE)
    work.target_changes.quantization = listed
    work.did(_NAME, f"added the draft layers to the target's {quantization.method} ignore list", why)


def _list_in_drafter(work: Work, quantization: Quantization, profiles: list[Profile], why: str) -> None:
    modules = [module for profile in profiles for module in _modules(profile, work)]
    refuse_slow_patterns(quantization, modules)
    plain = plain_modules(work.drafter, modules)
    listed = with_ignored(quantization, plain)
    if listed.method == "gptq" and (packed := [module for module in modules if module not in plain]):
        # Left to itself, vLLM infers this allow-list from names in the file, which are not the runtime's.
        names = [name for module in packed for name in module.names]
        listed.config["modules_in_block_to_quantize"] = [list(dict.fromkeys(names))]
    if listed.method == "compressed-tensors" and work.drafter.quantization:
        _target_runtime_names(listed, [module for module in modules if module not in plain])
    if listed == work.drafter.quantization:
        work.skipped(_NAME, "the drafter's list covers its plain modules already")
    else:
        work.change(quantization=listed)
        work.did(_NAME, f"listed the plain draft modules in the drafter's {listed.method} config", why)


def _target_runtime_names(listed: Quantization, packed: list[Module]) -> None:
    """A single scheme that targets names in the file must also target the names at run time."""
    groups = list(listed.config.get("config_groups", {}).values())
    if len(groups) == 1:
        groups[0]["targets"] += [name for module in packed for name in module.names if not quantizes(listed, name)]


def normalise_ignore_list(work: Work) -> None:
    own, inherited, forced = work.drafter.quantization, work.target.quantization, work.options.ignore_list
    inherited = inherited if inherited and inherited.method in METHODS else None
    older = [p for p in work.profiles if vllm_serving.follows_target_quantization(p, work.drafter)]
    newer = [p for p in work.profiles if p.engine in ("vllm", "sglang") and p not in older]
    steps = len(work.steps)
    if inherited and older:
        _list_in_target(work, inherited, older, f"{older[0].name} builds draft layers with the target's quantization")
    elif inherited and forced and work.options.target_out and work.wants("vllm"):
        _list_in_target(work, inherited, [p for p in newer if p.engine == "vllm"], "--ignore-list asks for it")
    if own and newer:
        _list_in_drafter(work, own, newer, "the engine matches its own names for the modules")
    elif inherited and forced and newer and not work.options.layout:
        _list_in_drafter(work, inherited, newer, "--ignore-list asks for it")
    if len(work.steps) == steps:
        plain = "no chosen engine applies the target's quantization to a plain drafter"
        work.skipped(_NAME, plain if inherited else "nothing is quantized by a method that needs one")
