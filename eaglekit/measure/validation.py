"""Candidates on one target: measured on one trace or beside one loaded model, and then held against the gates."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from eaglekit.drafters.alternatives import Lookup
from eaglekit.drafters.checks.drafter import once_measured
from eaglekit.engines.deployment import Deployment, choose_engines
from eaglekit.engines.judge import read_head
from eaglekit.findings import Code, EaglekitError, Finding, as_undecided, errors
from eaglekit.io.formats.training_run import FoundDrafter
from eaglekit.io.source import ModelName
from eaglekit.measure.answers import AnswersSummary, Sample, check_answers, sample_answers
from eaglekit.measure.candidates import Candidate, as_run_by, check_candidates, open_drafters
from eaglekit.measure.estimate import Estimate, server_of
from eaglekit.measure.gates.baseline import (
    Baseline,
    BaselineComparison,
    baseline_findings,
    compare_with_baseline,
    measured_settings,
    require_comparable,
)
from eaglekit.measure.gates.embedding import check_embedding, with_targets_embedding
from eaglekit.measure.gates.floors import (
    HARDLY_ACCEPTED,
    check_accepted,
    check_floors,
    check_lengths,
    check_speedup,
)
from eaglekit.measure.gates.server import ServerComparison, compare_server, misreadings
from eaglekit.measure.meters import LiveMeter, Meter, replay_meter
from eaglekit.measure.metrics import Acceptance
from eaglekit.measure.speedup import pays, tuned
from eaglekit.measure.stopping.meter import StoppingMeter
from eaglekit.measure.tally import LiveSummary, LookupComparison, Measurement, Stopping
from eaglekit.options import Gates, Options, require
from eaglekit.progress import Progress
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.source import TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.trace.records import TraceSummary
from eaglekit.version import versions

if TYPE_CHECKING:
    from eaglekit.recording.server.client import Server

_LEAST_LIMIT = 100  # as many as the built-in prompts
# Beside one of these, the figure may not be that of what the user means to serve. So no gate can fail on it.
_DOUBTS_OF_THE_FIGURE = {Code.FOREIGN_ANSWERS, Code.RELEASE_NOT_COVERED, Code.TRACE_MISMATCH, Code.VALUE_ASSUMED}


@dataclass(frozen=True, slots=True)
class Result:
    """What became of one candidate. A report's section of the same name shows each field."""

    candidate: Candidate
    findings: list[Finding]
    acceptance: Acceptance | None = None
    estimate: Estimate | None = None
    ngram: LookupComparison | None = None
    merit: float = 0.0  # see `Measurement`; of a live run, the speed-up that was timed
    pays: bool | None = None  # at any load; None where nothing is claimed
    launch: Deployment | None = None  # as it should be served
    live: LiveSummary | None = None
    stopping: Stopping | None = None
    answers: AnswersSummary | None = None
    samples: tuple[Sample, ...] | None = None
    trace: TraceSummary | None = None
    baseline: BaselineComparison | None = None
    server: ServerComparison | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=versions)

    def as_limited(self, options: Options) -> Options:
        """For a later command, which would otherwise take all the prompts of which this one drew a few."""
        if not self.stopping or self.stopping.reason == "exhausted":
            return options
        limit = min(self.stopping.available, max(self.stopping.prompts, _LEAST_LIMIT))
        return replace(options, prompts=replace(options.prompts, limit=limit))


def read_baseline_of(gates: Gates) -> Baseline | None:
    if not gates.baseline:
        return None
    from eaglekit.measure.gates.stored_report import read_baseline

    return read_baseline(Path(gates.baseline))


def _connect(url: str | None) -> AbstractContextManager["Server | None"]:
    if url is None:
        return nullcontext()
    from eaglekit.recording.server.client import connect

    return connect(url)


def _misreadings(server: "Server", candidate: Candidate) -> list[Finding]:
    if candidate.head:
        return errors(read_head(candidate.deployment.release, candidate.head.served, candidate.deployment).findings)
    return misreadings(server, candidate.trained, candidate.deployment) if candidate.trained else []


