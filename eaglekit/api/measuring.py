"""Drafters on one target: checked, then measured on one trace or beside one loaded model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eaglekit.api.candidates import Candidate, Examiner, open_candidates
from eaglekit.drafters.load import proposer_spec
from eaglekit.engines.judge import AS_TRAINED, EngineChoice, choose_engines
from eaglekit.io.formats.training_run import Saved
from eaglekit.io.source import ModelName
from eaglekit.measure.gates.baseline import Baseline, require_comparable
from eaglekit.measure.meters import Meter, live_meter, replay_meter
from eaglekit.options import Decoding, Gates, Options, require
from eaglekit.progress import Progress
from eaglekit.recording.origin import trace_source
from eaglekit.recording.source import TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import target_summary
from eaglekit.report.sections.measurement import measured_fingerprints, measured_settings, measured_versions
from eaglekit.version import versions

if TYPE_CHECKING:
    from eaglekit.recording.server.client import Server


def read_baseline_of(gates: Gates) -> Baseline | None:
    if not gates.baseline:
        return None
    from eaglekit.measure.gates.stored_report import read_baseline

    return read_baseline(Path(gates.baseline))


def engine_choice(names: Sequence[str], options: Options) -> EngineChoice:
    require(not (options.as_trained and names), "--as-trained asks no engine, so it takes none.")
    return AS_TRAINED if options.as_trained else choose_engines(names, both_runners=options.gates.require_engine)


def _connect(url: str | None) -> AbstractContextManager["Server | None"]:
    if url is None:
        return nullcontext()
    from eaglekit.recording.server.client import connect

    return connect(url)


@dataclass(frozen=True, slots=True, kw_only=True)
class Validation:
    progress: Progress
    baseline: Baseline | None
    workers: Callable[[], Workers] = Workers  # called only once there is something to measure
    engine: str | None = None
    live: bool = False
    server: str | None = None

    def _meter(self, source: TraceSource, candidates: Sequence[Candidate]) -> AbstractContextManager[Meter]:
        if self.live:
            return live_meter(source, self.workers())
        specs = [proposer_spec(candidate.to_measure, source.target) for candidate in candidates if candidate.to_measure]
        return replay_meter(source, specs, workers=self.workers(), progress=self.progress)

    def _settings(self, source: TraceSource, decoding: Decoding) -> dict[str, Any]:
        return measured_settings(
            source,
            decoding,
            engine=self.engine,
            mode="live" if self.live else "replay",
            prompts=source.details.get("prompts"),
            max_k=source.max_k,
        )

    def _prepare(self, source: TraceSource, candidates: Sequence[Candidate]) -> None:
        """Whatever can be refused before the work begins."""
        if self.baseline:
            for candidate in candidates:
                require_comparable(self.baseline, self._settings(source, candidate.decoding), source)
        workers, is_logged = self.workers(), source.identity.settings.is_logged
        require(not (self.server and is_logged), "--server generates its own answers, so it takes no logged ones.")
        require(not self.server or workers.size == 1, "--server runs in one process.")
        fingerprints = [candidate.report.fingerprints for candidate in candidates]
        workers.agree("drafters, target, prompts and settings", (source.identity.key, source.max_k, fingerprints))

    def _measure(self, source: TraceSource, candidates: Sequence[Candidate]) -> list[Report]:
        self._prepare(source, candidates)
        with _connect(self.server) as server, self._meter(source, candidates) as meter:
            examiner = Examiner(
                source=source, meter=meter, baseline=self.baseline, server=server, progress=self.progress
            )
            has_several = len({candidate.report.name for candidate in candidates}) > 1
            reports = [examiner.examine(each, is_one_of_several=has_several) for each in candidates]
            fingerprints = measured_fingerprints(source, meter.opened)
        return [
            replace(
                report,
                settings=self._settings(source, candidate.decoding),
                fingerprints=fingerprints | report.fingerprints,
                versions=measured_versions(source),
            )
            for report, candidate in zip(reports, candidates, strict=True)
        ]

    def run(self, source: TraceSource, candidates: Sequence[Candidate]) -> list[Report]:
        """One report for each candidate."""
        if any(candidate.to_measure for candidate in candidates):
            reports = self._measure(source, candidates)
        else:
            reports = [replace(candidate.report, versions=versions()) for candidate in candidates]
        target = target_summary(source.target)
        return [replace(report, target=target) for report in reports]


def validate_alone(
    target: ModelName,
    draft: ModelName,
    *,
    options: Options,
    progress: Progress,
    trace: Path | None = None,
    engines: EngineChoice = AS_TRAINED,
) -> Report:
    """For a command that shares no work among processes."""
    baseline = read_baseline_of(options.gates)
    source = trace_source(target, trace, options=options, progress=progress)
    (candidates,) = open_candidates([Saved(draft)], (), sources=[source], engines=engines, baseline=baseline)
    return Validation(progress=progress, baseline=baseline).run(source, candidates)[0]
