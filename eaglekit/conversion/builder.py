"""A plan while it is being made. Each transform either changes it and says why, or says why it was not needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from eaglekit.conversion.target_changes import TargetChanges
from eaglekit.engines.faults import strikes
from eaglekit.engines.release import DrafterClass, Fault, Release
from eaglekit.files.tensors import Tensor
from eaglekit.findings import Code, Finding
from eaglekit.recipe.options import Conversion, Serving
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


@dataclass(frozen=True, slots=True)
class Step:
    transform: str
    applied: bool
    what: str
    why: str = ""


class Refusal(Exception):
    """No files would do what was asked."""

    def __init__(self, message: str, fix: str, code: Code = Code.CANNOT_CONVERT) -> None:
        super().__init__(message)
        self.finding = Finding(code, message, fix=fix)


@dataclass(frozen=True, slots=True)
class Publication:
    """What a folder that is to be published calls a local target."""

    target: str  # where a config must name one
    base_model: str | None  # the Hub id that the user states for it


@dataclass(slots=True, kw_only=True)
class PlanBuilder:
    drafter: Drafter
    target: Target
    releases: tuple[Release, ...]
    options: Conversion
    serving: Serving
    publication: Publication | None = None
    is_trial: bool = False  # only to learn whether it would succeed: large tables are sampled
    target_changes: TargetChanges = field(default_factory=TargetChanges)
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def classes(self, drafter: Drafter | None = None) -> dict[Release, DrafterClass]:
        """The class that would serve the drafter, in each chosen release that has one."""
        found = {release: release.class_for(drafter or self.drafter) for release in self.releases}
        return {release: drafter_class for release, drafter_class in found.items() if drafter_class}

    def struck_by(self, fault: Fault) -> list[Release]:
        return [release for release in self.releases if strikes(fault, release, self.drafter, self.target)]

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.drafter = self.drafter.with_weights(weights)

    def drop_weights(self, *names: str) -> None:
        self.drafter = self.drafter.without(*names)

    def set_options(self, **options: Any) -> None:
        self.drafter = self.drafter.with_options(**options)

    def did(self, transform: str, what: str, why: str) -> None:
        self.steps.append(Step(transform, True, what, why))

    def skipped(self, transform: str, why: str) -> None:
        self.steps.append(Step(transform, False, "not needed", why))

    def mentions(self, transform: str) -> bool:
        return any(step.transform == transform for step in self.steps)

    def warn_of_loss(self, message: str) -> None:
        self.findings.append(Finding(Code.LOSSY, message, "warning"))
