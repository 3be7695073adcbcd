"""The validate command."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eaglekit.api import measurement
from eaglekit.api.measurement import Candidate, EngineChoice
from eaglekit.api.summaries import Model, tagged, target_summary, versions
from eaglekit.api.traces import Ask, Recorder, measured_versions, open_inputs, prepare, recorded, replay_place, summary
from eaglekit.api.unused import unused_in_measuring
from eaglekit.decode.comparison import compare_live
from eaglekit.decode.counters import Counted, acceptance_of, summarise
from eaglekit.decode.device import choose_device
from eaglekit.decode.draft_model import DraftModel, Loader
from eaglekit.decode.replay import replay
from eaglekit.decode.session import output_tokens
from eaglekit.decode.settings import Identity, needed_boundaries
from eaglekit.decode.trace import Trace, check_coverage
from eaglekit.decode.workers import Workers, join_workers
from eaglekit.drafter import Drafter
from eaglekit.engines.profiles import select_profiles
from eaglekit.engines.reading import Deployment
from eaglekit.findings import Code, EaglekitError
from eaglekit.gate.baseline import Baseline, require_comparable
from eaglekit.gate.server import compare_server
from eaglekit.gate.stored_report import read_baseline
from eaglekit.progress import Progress, silent
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import DEFAULT_MAX_K, Decoding, Gates, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.record import Report, TraceSummary
from eaglekit.rules.engine import read_as
from eaglekit.server.client import Server, connect
from eaglekit.target import Target


@dataclass(frozen=True, slots=True)
class _Bench:
    """What every drafter of one run is measured on."""

    ask: Ask
    target: Target
    workers: Workers
    max_k: int
    gates: Gates
    baseline: Baseline | None

    def finish(self, candidate: Candidate, counted: Counted, cost: float | None = None, **parts: Any) -> Report:
        acceptance = acceptance_of(counted, self.ask.decoding, self.max_k, cost)
        samples = measurement.samples_of(counted, self.ask.decoding.depth)
        report = replace(candidate.report, acceptance=acceptance, samples=samples, **parts)
        return measurement.gated(report, self.gates, self.baseline)


def _engines(engine: str | None, device: str, gates: Gates) -> tuple[EngineChoice, list[str]]:
    """Of a release's two model runners, the one that would run on this device is measured, unless one is named."""
    profiles, notes = select_profiles([] if engine is None else [engine])
    runner = "cpu" if choose_device(device).type == "cpu" else "gpu"
    measured = [profile for profile in profiles if profile.runner in (None, runner) or "+" in (engine or "")]
    if gates.require_engine:
        return EngineChoice(measured, [profile for profile in profiles if profile not in measured], "error"), notes
    return EngineChoice(measured), notes


def _live(bench: _Bench, recorder: Recorder, candidates: Sequence[Candidate]) -> Iterator[Report]:
    session, decoding = recorder.session(), bench.ask.decoding
    loader, conversations = Loader(bench.target, recorder.place), bench.workers.share(recorder.conversations)
    for candidate, drafter in ((candidate, candidate.measured) for candidate in candidates):
        if drafter is None:
            yield candidate.report
            continue
        mine = compare_live(
            session, DraftModel(drafter, loader), conversations, decoding, bench.max_k, bench.ask.progress
        )
        shares = bench.workers.gather(mine)
        rounds = [request for share in shares for request in share.rounds]
        answers = [answer for share in shares for answer in share.answers]
        counted = Counted(answers, {key: runs for share in shares for key, runs in share.runs.items()}, rounds)
        replayed = summarise(counted.rounds(decoding.depth), decoding.depth, decoding.depth)
        live, findings = measurement.live_summary(shares, replayed)
        drafting, verifying = (
            sum(seconds) for seconds in zip(*((s.draft_seconds, s.verify_seconds) for s in shares), strict=True)
        )
        cost = drafting / decoding.depth / verifying if verifying else None
        yield bench.finish(candidate, counted, cost, live=live, findings=(*candidate.report.findings, *findings))


