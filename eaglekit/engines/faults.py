"""Whether a known fault strikes, which in vLLM also depends on the model runner that a target gets."""

from eaglekit.engines.facts import Fact
from eaglekit.engines.families import family_of
from eaglekit.engines.release import Fault, Release, matches
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


def runs_older_runner(release: Release, target: Target) -> bool:
    if release.runner == "cpu":
        return True
    names = {fault.name for fault in release.faults}
    if Fault.OLDER_RUNNER_IF_QUANTIZED in names and target.quantization:
        return True
    if Fault.OLDER_RUNNER_UNLESS_LISTED in names or (Fault.OLDER_RUNNER_FOR_EXPERTS in names and target.has_experts):
        return family_of(release, target) not in release.fact(Fact.NEWER_RUNNER)
    return False


def strikes(name: Fault, release: Release, drafter: Drafter, target: Target) -> bool:
    for fault in release.faults:
        if fault.name is name and matches(drafter.method.name, fault.methods):
            return fault.runner is None or (fault.runner == "older") == runs_older_runner(release, target)
    return False
