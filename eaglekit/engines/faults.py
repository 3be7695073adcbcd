"""Whether a known fault strikes, which in vLLM also depends on the model runner that a target gets."""

from collections.abc import Sequence
from itertools import pairwise

from eaglekit.engines.facts import Fact
from eaglekit.engines.families import family_of
from eaglekit.engines.release import Fault, Release, matches
from eaglekit.files.tensors import compare
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


def _has_mixed_blocks(drafter: Drafter) -> bool:
    return drafter.method.drafts_blocks and len(set(drafter.attention.windows)) > 1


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
    return drafter.method.drafts_blocks and any(compare(*pair) == "different" for pair in pairwise(norms))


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
