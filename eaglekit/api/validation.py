"""The validate command."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from eaglekit.api.candidates import Candidate, Examiner, open_candidates
from eaglekit.files.source import ModelName
from eaglekit.gate.baseline import Baseline, require_comparable
from eaglekit.measure.meters import Meter, live_meter, replay_meter
from eaglekit.models.device import choose_device
from eaglekit.progress import Progress, silent
from eaglekit.recipe.options import Decoding, Gates, Options, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.measured import measured_settings, measured_versions
from eaglekit.report.record import Report
from eaglekit.report.several import ranked
from eaglekit.report.summaries import target_summary
from eaglekit.rules.verdicts import EngineChoice, choose_engines
from eaglekit.runner.workers import Workers, join_workers
from eaglekit.trace.source import TraceSource
from eaglekit.trace.sources import trace_source
from eaglekit.version import versions

if TYPE_CHECKING:
    from eaglekit.server.client import Server


def _read_baseline(gates: Gates) -> Baseline | None:
    if not gates.baseline:
        return None
    from eaglekit.gate.stored_report import read_baseline

    return read_baseline(Path(gates.baseline))


def _connect(url: str | None) -> AbstractContextManager["Server | None"]:
    if url is None:
        return nullcontext()
    from eaglekit.server.client import connect

    return connect(url)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Validation:
    options: Options
    progress: Progress
    trace: str | os.PathLike[str] | None = None
    engine: str | None = None
    live: bool = False
    server: str | None = None
    is_served: bool = False  # the engines were asked already
    shares_work: bool = True  # among the processes that `torchrun` started

    def _engines(self) -> EngineChoice:
        runner = "cpu" if choose_device(self.options.runtime.device).type == "cpu" else "gpu"
        engines = choose_engines(self.engine, runner=runner, required=self.options.gates.require_engine)
        return replace(engines, if_unserved=None) if self.is_served else engines

    def _meter(
        self, source: TraceSource, candidates: Sequence[Candidate], workers: Workers
    ) -> AbstractContextManager[Meter]:
        if self.live:
            return live_meter(source, workers)
        drafters = [candidate.to_measure for candidate in candidates if candidate.to_measure]
        return replay_meter(source, drafters, workers=workers, progress=self.progress)

    def _measure(self, source: TraceSource, candidates: Sequence[Candidate], baseline: Baseline | None) -> list[Report]:
        with join_workers() if self.shares_work else nullcontext(Workers()) as workers:
            is_logged = source.identity.settings.is_logged
            require(not (self.server and is_logged), "--server generates its own answers, so it takes no logged ones.")
            require(not self.server or workers.size == 1, "--server runs in one process.")
            fingerprints = [candidate.report.fingerprints for candidate in candidates]
            workers.agree("drafters, target, prompts and settings", (source.identity.key, source.max_k, fingerprints))
            with _connect(self.server) as server, self._meter(source, candidates, workers) as meter:
                examiner = Examiner(
                    source=source, meter=meter, baseline=baseline, server=server, progress=self.progress
                )
                return [examiner.examine(each, is_one_of_several=len(candidates) > 1) for each in candidates]

    def run(self, target: ModelName | None, drafts: Sequence[ModelName]) -> Report:
        engines = self._engines()
        baseline = _read_baseline(self.options.gates)
        source = trace_source(target, self.trace, options=self.options, progress=self.progress)
        candidates = open_candidates(drafts, source, engines)
        described = target_summary(source.target, source.details.get("revision"))
        shared = Report(command="validate", target=described, versions=versions())
        if not any(candidate.to_measure for candidate in candidates):
            return ranked([candidate.report for candidate in candidates], shared)

        settings = measured_settings(
            source,
            engine=self.engine,
            mode="live" if self.live else "replay",
            prompts=source.details.get("prompts"),
            max_k=source.max_k,
        )
        if baseline:
            require_comparable(baseline, settings, source.identity)
        reports = self._measure(source, candidates, baseline)
        fingerprints = source.identity.fingerprints()
        shared = replace(shared, settings=settings, fingerprints=fingerprints, versions=measured_versions(source))
        return ranked(reports, shared)


def validate(
    target: ModelName | None,
    draft: ModelName | Sequence[ModelName],
    *,
    engine: str | None = None,
    live: bool = False,
    trace: str | os.PathLike[str] | None = None,
    server: str | None = None,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    gates: Gates = Gates(),
    progress: Progress = silent,
) -> Report:
    """Check the drafter, measure its acceptance as trained or as `engine` reads it, and apply the gates.

    With a `trace` the target may be None. Several drafters give one report that ranks them."""
    drafts = [draft] if isinstance(draft, str | os.PathLike) else list(draft)
    require(drafts, "Give at least one --draft.")
    if live:
        require(not trace and not server, "--live runs the target itself, so it takes neither --trace nor --server.")
    require(not (live and prompts.is_logged), "--live generates the answers, so it does not take --answers logged.")
    if server:
        require(len(drafts) == 1, "A server runs one drafter, so --server takes one --draft.")
    options = Options(
        overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime, gates=gates
    )
    validation = _Validation(options=options, progress=progress, trace=trace, engine=engine, live=live, server=server)
    return validation.run(target, drafts)


def validate_alone(
    target: ModelName,
    draft: ModelName,
    *,
    options: Options,
    progress: Progress,
    trace: Path | None = None,
    is_served: bool = False,
) -> Report:
    """For a command that shares no work among processes. `is_served` says that the engines were asked already."""
    validation = _Validation(options=options, progress=progress, trace=trace, is_served=is_served, shares_work=False)
    return validation.run(target, [draft])
