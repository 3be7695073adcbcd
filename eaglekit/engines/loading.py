"""One release of an engine, while it loads one drafter's files."""

from dataclasses import dataclass, field

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.reading import Attempt, EngineReading, Stop, Verdict
from eaglekit.engines.releases.faults import strikes
from eaglekit.engines.releases.release import Fault
from eaglekit.findings import Code
from eaglekit.io.formats.checkpoint import Checkpoint


@dataclass(slots=True)
class Loading(Attempt):
    """One release loading one checkpoint."""

    checkpoint: Checkpoint
    trained: Drafter  # it settles only the launch options, such as the method; the engine reads the files
    deployment: Deployment
    applicable: bool = True
    misread: list[str] = field(default_factory=list)
    longest_request: int | None = None
    dtype: str | None = None

    @property
    def target(self) -> Target:
        return self.deployment.target

    def has(self, fault: Fault) -> bool:
        return strikes(fault, self.release, self.trained, self.target)

    def fails_to_draft(self, code: Code, predicate: str, **details: str) -> None:
        """Its first pass through the drafter fails, whatever the tokens."""
        self._note(Verdict.NO_START if self.has(Fault.DRAFTS_AT_START) else Verdict.CRASHES, code, predicate, details)

    def stop(self, code: Code, predicate: str, **details: str) -> Stop:
        """It fails to start. Raise the result."""
        self.fails_to_start(code, predicate, **details)
        return Stop()

    def stop_judging(self, predicate: str) -> Stop:
        """eaglekit cannot follow the engine any further. Raise the result."""
        self.is_not_covered(predicate)
        return Stop()

    def out_of_scope(self, predicate: str, fix: str) -> Stop:
        self.applicable = False
        return self.stop(Code.ARCHITECTURE, predicate, fix=fix)

    def reading(self, drafter: Drafter | None) -> EngineReading:
        return EngineReading(
            release=self.release,
            verdict=self.verdict,
            drafter=drafter if self.verdict.runs else None,
            findings=tuple(self.findings),
            applicable=self.applicable,
            is_complete=drafter is not None,
            misread=tuple(self.misread),
            longest_request=self.longest_request,
            dtype=self.dtype,
        )
