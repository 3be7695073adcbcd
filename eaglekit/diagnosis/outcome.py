"""What a diagnosis found. It needs no torch, so that a report can describe it."""

from dataclasses import dataclass

from eaglekit.diagnosis.evidence import Cause, Evidence
from eaglekit.findings import Finding
from eaglekit.measure.counters import Acceptance
from eaglekit.recipe.options import Overrides


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    cause: Cause | None
    is_repair: bool  # false for a drafter that is best left alone
    overrides: Overrides  # the user's, with the repair on top
    before: Acceptance | None  # None where the drafter cannot run as its files stand
    after: Acceptance | None
    held_out_before: float | None
    held_out_after: float | None
    likelihood_gain: float | None
    hypotheses_tried: int
    evidence: Evidence
    findings: tuple[Finding, ...]
