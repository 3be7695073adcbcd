"""A drafter's files before several engines: which findings count, and which reading `validate` runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from eaglekit.drafters.alternatives import Alternative, Standalone, check_standalone, compare_tokenizers
from eaglekit.drafters.checks.drafter import unmeasurable
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.mtp.assistant import Assistant, check_assistant
from eaglekit.drafters.mtp.head import Head, check_head
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.alternatives import read_alternative_as
from eaglekit.engines.catalogue import RELEASES, Selection, is_gating, releases_of, spans
from eaglekit.engines.compare import read_as
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.mtp.maths import check_maths, served_maths
from eaglekit.engines.mtp.reader import judged_releases, read_head_as
from eaglekit.engines.readers import DRAFTING_TREES
from eaglekit.engines.reading import Attempt, EngineReading, Verdict
from eaglekit.engines.releases.faults import without_unable_runners
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared.precision import with_overflow_settled
from eaglekit.engines.shared.requests import check_requests
from eaglekit.findings import Code, EaglekitError, Finding, as_warning, errors, failures, listing
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.limits import SlowPattern

_NO_ENGINE_COULD_RUN = {Code.WRONG_TARGET, Code.NOT_FINITE, Code.TENSOR_SHAPE}


@dataclass(frozen=True, slots=True)
class Judgement:
    readings: Sequence[EngineReading]
    findings: list[Finding]  # the general ones, and the engines'
    to_measure: Drafter | None = None
    limited: EngineReading | None = None  # one that the result rests on, and that drafts only for short requests
    release: Release | None = None  # the one that is measured, or else the first that passes the files

    @property
    def dtype(self) -> str | None:
        """What that release runs the drafter in, beside a float16 target."""
        return next((reading.dtype for reading in self.readings if reading.release == self.release), None)


def _findings_of(readings: Sequence[EngineReading]) -> list[Finding]:
    return [finding for reading in readings for finding in reading.findings]


class Survey:
    """Releases' readings of one drafter's files, each made once."""

    def __init__(
        self, checkpoint: Checkpoint, drafter: Drafter, deployment: Deployment, general: Sequence[Finding] = ()
    ) -> None:
        self._loading = partial(Loading, checkpoint=checkpoint, trained=drafter, deployment=deployment)
        self.strict = cache(lambda release: read_as(release, checkpoint, drafter, deployment, general=general))

    def lenient(self, release: Release) -> EngineReading:
        """A field that only this release needs, and cannot read, stops only this one."""
        try:
            return self.strict(release)
        except EaglekitError as error:
            if isinstance(error, SlowPattern) or error.finding.code is Code.HUB:
                raise
            loading = self._loading(release)
            if error.finding.code is Code.UNSUPPORTED:
                predicate = f"is not covered by eaglekit for these files: {error.finding.message}"
                loading.is_not_covered(predicate)
            else:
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


def _gating(readings: Sequence[EngineReading], container: str) -> list[EngineReading]:
    return [reading for reading in readings if is_gating(reading.release, container)]


def _best(readings: Sequence[EngineReading]) -> Verdict:
    return min((reading.verdict for reading in readings), key=lambda verdict: verdict.rank)


def _reason(reading: EngineReading) -> str:
    if reading.verdict is Verdict.UNKNOWN:
        return errors(reading.findings)[0].message.removesuffix(".")
    return f"{reading.release.name} {reading.verdict}"


def _unserved(readings: Sequence[EngineReading], container: str) -> list[Finding]:
    """An error unless one of the gating releases is fine. Any other serves only those who name it."""
    gating = _gating(readings, container)
    if _best(gating) is Verdict.FINE:
        return []
    reasons = "; ".join(map(_reason, gating))
    others = listing(spans([reading.release.name for reading in readings if reading.verdict is Verdict.FINE]))
    aside = f" Only {others} would." if others else ""
    if _best(gating) is Verdict.UNKNOWN:
        message = f"Whether a current engine would serve these files is unknown: {reasons}.{aside}"
        fix = "`eaglekit check` says what would settle it. `validate --as-trained` measures without asking an engine."
        return [Finding(Code.NO_ENGINE, message, consequence="It does not pass.", fix=fix, undecided=True)]
    return [Finding(Code.NO_ENGINE, f"No current engine would serve these files as they are: {reasons}.{aside}")]


def _inescapable(readings: Sequence[EngineReading]) -> set[Code]:
    codes = [{finding.code for finding in failures(each.findings)} for each in readings if each.applicable]
    return set.intersection(*codes) if codes else set()


def _surveyed_findings(readings: Sequence[EngineReading], general: list[Finding], container: str) -> list[Finding]:
    """With no engine named. The errors that the result does not rest on become warnings."""
    inescapable, is_unknown = _inescapable(readings), _best(_gating(readings, container)) is Verdict.UNKNOWN
    findings = list(general)
    for reading in readings:
        is_open = is_unknown and reading.verdict is Verdict.UNKNOWN and is_gating(reading.release, container)
        for finding in reading.findings:
            decides = is_open or (finding.code in inescapable and not finding.undecided)
            findings.append(finding if decides else as_warning(finding))
    if not failures(findings) and not is_unknown:
        findings += _unserved(readings, container)
    return findings


def _named_readings(survey: Survey, named: Selection, trained: Drafter) -> list[EngineReading]:
    return named.counted(map(survey.dated, without_unable_runners(named.releases, trained)))


def judge_for_check(trained: Trained, deployment: Deployment, general: list[Finding]) -> Judgement:
    """Every named release must be fine. With none named, every one is read, and a gating one must be."""
    checkpoint, named = trained.checkpoint, deployment.engines.named
    survey = Survey(checkpoint, trained.drafter, deployment, general)
    readings = _named_readings(survey, named, trained.drafter) or list(map(survey.dated, RELEASES))
    if any(finding.code is Code.WRONG_TARGET for finding in general):
        return Judgement(readings, general)
    if named.releases:
        return Judgement(readings, general + _findings_of(readings))
    return Judgement(readings, _surveyed_findings(readings, general, checkpoint.container))


def _longest_request(reading: EngineReading) -> float:
    return reading.longest_request or math.inf


def _judged_by_gating(
    readings: Sequence[EngineReading], container: str, general: list[Finding], to_measure: Drafter | None = None
) -> Judgement:
    """With no engine named, one of the gating releases must be fine."""
    fine = [reading for reading in _gating(readings, container) if reading.verdict is Verdict.FINE]
    limited, release = max(fine, key=_longest_request, default=None), fine[0].release if fine else None
    return Judgement(readings, general + _unserved(readings, container), to_measure, limited, release)


def judge_for_validate(trained: Trained, deployment: Deployment, general: list[Finding]) -> Judgement:
    checkpoint, drafter, engines = trained.checkpoint, trained.drafter, deployment.engines
    survey = Survey(checkpoint, drafter, deployment, general)
    fatal = {finding.code for finding in unmeasurable(general)}
    if engines.measured:
        readings = _named_readings(survey, engines.named, drafter)
        if fatal & _NO_ENGINE_COULD_RUN:
            return Judgement(readings, general)
        measured = [reading for reading in readings if reading.release in engines.measured]
        worst = max(measured, key=lambda reading: reading.verdict.rank)
        if worst.dtype == "float16":
            readings = list(map(with_overflow_settled, readings))
        return Judgement(
            readings,
            general + _findings_of(readings),
            worst.drafter,
            min(readings, key=_longest_request),
            worst.release,
        )
    if fatal:
        return Judgement((), general)
    if not engines.is_asking:
        return Judgement((), general, drafter)
    readings = list(map(survey.lenient, RELEASES))
    if not any(each.verdict is Verdict.FINE for each in _gating(readings, checkpoint.container)):
        settled = list(map(with_overflow_settled, readings))  # the first that this makes fine is then measured
        readings = settled if _best(_gating(settled, checkpoint.container)) is Verdict.FINE else readings
    return _judged_by_gating(readings, checkpoint.container, general, drafter)


def judge_alternative(alternative: Alternative, deployment: Deployment) -> Judgement:
    """The same engines count as for a drafter."""
    engines, general, match = deployment.engines, [], None
    if isinstance(alternative, Standalone):
        match = compare_tokenizers(alternative.model, deployment.target)
        general = check_standalone(alternative, deployment.target, match)
    if isinstance(alternative, Assistant):
        general = check_assistant(alternative, deployment.target)
    if general or not engines.is_asking:
        return Judgement((), general)
    releases = engines.named.releases or RELEASES
    readings = engines.named.counted(read_alternative_as(each, alternative, deployment, match) for each in releases)
    if engines.named.releases:
        return Judgement(readings, _findings_of(readings), None, min(readings, key=_longest_request))
    return _judged_by_gating(readings, "safetensors", general)


def read_head(release: Release, head: Head, deployment: Deployment) -> EngineReading:
    """Its packaging, and then how it is to be run."""
    packaging = read_head_as(release, head, deployment.serving)
    attempt = Attempt(release, findings=list(packaging.findings), verdict=packaging.verdict)
    if head.lost_class:
        predicate = f"looks for this head only in a model whose config names {head.lost_class}."
        attempt.fails_to_start(Code.ENGINE_CONFIG, predicate, fix="`convert --target-out` writes that name.")
    check_maths(attempt, head, deployment.k)
    check_requests(attempt, deployment, head.method)
    if deployment.target.adapter:
        attempt.is_not_covered("is not covered by eaglekit with an MTP head beside an adapter.", "Merge the adapter.")
    return replace(packaging, verdict=attempt.verdict, findings=tuple(attempt.findings))


def _head_readings(head: Head, deployment: Deployment) -> list[EngineReading]:
    named = deployment.engines.named
    return named.counted(read_head(release, head, deployment) for release in judged_releases(named.releases))


def judge_head(head: Head, deployment: Deployment) -> Judgement:
    """For `check` and `convert`."""
    readings = _head_readings(head, deployment)
    if deployment.engines.named.releases:
        return Judgement(readings, check_head(head) + _findings_of(readings))
    return Judgement(readings, _surveyed_findings(readings, check_head(head), "safetensors"))


def judge_head_for_validate(named: Head, served: Head, deployment: Deployment, general: list[Finding]) -> Judgement:
    """A head's files do not say how it is run, so some release's way is always measured. With none named it is the
    first gating one that serves it, or else the first whose way is known."""
    engines = deployment.engines
    readings = _head_readings(served, deployment) if engines.is_asking else []
    if engines.measured:
        measured = (reading for reading in readings if reading.release in engines.measured)
        release = max(measured, key=lambda reading: reading.verdict.rank).release
        findings = general + check_head(served) + _findings_of(readings)
        return Judgement(readings, findings, None, min(readings, key=_longest_request), release)
    fine = [reading.release for reading in readings if reading.verdict is Verdict.FINE]
    gating = [each for each in RELEASES if is_gating(each, "safetensors") and served_maths(each, named, deployment.k)]
    drafting = [each for each in gating if not deployment.tree or each.engine in DRAFTING_TREES]
    chosen = min(drafting, key=lambda each: each not in fine, default=None)
    findings = general + check_head(served) + _unserved(readings, "safetensors") if readings else []
    if not chosen and not errors(findings):
        message = f"No current engine is known to run the head of {named.model.name} with this k or tree."
        raise EaglekitError(Code.UNSUPPORTED, message, "`eaglekit check` says what each makes of it, at any -k.")
    limited = next((reading for reading in readings if reading.release == chosen), None)
    return Judgement(readings, findings, None, limited, chosen)
