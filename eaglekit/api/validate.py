"""The validate command. It measures one drafter, or compares several drafters, checkpoints, targets or trees."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from functools import cache

from eaglekit.api.candidates import Candidate, open_candidates
from eaglekit.api.default_target import default_target
from eaglekit.api.measuring import Validation, engine_choice, read_baseline_of
from eaglekit.api.targets import open_sources, tokenizer_findings
from eaglekit.drafters.dflash.checks import with_default_k
from eaglekit.io.formats.training_run import Saved, checkpoints_under, drafters_in
from eaglekit.io.source import ModelName
from eaglekit.options import Decoding, Gates, Options, Overrides, Prompts, Runtime, Serving, Tree, require
from eaglekit.progress import Progress, silent
from eaglekit.recording.source import TraceSource
from eaglekit.recording.workers import join_workers
from eaglekit.report.next_steps import Given, after_validate, new_folder
from eaglekit.report.record import Report
from eaglekit.report.sections.comparison import compared


def _listed(names: ModelName | Sequence[ModelName] | None) -> list[ModelName]:
    return [names] if isinstance(names, str | os.PathLike) else list(names or ())


def _with_next_steps(
    report: Report,
    candidate: Candidate,
    source: TraceSource,
    *,
    target: ModelName | None,
    trace: ModelName | None,
    run: str | None,
) -> Report:
    if not report.drafter:
        return report
    decoding, drafters = candidate.decoding, [candidate.trained.drafter] if candidate.trained else []
    if with_default_k(replace(decoding, k=None), drafters, recorded=source.recorded_k) == decoding:
        decoding = replace(decoding, k=None)  # it need not be said
    given = Given(report.drafter.name, target, replace(source.options, decoding=decoding), trace)
    if run and report.passed:
        step = given.converting("convert it", out=new_folder(run, "converted"))
        return replace(report, next_steps=(step,))
    best_k = report.acceptance and report.acceptance.best_k
    verdicts = candidate.verdicts(source, best_k or candidate.decoding.depth)
    steps = after_validate(report, given, at_best_k=verdicts, engine=report.settings.get("engine"))
    return replace(report, next_steps=steps or None)


def _with_note_on_subfolders(report: Report, draft: ModelName) -> Report:
    """transformers' Trainer saves its last model in the run's own folder."""
    count = len(checkpoints_under(draft)) if os.path.isdir(draft) else 0
    if not count:
        return report
    note = f"{draft} is a drafter itself. To compare the {count} in its subfolders too, name each of them."
    return replace(report, notes=(*report.notes, note))


def _of_one_target(reports: Sequence[Report], saved: Sequence[Saved], trees: Sequence[Tree]) -> Report:
    if len(trees) > 1:
        names = [",".join(map(str, astuple(tree))) for tree in trees]
        named = [replace(report, name=name) for report, name in zip(reports, names, strict=True)]
        return compared(named, "trees", str(saved[0].name))
    runs = {each.run for each in saved}
    if runs == {None}:
        return _with_note_on_subfolders(reports[0], saved[0].name) if len(saved) == 1 else compared(reports, "drafters")
    return compared(reports, "checkpoints", runs.pop() if len(runs) == 1 else None)


def _of_several_targets(
    reports: Sequence[Report], sources: Sequence[TraceSource], names: Sequence[ModelName]
) -> Report:
    named = [replace(report, name=os.fspath(name)) for report, name in zip(reports, names, strict=True)]
    whole = compared(named, "targets", reports[0].name).with_findings(tokenizer_findings(sources, named))
    failed = [report for report in named if not report.passed]
    return replace(whole, next_steps=(failed[0] if failed else named[-1]).next_steps)


def validate(
    target: ModelName | Sequence[ModelName] | None,
    draft: ModelName | Sequence[ModelName],
    *,
    engine: str | None = None,
    as_trained: bool = False,
    live: bool = False,
    samples: bool = False,
    trace: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    server: str | None = None,
    trees: Sequence[Tree] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    gates: Gates = Gates(),
    progress: Progress = silent,
) -> Report:
    """Check the drafter, measure its acceptance, and apply the gates. It passes only if `engine` serves the files as
    they are, or without one the newest vLLM or SGLang. With `as_trained`, and for a training run, no engine is asked.

    A `target` of None is the trace's, or else the one that the drafter names. Several drafters, a training run's
    folder, several targets or traces, or several `trees` give one report that compares them."""
    targets, traces = _listed(target), _listed(trace)
    trees = list(dict.fromkeys(filter(None, (decoding.tree, *trees))))
    require(_listed(draft), "Give at least one drafter.")
    require(
        not live or not (traces or server), "--live runs the target itself, so it takes neither --trace nor --server."
    )
    require(not (live and prompts.is_logged), "--live generates the answers, so it does not take --answers logged.")
    saved = [each for name in _listed(draft) for each in drafters_in(name)]
    several = [count > 1 for count in (len(saved), len(traces or targets), len(trees))]
    require(sum(several) <= 1, "Compare one thing at a time: several drafters, several targets or several trees.")
    require(not (server and any(several)), "A server runs one drafter, so --server takes one --draft, target and tree.")
    deepest = replace(decoding, tree=max(trees, key=lambda tree: tree.steps, default=None))
    options = Options(
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=deepest,
        runtime=runtime,
        gates=gates,
        as_trained=as_trained,
        samples=samples,
    )

    engines, baseline = engine_choice([] if engine is None else [engine], options), read_baseline_of(gates)
    chosen = targets if targets or traces else [default_target([each.name for each in saved], options)]
    sources = open_sources(chosen, traces, options=options, progress=progress)
    by_source = open_candidates(saved, trees, sources=sources, engines=engines, baseline=baseline)
    run = saved[0].run
    reports = []
    with ExitStack() as stack:
        workers = cache(lambda: stack.enter_context(join_workers()))
        validation = Validation(
            progress=progress, baseline=baseline, workers=workers, engine=engine, live=live, server=server
        )
        for index, (source, candidates) in enumerate(zip(sources, by_source, strict=True)):
            stated = targets[index] if targets else None
            its_trace = traces[index] if traces else None
            if traces and not targets:
                stated = source.target.pinned_name
            for report, candidate in zip(validation.run(source, candidates), candidates, strict=True):
                reports.append(_with_next_steps(report, candidate, source, target=stated, trace=its_trace, run=run))
    if len(sources) > 1:
        return _of_several_targets(reports, sources, targets or traces)
    return _of_one_target(reports, saved, trees)