def _replayed(bench: _Bench, trace: Trace, loader: Loader, drafter: Drafter, *, whole: bool) -> Counted:
    """`whole` says that every worker holds the whole trace, and must take only its share."""
    check_coverage(trace, needed_boundaries(drafter, bench.target), bench.max_k)
    recordings = bench.workers.share(trace.recordings) if whole else trace.recordings
    model, ask = DraftModel(drafter, loader), bench.ask
    settings, most = trace.identity.settings, ask.runtime.batch_size
    runs = replay(model, recordings, trace.boundaries, settings, ask.decoding, bench.max_k, ask.progress, most)
    counted = Counted()
    for answers, their_runs in bench.workers.gather(([recording.answer for recording in recordings], runs)):
        counted.answers += answers
        counted.runs |= their_runs
    return counted


def _against_server(
    bench: _Bench, server: Server, trace: Trace, candidate: Candidate, counted: Counted, report: Report
) -> Report:
    require(not any(r.answer.images for r in trace.recordings), "--server sends token ids, so it takes no images.")
    prompts = [recording.tokens.read(0, recording.answer.prompt_tokens).tolist() for recording in trace.recordings]
    served, decoding = server.ask(prompts, trace.identity.settings, bench.ask.progress), bench.ask.decoding
    k = served.k or decoding.depth
    comparable = k == decoding.depth or (not decoding.tree and 0 < k <= bench.max_k)
    reference = summarise(counted.rounds(k), k, k) if comparable else None
    static = []
    if trained := candidate.trained:
        profiles, _ = select_profiles([server.release])
        deployment = Deployment(trained.drafter, bench.target, bench.ask.serving)
        static = [finding for p in profiles for finding in read_as(p, trained.checkpoint, deployment).findings]
    comparison, findings = compare_server(server, served, reference, list(map(output_tokens, trace.recordings)), static)
    return replace(report, server=comparison, findings=(*report.findings, *findings))


@contextmanager
def _trace(
    bench: _Bench, source: Recorder | tuple[Trace, Path], candidates: Sequence[Candidate]
) -> Iterator[tuple[Trace, TraceSummary]]:
    if isinstance(source, Recorder):
        needed = [b for c in candidates if c.measured for b in needed_boundaries(c.measured, bench.target)]
        with recorded(source, needed, bench.max_k, bench.workers) as found:
            yield found
    else:
        yield source[0], summary(*source, reused=True)


def _replay(
    bench: _Bench, source: Recorder | tuple[Trace, Path], candidates: Sequence[Candidate], server: Server | None
) -> Iterator[Report]:
    with _trace(bench, source, candidates) as (trace, described):
        loader = Loader(bench.target, replay_place(trace, bench.ask.runtime))
        for candidate in candidates:
            if candidate.measured is None:
                yield candidate.report
                continue
            try:
                counted = _replayed(bench, trace, loader, candidate.measured, whole=not isinstance(source, Recorder))
            except EaglekitError as error:
                if error.finding.code is not Code.NOT_FINITE and (
                    len(candidates) == 1 or error.finding.code is Code.RUN_FAILED
                ):
                    raise
                yield replace(candidate.report, findings=(*candidate.report.findings, error.finding))
                continue
            report = bench.finish(candidate, counted, trace=described)
            yield _against_server(bench, server, trace, candidate, counted, report) if server else report


def _candidates(
    drafts: Sequence[Model], overrides: Overrides, target: Target, engines: EngineChoice, ask: Ask
) -> Iterator[Candidate]:
    """Among several drafters, one that cannot be read does not hide the others."""
    for draft in drafts:
        try:
            yield measurement.open_candidate(draft, overrides, target, engines, ask)
        except EaglekitError as error:
            if len(drafts) == 1:
                raise
            yield Candidate(Report(command="validate", name=str(draft), findings=(error.finding,)))


def _together(reports: Sequence[Report], identity: Identity | None, **shared: Any) -> Report:
    fingerprints = identity.fingerprints() if identity else {}
    reports = [replace(report, fingerprints=fingerprints | report.fingerprints, **shared) for report in reports]
    if len(reports) == 1:
        return reports[0]
    ranked = tuple(
        sorted(reports, key=lambda report: -(report.acceptance.acceptance_length if report.acceptance else 0))
    )
    findings = tuple(finding for report in ranked for finding in tagged(report.findings, report.name or ""))
    best = {"acceptance": ranked[0].acceptance, "trace": ranked[0].trace}
    return Report(command="validate", findings=findings, reports=ranked, fingerprints=fingerprints, **best, **shared)  # type: ignore[arg-type]


