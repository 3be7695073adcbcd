"""Safe transform: keep an engine from quantizing the draft modules whose weights are plain."""

from collections.abc import Sequence

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared.quantization import (
    LISTING_METHODS,
    Module,
    plain_modules,
    quantizes,
    refuse_slow_patterns,
    runtime_modules,
    with_ignored,
)
from eaglekit.findings import Code, listing
from eaglekit.io.quantization.config import Quantization

_NAME = "ignore list"
_ASKED = "--ignore-list asks for it"


def _modules(plan: PlanBuilder, releases: Sequence[Release]) -> list[Module]:
    classes = plan.classes()
    return [module for release in releases for module in runtime_modules(classes[release], plan.drafter, plan.target)]


def _names(modules: Sequence[Module]) -> list[str]:
    return list(dict.fromkeys(name for module in modules for name in module.names))


def _refuse_overreach(plan: PlanBuilder, before: Quantization, after: Quantization) -> None:
    modules = {name.rpartition(".")[0] for name in plan.target.tensors() if ".layers." in name}
    before.refuse_slow_patterns(modules)
    if caught := sorted(name for name in modules if quantizes(before, name) and not quantizes(after, name)):
        message = f"An ignore list for the draft layers would also cover the target's {listing(caught)}."
        raise Refusal(message, "Use vLLM 0.11.1 or later, which needs no list there.", Code.QUANTIZATION_SCOPE)


def _list_in_target(plan: PlanBuilder, quantization: Quantization, releases: Sequence[Release], *, why: str) -> None:
    # fc and the head are left out: only later releases quantize them, and those read the drafter's config.
    modules = [module for module in _modules(plan, releases) if module.weight.startswith("layers.")]
    refuse_slow_patterns(quantization, modules)
    if not any(quantizes(quantization, name) for name in _names(modules)):
        plan.skipped(_NAME, "the target's list covers the draft layers already")
        return
    if not plan.options.target_out:
        message = f"The ignore list must go into the target's config: {why}."
        raise Refusal(message, "Pass --target-out DIR for an overlay of the target with that change.")

    listed = with_ignored(quantization, modules)
    _refuse_overreach(plan, quantization, listed)
    plan.target_changes.quantization = listed
    plan.did(_NAME, f"added the draft layers to the target's {quantization.method} ignore list", why)


def _name_packed_modules(listed: Quantization, packed: Sequence[Module]) -> None:
    """The config must choose them by their names at run time, which are not those in the file."""
    if listed.method == "gptq":  # left to itself, vLLM infers this allow-list from the file
        listed.config["modules_in_block_to_quantize"] = [_names(packed)]
    if listed.method == "compressed-tensors":
        groups = list(listed.config.get("config_groups", {}).values())
        if len(groups) == 1:
            groups[0]["targets"] += [name for name in _names(packed) if not quantizes(listed, name)]


def _list_in_drafter(plan: PlanBuilder, quantization: Quantization, releases: Sequence[Release], *, why: str) -> None:
    modules = _modules(plan, releases)
    refuse_slow_patterns(quantization, modules)
    plain = plain_modules(plan.drafter, modules)
    listed = with_ignored(quantization, plain)
    if packed := [module for module in modules if module not in plain]:
        _name_packed_modules(listed, packed)

    if listed == plan.drafter.quantization:
        plan.skipped(_NAME, "the drafter's list covers its plain modules already")
    else:
        plan.set_options(quantization=listed)
        plan.did(_NAME, f"listed the plain draft modules in the drafter's {listed.method} config", why)


def normalise_ignore_list(plan: PlanBuilder) -> None:
    own, inherited = plan.drafter.quantization, plan.target.quantization
    if inherited and inherited.method not in LISTING_METHODS:
        inherited = None
    is_asked = plan.options.ignore_list
    namings = {release: each.quantizable for release, each in plan.classes().items() if each.quantizable}
    by_target = [release for release, naming in namings.items() if naming.owner == "target"]
    by_drafter = [release for release, naming in namings.items() if naming.owner == "drafter"]
    after_target = [release for release, naming in namings.items() if naming.follows_target_layers]

    if inherited and by_target:
        why = f"{by_target[0].name} builds draft layers with the target's quantization"
        _list_in_target(plan, inherited, by_target, why=why)
    elif inherited and is_asked and plan.options.target_out and after_target:
        _list_in_target(plan, inherited, after_target, why=_ASKED)

    if own and by_drafter:
        _list_in_drafter(plan, own, by_drafter, why="the engine matches its own names for the modules")
    elif inherited and is_asked and by_drafter and not plan.options.layout:
        _list_in_drafter(plan, inherited, by_drafter, why=_ASKED)

    if plan.mentions(_NAME):
        return
    if inherited:
        plan.skipped(_NAME, "no chosen engine applies the target's quantization to a plain drafter")
    else:
        plan.skipped(_NAME, "nothing is quantized by a method that needs one")
