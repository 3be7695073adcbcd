"""The one record that every command returns and every format renders. Its JSON is a contract: keys are only added."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypedDict

from eaglekit.conversion.builder import Step
from eaglekit.findings import Finding, errors, redacted
from eaglekit.measure.answers import AnswersSummary, Sample
from eaglekit.measure.diagnosis.evidence import Cause, Evidence
from eaglekit.measure.estimate import Estimate
from eaglekit.measure.gates.baseline import REPORT_VERSION, BaselineComparison
from eaglekit.measure.gates.server import ServerComparison
from eaglekit.measure.metrics import Acceptance
from eaglekit.measure.tally import LiveSummary, LookupComparison, Stopping
from eaglekit.recording.forecast import Forecast
from eaglekit.rules import as_reported
from eaglekit.trace.records import TraceSummary

Compared = Literal["drafters", "checkpoints", "targets", "trees"]


@dataclass(frozen=True, slots=True)
class Value:
    value: Any
    source: str


@dataclass(frozen=True, slots=True)
class DrafterSummary:
    name: str
    revision: str | None
    layout: str
    kind: str
    values: dict[str, Value]
    method: str = ""  # finer than `kind`, which is what an engine's launch option calls it
    target: str | None = None  # the one that it names; only `inspect` looks for it


@dataclass(frozen=True, slots=True)
class TargetSummary:
    name: str
    revision: str | None
    model_type: str
    layers: int
    width: int
    vocabulary: int
    quantization: str | None


@dataclass(frozen=True, slots=True)
class EngineVerdict:
    engine: str
    verdict: str
    codes: tuple[str, ...]
    launch: str | None


@dataclass(frozen=True, slots=True)
class Change:
    what: str
    before: Any
    after: Any


@dataclass(frozen=True, slots=True)
class Upgrade:
    """What going from one release of an engine to a later one changes for a drafter."""

    before: EngineVerdict
    after: EngineVerdict
    outcome: Literal["breaks", "mends", "changes", "no change", "unknown"]
    appeared: tuple[Finding, ...] = ()
    gone: tuple[Finding, ...] = ()
    changes: tuple[Change, ...] = ()  # in what the engine builds, and in the launch command


@dataclass(frozen=True, slots=True)
class ConversionSummary:
    output: str
    target_out: str | None
    written: bool
    steps: tuple[Step, ...]
    tensors: dict[str, str]
    acceptance_length_before: float | None = None  # these two around a lossy transform
    acceptance_length_after: float | None = None


@dataclass(frozen=True, slots=True)
class Diagnosis:
    overrides: dict[str, Any]  # the repair; empty for a drafter that is best left alone
    acceptance_length_before: float | None
    acceptance_length_after: float | None
    held_out_before: float | None
    held_out_after: float | None
    likelihood_gain: float | None
    readings_tried: int
    evidence: Evidence
    recipe: str | None
    cause: Cause | None = None  # the most likely one; None for a sound drafter


@dataclass(frozen=True, slots=True)
class Comparison:
    """What the child reports differ in. Each is held against the `reference`: the best, or of targets the first."""

    of: Compared
    reference: str | None  # None when nothing could be measured
    tied: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Standing:
    """`change` and its paired 95% `interval` are shares of the reference's tokens for each pass. Among trees, and
    drafters whose steps cost differently, the `outcome` is that of `relative_speed`: its speed over the reference's."""

    outcome: Literal["reference", "tied", "better", "worse", "undecided"]
    change: float
    interval: tuple[float, float] | None
    prompts: int
    relative_speed: float | None = None


@dataclass(frozen=True, slots=True)
class NextStep:
    """`command` has a shell variable for each private value. `for_terminal` has the value, and is not stored."""

    purpose: str
    command: str
    for_terminal: str | None = field(default=None, repr=False)


class Sections(TypedDict, total=False):
    """Parts of a report. A command gathers them, and builds its report once, at the end."""

    drafter: DrafterSummary | None
    target: TargetSummary | None
    engines: tuple[EngineVerdict, ...] | None
    conversion: ConversionSummary | None
    acceptance: Acceptance | None
    estimate: Estimate | None
    ngram: LookupComparison | None
    live: LiveSummary | None
    stopping: Stopping | None
    baseline: BaselineComparison | None
    server: ServerComparison | None
    trace: TraceSummary | None
    answers: AnswersSummary | None
    samples: tuple[Sample, ...] | None
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """`reports` holds one child for each of a fleet, or for each thing that is compared. Drafters and trees come best
    first, a training run's checkpoints by step, and targets as they were given."""

    schema_version: int = REPORT_VERSION
    command: str
    passed: bool = field(init=False, default=False)
    findings: tuple[Finding, ...] = ()
    name: str | None = None
    acceptance: Acceptance | None = None
    estimate: Estimate | None = None
    ngram: LookupComparison | None = None
    drafter: DrafterSummary | None = None
    target: TargetSummary | None = None
    engines: tuple[EngineVerdict, ...] | None = None
    upgrades: tuple[Upgrade, ...] | None = None
    conversion: ConversionSummary | None = None
    live: LiveSummary | None = None
    stopping: Stopping | None = None
    baseline: BaselineComparison | None = None
    server: ServerComparison | None = None
    diagnosis: Diagnosis | None = None
    trace: TraceSummary | None = None
    forecast: Forecast | None = None  # of a dry run
    answers: AnswersSummary | None = None
    samples: tuple[Sample, ...] | None = None
    reports: tuple["Report", ...] | None = None
    comparison: Comparison | None = None
    standing: Standing | None = None
    step: int | None = None  # of training
    next_steps: tuple[NextStep, ...] | None = None
    notes: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name and redacted(self.name))
        object.__setattr__(self, "findings", as_reported(self.findings))
        object.__setattr__(self, "passed", not errors(self.findings) and all(child.passed for child in self.deciding))

    @property
    def deciding(self) -> tuple["Report", ...]:
        """The children that must all pass. A training run is judged by its best checkpoint, whose findings it has."""
        if self.comparison and self.comparison.of == "checkpoints":
            return ()
        return self.reports or ()

    @property
    def exit_code(self) -> int:
        """0 passed; 1 an error or a failed gate; 2 could not run or could not decide."""
        codes = {2 if finding.undecided else 1 for finding in errors(self.findings)}
        codes |= {child.exit_code for child in self.deciding}
        return min(codes - {0}, default=0)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. A section that does not apply is left out."""
        whole = asdict(self)
        for step in whole["next_steps"] or ():
            del step["for_terminal"]
        if self.reports:
            whole["reports"] = [report.to_dict() for report in self.reports]
        kept = {column.name: whole[column.name] for column in fields(self) if whole[column.name] is not None}
        plain: dict[str, Any] = json.loads(json.dumps(kept, default=str))
        return plain