def validate(
    target: Model | None,
    draft: Model | Sequence[Model],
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
    ask = Ask(prompts, decoding, serving, runtime, progress)
    return _validate(target, draft, ask, overrides, gates, engine=engine, live=live, trace=trace, server=server)


def validate_alone(
    target: Model,
    draft: Model,
    *,
    trace: Path | None = None,
    served: bool = False,
    overrides: Overrides = Overrides(),
    gates: Gates = Gates(),
    **asked: Any,
) -> Report:
    """For a command that shares no work among processes. `served` says that the engines were asked already."""
    return _validate(target, draft, Ask(**asked), overrides, gates, trace=trace, served=served, alone=True)


def _validate(
    target: Model | None,
    draft: Model | Sequence[Model],
    ask: Ask,
    overrides: Overrides,
    gates: Gates,
    *,
    engine: str | None = None,
    live: bool = False,
    trace: str | os.PathLike[str] | None = None,
    server: str | None = None,
    served: bool = False,
    alone: bool = False,
) -> Report:
    decoding, runtime = ask.decoding, ask.runtime
    drafts = [draft] if isinstance(draft, str | os.PathLike) else list(draft)
    require(drafts, "Give at least one --draft.")
    require(
        not (live and (trace or server)), "--live runs the target itself, so it takes neither --trace nor --server."
    )
    require(not server or len(drafts) == 1, "A server runs one drafter, so --server takes one --draft.")
    engines, notes = _engines(engine, runtime.device, gates)
    engines = replace(engines, if_unserved=None) if served else engines
    baseline = read_baseline(Path(gates.baseline)) if gates.baseline else None
    opened, given, doubts = open_inputs(target, trace, ask)
    if given:  # the engine must serve the target as it was recorded
        ask = replace(ask, serving=replace(ask.serving, hf_overrides=given.identity.settings.hf_overrides))
    doubts += unused_in_measuring(decoding, gates)
    candidates = [
        replace(candidate, report=replace(candidate.report, findings=(*candidate.report.findings, *doubts)))
        for candidate in _candidates(drafts, overrides, opened, engines, ask)
    ]
    described = {"target": target_summary(opened, given and given.details.get("revision")), "notes": tuple(notes)}
    if not any(candidate.measured for candidate in candidates):
        return _together([candidate.report for candidate in candidates], None, **described, versions=versions())
    source: Recorder | tuple[Trace, Path] = (given, Path(trace)) if given and trace else prepare(opened, ask)
    if isinstance(source, Recorder):
        identity, place, details, deepest = source.identity, source.place, source.details(), DEFAULT_MAX_K
    else:
        identity, place, details, deepest = (
            source[0].identity,
            replay_place(source[0], runtime),
            dict(source[0].details),
            source[0].max_k,
        )
    max_k = decoding.lookahead(deepest)
    others = {"engine": engine, "mode": "live" if live else "replay", "prompts": details.get("prompts"), "max_k": max_k}
    settings = measurement.report_settings(identity, decoding, place, **others, overrides=changed_values(overrides))
    if baseline:
        require_comparable(baseline, settings, identity)
    with nullcontext(Workers()) if alone else join_workers() as workers:
        require(not server or workers.size == 1, "--server runs in one process.")
        workers.agree(
            "drafters, target, prompts and settings", (identity.key, max_k, [c.report.fingerprints for c in candidates])
        )
        bench = _Bench(ask, opened, workers, max_k, gates, baseline)
        if live and isinstance(source, Recorder):
            reports = list(_live(bench, source, candidates))
        else:
            with nullcontext() if server is None else connect(server) as connected:
                reports = list(_replay(bench, source, candidates, connected))
    return _together(reports, identity, **described, settings=settings, versions=measured_versions(details))
