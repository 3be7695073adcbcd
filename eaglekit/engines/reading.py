"""An engine as a reader: the profile, what it is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from eaglekit.drafter import Drafter
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import Code, Finding
from eaglekit.recipe.options import Serving
from eaglekit.target import Target


class Verdict(StrEnum):
    """From best to worst."""

    FINE = "fine"
    SILENT_LOSS = "will run with silent loss"
    CRASHES = "will crash on a request"
    NO_START = "will not start"


@dataclass(frozen=True, slots=True)
class Deployment:
    """The drafter as trained settles only the launch options, such as the method; the engine reads the files."""

    trained: Drafter
    target: Target
    serving: Serving = field(default_factory=Serving)

    def revision_option(self, flag: str) -> list[str]:
        source = self.target.source
        return [flag, source.revision] if source and source.revision else []


@dataclass(frozen=True, slots=True)
class Reading:
    profile: "Profile"
    verdict: Verdict
    drafter: Drafter | None  # None when the engine would draft nothing
    findings: tuple[Finding, ...]
    applicable: bool = True  # False when the engine takes no drafter of this kind or container


class Stop(Exception):
    """The engine gives up so early that nothing more can be said."""


@dataclass(slots=True)
class Log:
    """Collects what happens while one engine loads one checkpoint."""

    profile: "Profile"
    findings: list[Finding] = field(default_factory=list)
    verdict: Verdict = Verdict.FINE
    applicable: bool = True

    def _add(self, verdict: Verdict, code: Code, message: str, **details: str) -> None:
        name = self.profile.name
        consequence = "" if verdict is Verdict.FINE else f"{name} {verdict}."
        self.findings.append(
            Finding(
                code,
                f"{name} {message}",
                "warning" if verdict is Verdict.FINE else "error",
                details.get("expected"),
                details.get("found"),
                consequence,
                details.get("fix", ""),
                name,
            )
        )
        self.verdict = max(self.verdict, verdict, key=list(Verdict).index)

    def warn(self, code: Code, message: str, **details: str) -> None:
        self._add(Verdict.FINE, code, message, **details)

    def lose(self, code: Code, message: str, **details: str) -> None:
        self._add(Verdict.SILENT_LOSS, code, message, **details)

    def crash(self, code: Code, message: str, **details: str) -> None:
        self._add(Verdict.CRASHES, code, message, **details)

    def refuse(self, code: Code, message: str, **details: str) -> None:
        self._add(Verdict.NO_START, code, message, **details)

    def stop(self, code: Code, message: str, **details: str) -> Stop:
        self.refuse(code, message, **details)
        return Stop()

    def out_of_scope(self, message: str, fix: str) -> Stop:
        self.applicable = False
        return self.stop(Code.ARCHITECTURE, message, fix=fix)

    def reading(self, drafter: Drafter | None) -> Reading:
        runs = self.verdict in (Verdict.FINE, Verdict.SILENT_LOSS)
        return Reading(self.profile, self.verdict, drafter if runs else None, tuple(self.findings), self.applicable)


@dataclass(frozen=True, slots=True)
class Profile:
    engine: str
    version: tuple[int, ...]
    build: Callable[[Log, Checkpoint, Deployment], Drafter]
    launch: Callable[[Deployment, str, str, int], str]  # given the target's path, the drafter's and k
    runner: str | None = None  # where one release has two model runners that read differently

    @property
    def name(self) -> str:
        version = f"@{'.'.join(map(str, self.version))}" if self.version else ""
        return f"{self.engine}{version}" + (f"+{self.runner}" if self.runner else "")