def _beside_lookup(measurement: Measurement) -> LookupComparison | None:
    """A lookup that is itself slower than plain decoding is not called faster."""
    lookup = measurement.lookup
    if not lookup or not lookup.acceptance:
        return None
    length, relative_speed = lookup.acceptance.tokens_per_pass, lookup.merit / measurement.merit
    is_useful = length >= HARDLY_ACCEPTED and pays(lookup) is not False
    return LookupComparison(length, relative_speed, is_faster=is_useful and relative_speed > 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Validation:
    source: TraceSource
    progress: Progress
    baseline: Baseline | None = None
    workers: Callable[[], Workers] = Workers  # called only once there is something to measure
    engine: str | None = None  # as the user named it
    live: bool = False
    server: str | None = None
    must_pay: bool = False  # the caller fails a drafter that would slow its server down

    def _settings(self, deployment: Deployment) -> dict[str, Any]:
        return measured_settings(
            self.source,
            deployment,
            engine=self.engine,
            mode="live" if self.live else "replay",
            prompts=self.source.details.get("prompts"),
            max_k=deployment.max_k,
        )

    def _settings_of(self, result: Result) -> dict[str, Any]:
        used = {"prompt_count": result.stopping.prompts} if result.stopping else {}
        return self._settings(result.candidate.deployment) | used

    def _prepare(self, candidates: Sequence[Candidate]) -> None:
        """Whatever can be refused before the work begins."""
        identity, workers = self.source.identity, self.workers()
        if self.baseline:
            for candidate in candidates:
                require_comparable(
                    self.baseline, self._settings(candidate.deployment), self.source, is_head=bool(candidate.head)
                )
        server_of(candidates[0].deployment, prompt_tokens=1, answer_tokens=1)  # the GPU must be known
        is_logged = identity.settings.is_logged
        require(not (self.server and is_logged), "--server generates its own answers, so it takes no logged ones.")
        may_stop = self.source.options.gates.may_stop
        require(not (self.live and may_stop), "--live times a whole run, so it cannot stop early; use --limit.")
        require(not self.server or workers.size == 1, "--server runs in one process.")
        asked = [(candidate.fingerprints, candidate.deployment.max_k) for candidate in candidates]
        workers.agree("drafters, target, prompts and settings", (identity.key, asked))

    def _meter(self, candidates: Sequence[Candidate]) -> AbstractContextManager[Meter]:
        specs = [candidate.spec for candidate in candidates if candidate.spec]
        if self.live:
            return nullcontext(LiveMeter(cast("LocalTarget", self.source), specs, self.workers()))
        max_k = max(candidate.deployment.max_k for candidate in candidates)
        if self.source.options.gates.may_stop:
            return StoppingMeter(
                self.source,
                candidates,
                workers=self.workers(),
                progress=self.progress,
                baseline=self.baseline,
                must_pay=self.must_pay,
            ).open(max_k)
        return replay_meter(self.source, specs, max_k, workers=self.workers(), progress=self.progress)

    def _gated(self, candidate: Candidate, measurement: Measurement, meter: Meter) -> Result:
        acceptance, tally, k = measurement.acceptance, measurement.tally, candidate.deployment.k
        options = self.source.options
        answers, of_answers = check_answers(tally.answers, measurement.skipped)
        samples, of_samples = sample_answers(tally, k, self.source)
        findings = [*candidate.findings, *of_answers, *of_samples]
        is_lookup = isinstance(candidate.spec, Lookup)  # which cannot be broken, only of no use
        of_gates = [] if is_lookup else list(check_accepted(acceptance))
        of_gates += [*check_floors(acceptance, options.gates), *check_lengths(candidate.judgement.limited, tally, k)]
        comparison, stopper = None, meter if isinstance(meter, StoppingMeter) else None
        if acceptance:
            findings = once_measured(findings)
            of_gates += check_speedup(measurement.estimate, measurement.merit, options.gates)
        if acceptance and (spec := with_targets_embedding(candidate, options)):
            shared = meter.measure(spec, candidate.deployment).acceptance
            of_gates += check_embedding(acceptance, shared) if shared else ()
        if acceptance and self.baseline:
            comparison = compare_with_baseline(self.baseline, acceptance, options.gates.tolerance)
            comparison = stopper.against_baseline(candidate, comparison) if stopper else comparison
            of_gates += baseline_findings(comparison)
        if stopper:
            of_gates = [*stopper.as_far_as_known(candidate, of_gates), *stopper.imprecision(candidate)]
        if any(finding.undecided and finding.code in _DOUBTS_OF_THE_FIGURE for finding in findings):
            of_gates = list(map(as_undecided, of_gates))
        return Result(
            candidate,
            [*findings, *measurement.findings, *of_gates],
            acceptance=acceptance,
            estimate=measurement.estimate,
            ngram=None if is_lookup else _beside_lookup(measurement),
            merit=(measurement.live and measurement.live.speedup) or measurement.merit,
            pays=pays(measurement),
            launch=tuned(candidate.deployment, measurement),
            live=measurement.live,
            stopping=stopper.summary() if stopper else None,
            answers=answers,
            samples=samples,
            trace=meter.opened.summary() if meter.opened else None,
            baseline=comparison,
        )

    def _result(self, candidate: Candidate, meter: Meter, server: "Server | None", *, has_rivals: bool) -> Result:
        """One drafter's failure does not hide its rivals."""
        deployment = candidate.deployment
        if not candidate.spec:
            return Result(candidate, candidate.findings)
        try:
            measurement = meter.measure(candidate.spec, deployment)
        except EaglekitError as error:
            code = error.finding.code
            if code is Code.NOT_FINITE or (has_rivals and code is not Code.RUN_FAILED):
                return Result(candidate, [*candidate.findings, error.finding])
            raise
        result = self._gated(candidate, measurement, meter)
        if not server or not meter.opened:
            return result
        comparison, findings = compare_server(
            server,
            meter.opened.trace,
            measurement.tally,
            deployment=deployment,
            misread=_misreadings(server, candidate),
            progress=self.progress,
        )
        return replace(result, findings=result.findings + findings, server=comparison)

    def _as_served(self, candidate: Candidate, server: "Server | None") -> Candidate:
        """A server is held against an MTP head as its own release runs that, unless the user names another."""
        if not (server and candidate.head) or candidate.deployment.engines.measured:
            return candidate
        served = as_run_by(next(iter(choose_engines([server.release]).measured)), candidate, self.source)
        if not served.spec:
            message = f"eaglekit does not know how {server.release} runs this head at k={candidate.deployment.k}."
            raise EaglekitError(Code.UNSUPPORTED, message, "Name the release to hold it against, with --engine.")
        return served

    def run(self, candidates: Sequence[Candidate]) -> list[Result]:
        if not any(candidate.spec for candidate in candidates):
            return [Result(candidate, candidate.findings) for candidate in candidates]
        self._prepare(candidates)
        has_rivals = len({candidate.saved.name for candidate in candidates}) > 1
        with ExitStack() as stack:
            server = stack.enter_context(_connect(self.server))
            candidates = [self._as_served(candidate, server) for candidate in candidates]
            meter = stack.enter_context(self._meter(candidates))
            results = [self._result(candidate, meter, server, has_rivals=has_rivals) for candidate in candidates]
            fingerprints, used = self.source.fingerprints(meter.opened), self.source.versions()
        return [
            replace(result, settings=self._settings_of(result), fingerprints=fingerprints, versions=used)
            for result in results
        ]


def validate_alone(
    draft: ModelName,
    source: TraceSource,
    deployment: Deployment,
    progress: Progress,
    baseline: Baseline | None = None,
    *,
    must_pay: bool = False,
) -> Result:
    """For a command that has one drafter, and shares no work among processes."""
    opened = open_drafters([FoundDrafter(draft)], source.options, deployment.target, download=True)
    validation = Validation(source=source, progress=progress, baseline=baseline, must_pay=must_pay)
    return validation.run(check_candidates(opened, [deployment], source))[0]
