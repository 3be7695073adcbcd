"""What measuring one drafter gives. It needs no torch, so that a report can hold it."""

from dataclasses import dataclass

from eaglekit.findings import Finding
from eaglekit.measure.tally import Tally


@dataclass(frozen=True, slots=True)
class LiveSummary:
    """Seconds are those of generation, prefill included and loading not."""

    seconds: float
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    identical_share: float
    near_ties: int
    differences: int
    replayed_acceptance_length: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    tally: Tally
    skipped: int = 0  # requests that were too long
    findings: tuple[Finding, ...] = ()
    live: LiveSummary | None = None
    drafting_cost: float | None = None  # of a whole round, as timed against its verification
