"""What a release's data means for one drafter and target: the class that serves the target, the model runner that it
gets, the known faults that strike, and what `convert` must do about them."""

from collections.abc import Sequence
from itertools import pairwise

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts.unsupported import family_stem
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.releases.release import Fact, Fault, Release, matches
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import compare

_GENERIC = "LlamaForCausalLM"  # says no more than a model type that has a class of its own


def _named_like(known: frozenset[str], config: Fields) -> str | None:
    """For a config that names no class, as that of a language model inside a multimodal one."""
    stem = family_stem(config.text("model_type") or "")
    is_multimodal = "vision_config" in config
    alike = sorted(name for name in known if family_stem(name) == stem)
    return max(alike, key=lambda name: name.endswith("Generation") == is_multimodal, default=None)


def _class_of(release: Release, config: Fields) -> str | None:
    known = release.fact(Fact.TARGETS)
    names = config.texts("architectures")
    stated = next((name for name in names if name in known), None)
    if names and not stated:
        return None
    if stated and (stated != _GENERIC or config.text("model_type") == "llama"):
        return stated
    return _named_like(known, config) or (stated if config.text("model_type") in (None, "llama") else None)


def family_of(release: Release, target: Target) -> str | None:
    """None if the release has no class of its own for it."""
    return _class_of(release, target.config)


def decoder_family_of(release: Release, target: Target) -> str | None:
    """The same, but for a wrapper that of the language model inside it."""
    family = family_of(release, target)
    return _class_of(release, target.text) if family in release.fact(Fact.WRAPPERS) else family


def _has_mixed_blocks(drafter: Drafter) -> bool:
    return isinstance(drafter.method, DFlash) and len(set(drafter.attention.windows)) > 1


def _fault_names(release: Release, drafter: Drafter) -> set[Fault | None]:
    return {fault.name for fault in release.faults if matches(drafter.method.name, fault.methods)}


def needs_newer_runner(release: Release, drafter: Drafter) -> bool:
    """A GPU then gets that runner, whatever the target."""
    names = _fault_names(release, drafter)
    is_for_windows = Fault.NEWER_RUNNER_FOR_MIXED_WINDOWS in names and _has_mixed_blocks(drafter)
    return is_for_windows or Fault.NEEDS_NEWER_RUNNER in names


def runs_older_runner(release: Release, drafter: Drafter, target: Target) -> bool:
    names = _fault_names(release, drafter)
    if release.runner == "cpu" or Fault.OLDER_RUNNER_ALWAYS in names:
        return True
    if needs_newer_runner(release, drafter):
        return False
    if Fault.OLDER_RUNNER_IF_QUANTIZED in names and target.quantization:
        return True
    if Fault.OLDER_RUNNER_UNLESS_LISTED in names or (Fault.OLDER_RUNNER_FOR_EXPERTS in names and target.has_experts):
        return family_of(release, target) not in release.fact(Fact.NEWER_RUNNER)
    return False


def loses_key_norms(release: Release, drafter: Drafter) -> bool:
    """A CPU kernel gives every layer's context the first layer's k_norm."""
    if release.runner != "cpu" or Fault.SHARES_FIRST_KEY_NORM not in _fault_names(release, drafter):
        return False
    norms = [tensor for name, tensor in drafter.weights.items() if name.endswith(".self_attn.k_norm.weight")]
    return isinstance(drafter.method, DFlash) and any(compare(*pair) == "different" for pair in pairwise(norms))


def without_unable_runners(releases: Sequence[Release], drafter: Drafter) -> tuple[Release, ...]:
    """A release that was named without a runner is judged on a GPU alone, if only that can run the drafter."""
    on_gpu = {release.number for release in releases if release.runner == "gpu"}

    def is_unable(release: Release) -> bool:
        if release.runner != "cpu" or release.number not in on_gpu:
            return False
        return needs_newer_runner(release, drafter) or loses_key_norms(release, drafter)

    return tuple(release for release in releases if not is_unable(release))


def strikes(name: Fault, release: Release, drafter: Drafter, target: Target) -> bool:
    faults = [fault for fault in release.faults if fault.name is name and matches(drafter.method.name, fault.methods)]
    return any(
        fault.runner is None or (fault.runner == "older") == runs_older_runner(release, drafter, target)
        for fault in faults
    )


def has_fault(name: Fault, release: Release, method: str) -> bool:
    """For what depends on neither the drafter's files nor the target. A GPU is taken to get the newer runner."""
    runners = (None, "older" if release.runner == "cpu" else "newer")
    return any(
        each.name is name and matches(method, each.methods) and each.runner in runners for each in release.faults
    )


def needs_equal_pages(release: Release, drafter: Drafter, target: Target) -> bool:
    return strikes(Fault.EQUAL_CACHE_PAGES, release, drafter, target) and len(target.layer_types) > 1


def missing_image_field(release: Release, target: Target) -> str | None:
    """The release's name for the image token, if the target's config states it only under another."""
    field = release.image_token_field
    if field and target.multimodal and target.image_token is not None and field not in target.config:
        return field
    return None


def unshifted_aux_layers(release: Release, drafter: Drafter, target: Target) -> tuple[int, ...]:
    """The nested ids for a class that adds 1 only if the first is 1. Empty where the usual ids will do."""
    aux_layers = drafter.method.aux_layers
    if (
        not aux_layers
        or aux_layers[0] == 2
        or family_of(release, target) not in release.fact(Fact.SHIFTED_ONLY_FROM_ONE)
    ):
        return ()
    return aux_layers[::-1] if aux_layers[0] == 1 else aux_layers  # it takes the states in order of depth either way
