"""An engine as a reader: what it is asked, what happens as it loads, and what it answers."""

from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.releases.release import Release
from eaglekit.findings import Code, Finding

AS_PRINTED = "Launch with the printed command."
TRY_THE_ENGINE = "Try it on the engine itself. `eaglekit validate --as-trained` measures it without asking an engine."


class Verdict(StrEnum):
    """From best to worst."""

    FINE = "fine"
    UNKNOWN = "unknown"  # nothing was found wrong, but eaglekit does not cover all that the engine would act on
    SILENT_LOSS = "will run with silent loss"
    CRASHES = "will crash on a request"
    NO_START = "will not start"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def runs(self) -> bool:
        return self.rank <= Verdict.SILENT_LOSS.rank

    @property
    def fails(self) -> bool:
        return self.rank >= Verdict.SILENT_LOSS.rank

    def said_of(self, subject: str) -> str:
        return "The verdict is unknown." if self is Verdict.UNKNOWN else f"{subject} {self}."


@dataclass(frozen=True, slots=True)
class EngineReading:
    release: Release
    verdict: Verdict
    drafter: Drafter | None  # None when the engine would draft nothing
    findings: tuple[Finding, ...]
    applicable: bool = True  # False when the engine takes no drafter of this kind or container
    is_complete: bool = True  # False when the engine gave up before all could be said
    misread: tuple[str, ...] = ()  # the options that it takes otherwise than they were trained
    longest_request: int | None = None  # in tokens, where it drafts for less than the target's context
    dtype: str | None = None  # the drafter's, beside a float16 target


class Stop(Exception):
    """Nothing more can be said: the engine gives up, or eaglekit cannot follow it."""


@dataclass(slots=True)
class Attempt:
    """One release's attempt to serve something. Each thing that goes wrong is said with the engine as its subject."""

    release: Release
    _: KW_ONLY
    findings: list[Finding] = field(default_factory=list)
    verdict: Verdict = Verdict.FINE

    def _note(self, verdict: Verdict, code: Code, predicate: str, details: dict[str, str]) -> None:
        name, is_fine = self.release.name, verdict is Verdict.FINE
        finding = Finding(
            code=code,
            message=f"{name} {predicate}",
            severity="warning" if is_fine else "error",
            expected=details.get("expected"),
            found=details.get("found"),
            consequence="" if is_fine else verdict.said_of(name),
            fix=details.get("fix", ""),
            engine=name,
            predicate=predicate,
            verdict=verdict.value,
            undecided=verdict is Verdict.UNKNOWN,
        )
        self.findings.append(finding)
        if verdict.rank > self.verdict.rank:
            self.verdict = verdict

    def warn(self, code: Code, predicate: str, **details: str) -> None:
        """Only for what leaves the verdict true, with the printed command."""
        self._note(Verdict.FINE, code, predicate, details)

    def is_not_covered(self, predicate: str, fix: str = TRY_THE_ENGINE, code: Code = Code.NOT_COVERED) -> None:
        self._note(Verdict.UNKNOWN, code, predicate, {"fix": fix})

    def loses_acceptance(self, code: Code, predicate: str, **details: str) -> None:
        self._note(Verdict.SILENT_LOSS, code, predicate, details)

    def crashes(self, code: Code, predicate: str, **details: str) -> None:
        self._note(Verdict.CRASHES, code, predicate, details)

    def fails_to_start(self, code: Code, predicate: str, **details: str) -> None:
        self._note(Verdict.NO_START, code, predicate, details)
