"""An engine as a reader: what it is asked, what happens as it loads, and what it answers."""

from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.releases.faults import strikes
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.findings import Code, Finding
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.text import Json
from eaglekit.options import Serving, Tree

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
class Deployment:
    """The drafter as trained settles only the launch options, such as the method; the engine reads the files."""

    trained: Drafter
    target: Target
    serving: Serving = field(default_factory=Serving)

    @property
    def overrides(self) -> Json:
        """Those of the target's config that the launch command must carry."""
        given = self.serving.hf_overrides
        return {key: value for key, value in given.items() if key not in self.target.idle_overrides}


@dataclass(frozen=True)
class Launch:
    """What a launch command names."""

    target: str
    draft: str
    k: int = 3
    target_revision: str | None = None
    draft_revision: str | None = None
    adapter: str | None = None  # on the target
    token_list: str | None = None  # a file of the ids that the drafter may draft
    tree: Tree | None = None  # for an engine that drafts them; the others draft a chain of k
    chat_template: str | None = None  # a file, in place of the target's own
    trust_remote_code: bool = False
    before: tuple[str, ...] = ()  # commands that fetch what an engine cannot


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


@dataclass(slots=True)
class Loading(Attempt):
    """One release loading one checkpoint."""

    checkpoint: Checkpoint
    deployment: Deployment
    applicable: bool = True
    misread: list[str] = field(default_factory=list)
    longest_request: int | None = None

    @property
    def target(self) -> Target:
        return self.deployment.target

    def has(self, fault: Fault) -> bool:
        return strikes(fault, self.release, self.deployment.trained, self.target)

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
        )
