"""A drafter's files before several engines: which findings count, and which reading `validate` runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from eaglekit.engines.catalogue import RELEASES, is_newest, releases_of, select_releases, spans
from eaglekit.engines.faults import without_unable_runners
from eaglekit.engines.reading import Deployment, EngineReading, Loading, Verdict
from eaglekit.engines.release import Release
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.patterns import SlowPattern
from eaglekit.findings import Code, EaglekitError, Finding, Severity, errors, listing
from eaglekit.rules.drafter import unmeasurable
from eaglekit.rules.engine import read_as
from eaglekit.spec.drafter import Drafter

_NO_ENGINE_COULD_RUN = {Code.WRONG_TARGET, Code.NOT_FINITE, Code.TENSOR_SHAPE}


@dataclass(frozen=True, slots=True)
class Judgement:
    readings: Sequence[EngineReading]
    findings: list[Finding]  # the general ones, and the engines'
    to_measure: Drafter | None = None


@dataclass(frozen=True, slots=True)
class EngineChoice:
    """What `validate` asks of the engines."""

    measured: Sequence[Release] = ()  # the worst of these readings is run; with none, the drafter as trained
    others: Sequence[Release] = ()  # the same releases' other runners
    are_others_required: bool = False
    if_unserved: Severity | None = "warning"  # with no engine chosen: how grave it is that none would serve the files
    findings: tuple[Finding, ...] = ()


def choose_engines(name: str | None, *, runner: str, required: bool) -> EngineChoice:
    """Of a release's two model runners, only this one is measured, unless the name says which."""
    selection = select_releases([] if name is None else [name])
    measured = [release for release in selection.releases if release.runner in (None, runner) or "+" in (name or "")]
    others = [release for release in selection.releases if release not in measured]
    return EngineChoice(measured, others, required, "error" if required else "warning", selection.findings)


def _findings_of(readings: Sequence[EngineReading]) -> list[Finding]:
    return [finding for reading in readings for finding in reading.findings]


class Survey:
    """Releases' readings of one drafter's files, each made once."""

    def __init__(self, checkpoint: Checkpoint, deployment: Deployment, general: Sequence[Finding]) -> None:
        self._checkpoint = checkpoint
        self._deployment = deployment
        self.strict = cache(lambda release: read_as(release, checkpoint, deployment, general=general))

    def lenient(self, release: Release) -> EngineReading:
        """A field that only this release needs, and cannot read, stops only this one."""
        try:
            return self.strict(release)
        except EaglekitError as error:
            if isinstance(error, SlowPattern) or error.finding.code is Code.HUB:
                raise
            loading = Loading(release, self._checkpoint, self._deployment)
            predicate = f"cannot read these files: {error.finding.message}"
            loading.fails_to_start(Code.ENGINE_CONFIG, predicate, fix=error.finding.fix)
            return loading.reading(None)

    def _gone_from(self, code: Code, release: Release) -> str | None:
        """The first release of the unbroken run, up to the newest, that gets far enough to show the fault's absence."""
        gone_from = None
        for later in reversed(releases_of(release.engine)):
            if later.version <= release.version:
                break
            if later.runner == "cpu":
                continue
            reading = self.lenient(later)
            if not reading.is_complete or any(finding.code is code for finding in errors(reading.findings)):
                break
            gone_from = later.number
        return gone_from

    def dated(self, release: Release) -> EngineReading:
        """Each error says from which release it is gone."""
        reading = self.strict(release)
        findings = [
            replace(finding, gone_from=self._gone_from(finding.code, release))
            if finding.severity == "error"
            else finding
            for finding in reading.findings
        ]
        return replace(reading, findings=tuple(findings))


def _unserved(readings: Sequence[EngineReading], severity: Severity) -> list[Finding]:
    """A finding unless the newest release of some engine is fine. An old one serves only those who name it."""
    fine = [reading.release for reading in readings if reading.verdict is Verdict.FINE]
    if any(map(is_newest, fine)):
        return []
    failing = "; ".join(f"{each.release.name} {each.verdict}" for each in readings if is_newest(each.release))
    message = f"No engine would serve these files as trained: {failing}."
    if fine:
        older = listing(spans([release.name for release in fine]))
        message = f"No current engine would serve these files as trained: {failing}. Only {older} would."
    return [Finding(Code.NO_ENGINE, message, severity)]


def _inescapable_as_errors(readings: Sequence[EngineReading]) -> list[Finding]:
    """An error that some engine escapes becomes a warning."""
    codes = [{finding.code for finding in errors(reading.findings)} for reading in readings if reading.applicable]
    inescapable = set.intersection(*codes) if codes else set()
    return [f if f.code in inescapable else replace(f, severity="warning") for f in _findings_of(readings)]


def is_any_fine(readings: Sequence[EngineReading]) -> bool:
    return any(reading.verdict is Verdict.FINE for reading in readings)


def counted_findings(readings: Sequence[EngineReading], general: list[Finding], *, are_chosen: bool) -> list[Finding]:
    if are_chosen:
        return general + _findings_of(readings)
    findings = general + _inescapable_as_errors(readings)
    if not errors(findings):
        findings += _unserved(readings, "warning" if is_any_fine(readings) else "error")
    return findings


def judge_for_check(
    checkpoint: Checkpoint, deployment: Deployment, *, chosen: Sequence[Release], general: list[Finding]
) -> Judgement:
    """Every chosen release must be fine. With none chosen, every one is read, and one must be."""
    releases = without_unable_runners(chosen, deployment.trained) or RELEASES
    readings = list(map(Survey(checkpoint, deployment, general).dated, releases))
    if any(finding.code is Code.WRONG_TARGET for finding in general):
        return Judgement(readings, general)
    return Judgement(readings, counted_findings(readings, general, are_chosen=bool(chosen)))


def judge_for_validate(
    checkpoint: Checkpoint, deployment: Deployment, *, engines: EngineChoice, general: list[Finding]
) -> Judgement:
    fatal = {finding.code for finding in unmeasurable(general)}
    if engines.measured:
        able = without_unable_runners((*engines.measured, *engines.others), deployment.trained)
        measured = [release for release in able if release in engines.measured] or able
        releases = able if engines.are_others_required else measured
        readings = list(map(Survey(checkpoint, deployment, general).dated, releases))
        if fatal & _NO_ENGINE_COULD_RUN:
            return Judgement(readings, general)
        worst = max(readings[: len(measured)], key=lambda reading: reading.verdict.rank)
        return Judgement(readings, general + _findings_of(readings), worst.drafter)
    if fatal:
        return Judgement((), general)
    if not engines.if_unserved:
        return Judgement((), general, deployment.trained)
    readings = list(map(Survey(checkpoint, deployment, general).lenient, RELEASES))
    return Judgement(readings, general + _unserved(readings, engines.if_unserved), deployment.trained)
