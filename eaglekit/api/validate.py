"""The validate command. It measures one drafter, or compares several drafters, checkpoints, targets or trees."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, replace
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from eaglekit.api.isolation import isolated
from eaglekit.drafters.alternatives import head_named_by
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.mtp.head import find_head
from eaglekit.engines.catalogue import GATING_ENGINES, releases_of
from eaglekit.engines.deployment import AS_TRAINED, EngineChoice, choose_engines, resolve_deployment
from eaglekit.engines.mtp.maths import served_maths
from eaglekit.engines.readers import DRAFTING_TREES
from eaglekit.findings import Code, Finding, errors, listing
from eaglekit.io.formats.memory import InMemory, checkpoint_in_memory, device_of
from eaglekit.io.formats.training_run import FoundDrafter, checkpoints_under, drafters_in
from eaglekit.io.source import ModelName
from eaglekit.io.text import read_object
from eaglekit.measure.candidates import Candidate, check_candidates, drafters_of, open_drafters
from eaglekit.measure.gates.baseline import Baseline
from eaglekit.measure.validation import Result, Validation, read_baseline_of
from eaglekit.options import Decoding, Gates, Options, Overrides, Prompts, Runtime, Serving, Tree, require
from eaglekit.progress import Progress, silent
from eaglekit.recording.origin import Origin, open_origin, pair_sources
from eaglekit.recording.source import TraceSource
from eaglekit.recording.workers import join_workers
from eaglekit.report.next_steps import (
    Invocation,
    after_failure,
    after_head_failure,
    new_folder,
    options_for,
    serving_steps,
)
from eaglekit.report.record import Compared, NextStep, Report
from eaglekit.report.sections.validation import comparison_report, reference_of, result_report, result_verdicts

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

T = TypeVar("T")
Draft = ModelName | InMemory

_PLACEHOLDER = "DRAFT"  # in reports and commands, for a drafter in memory


def _listed(given: T | Sequence[T] | None) -> list[T]:
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping | nn.Module):
        return list(given)
    return [] if given is None else [given]


def _found(drafts: Sequence[Draft], config: object, overrides: Overrides) -> list[FoundDrafter]:
    count = sum(not isinstance(each, str | os.PathLike) for each in drafts)
    require(count or config is None, "config is for a drafter in memory. For files, give Overrides(config=FILE).")
    if count and overrides.config:
        config = read_object(Path(overrides.config))
    found = []
    for place, draft in enumerate(drafts, 1):
        if isinstance(draft, str | os.PathLike):
            found += drafters_in(draft)
        else:
            name = _PLACEHOLDER if len(drafts) == 1 else f"{_PLACEHOLDER}{place}"
            found.append(FoundDrafter(name, in_memory=checkpoint_in_memory(draft, config, name)))
    return found


def _names_a_head(saved: FoundDrafter) -> bool:
    return not (saved.run or saved.in_memory) and bool(head_named_by(saved.name))


def _default_target(saved: Sequence[FoundDrafter], options: Options) -> ModelName:
    names = [each.name for each in saved if not each.in_memory]
    return default_target(names, options, in_memory=[each.in_memory for each in saved if each.in_memory])


def _where_it_lies(runtime: Runtime, saved: Sequence[FoundDrafter]) -> Runtime:
    held = next((each.in_memory for each in saved if each.in_memory), None)
    return replace(runtime, device=device_of(held)) if held and runtime.device == "auto" else runtime


def engines_asked(names: Sequence[str], options: Options) -> EngineChoice:
    require(not (options.as_trained and names), "--as-trained asks no engine, so it takes none.")
    return AS_TRAINED if options.as_trained else choose_engines(names, both_runners=options.gates.require_engine)


def as_trained_notes(options: Options) -> tuple[str, ...]:
    return ("No engine was asked whether it serves these files.",) if options.as_trained else ()


def _memory_notes(saved: Iterable[FoundDrafter]) -> tuple[str, ...]:
    names = listing(dict.fromkeys(each.name for each in saved if each.in_memory))
    return (f"In memory: {names}. Save the weights and the config, and give commands that folder.",) if names else ()


def _subfolder_notes(saved: FoundDrafter) -> tuple[str, ...]:
    """transformers' Trainer saves its last model in the run's own folder."""
    is_folder = not (saved.run or saved.in_memory) and os.path.isdir(saved.name)
    count = len(checkpoints_under(saved.name)) if is_folder else 0
    note = f"{saved.name} is a drafter itself. To compare the {count} in its subfolders too, name each of them."
    return (note,) if count else ()


def _drafts_for(origin: Origin, saved: Sequence[FoundDrafter], origins: Sequence[Origin]) -> Sequence[FoundDrafter]:
    """A model that is one of several targets stands for the MTP head of each, unless that one has lost its own."""
    if len(origins) == 1 or saved[0].in_memory or not (named := head_named_by(saved[0].name)):
        return saved
    own = find_head(origin.target.pinned_name) if origin.target.source else None
    is_a_target = any(each.target.name == named.model.name for each in origins)
    return [FoundDrafter(origin.target.pinned_name)] if is_a_target and own and not own.missing else saved


def _candidates(
    saved: Sequence[FoundDrafter],
    origins: Sequence[Origin],
    trees: Sequence[Tree],
    options: Options,
    *,
    engines: EngineChoice,
    baseline: Baseline | None,
    progress: Progress,
) -> list[tuple[TraceSource, list[Candidate]]]:
    """For each origin, one for each drafter and tree. All get the same k."""
    resolve = partial(resolve_deployment, options, engines=engines, baseline=baseline.inherited if baseline else None)
    opened = [
        open_drafters(_drafts_for(origin, saved, origins), options, origin.target, download=True) for origin in origins
    ]
    deployments = [resolve(origin.target, drafters_of(opened[0]), trace=origin.trace) for origin in origins]
    k = min(deployment.k for deployment in deployments)
    found: list[tuple[TraceSource, list[Candidate]]] = []
    for origin, drafters, resolved in zip(origins, opened, deployments, strict=True):
        deployment = replace(resolved, k=k)
        source = origin.source(deployment, options, progress)
        if found:
            pair_sources(found[0][0], source)
        by_tree = [deployment.with_tree(tree) for tree in trees] or [deployment]
        found.append((source, check_candidates(drafters, by_tree, source)))
    return found


def _serving_step(result: Result) -> tuple[NextStep, ...]:
    return serving_steps(result_verdicts(result), as_tree=bool(result.candidate.deployment.tree))[:1]


def _next_steps(result: Result, given: Invocation, engines: Sequence[str]) -> tuple[NextStep, ...]:
    """`given` is as the user stated it."""
    candidate = result.candidate
    deployment, saved = candidate.deployment, candidate.saved
    given = replace(given, options=result.as_limited(given.options))
    if candidate.head and errors(result.findings):
        given = replace(given, draft=saved.name, options=options_for(deployment, candidate.head.named, given.options))
        of_engine = candidate.judgement.limited.findings if candidate.judgement.limited else ()
        return after_head_failure(
            [*result.findings, *of_engine], given, engines, candidate.head.named, deployment.target
        )
    if not candidate.trained:
        return () if errors(result.findings) or result.pays is False else _serving_step(result)
    given = replace(given, draft=saved.name, options=options_for(deployment, candidate.trained.drafter, given.options))
    if errors(result.findings):
        return after_failure(result.findings, given, engines)
    if saved.run:
        return (given.converting("convert it", out=new_folder(saved.run, "converted")),)
    if not result.acceptance or result.pays is False:
        steps: tuple[NextStep, ...] = (given.diagnosing(),)
    else:
        converting = given.converting("convert it for an engine", DRAFTING_TREES if deployment.tree else engines)
        steps = _serving_step(result) or (converting,)
    if result.ngram and result.ngram.is_faster:
        steps += (given.looking_up(deployment.target.pinned_name),)
    return steps


def _maths_notes(candidate: Candidate) -> tuple[str, ...]:
    """Unless an engine was named."""
    head, deployment = candidate.head, candidate.deployment
    if not (head and head.maths) or deployment.engines.measured:
        return ()
    newest = (releases_of(engine)[-1] for engine in GATING_ENGINES)
    others = [each.engine for each in newest if served_maths(each, head.named, deployment.k) not in (None, head.maths)]
    return tuple(
        f"This is {deployment.release.name}'s figure. --engine {each} runs the head otherwise." for each in others
    )


def _report_of_one_target(results: Sequence[Result], given: Invocation, engines: Sequence[str]) -> Report:
    saved = [result.candidate.saved for result in results]
    notes = as_trained_notes(given.options) + _memory_notes(saved)
    trees = [astuple(tree) for result in results if (tree := result.candidate.deployment.tree)]
    names, runs = [str(each.name) for each in saved], {each.run for each in saved}
    if len(results) == 1:
        steps = _next_steps(results[0], given, engines)
        return result_report(
            names[0],
            results[0],
            notes=notes + _subfolder_notes(saved[0]) + _maths_notes(results[0].candidate),
            next_steps=steps,
        )
    of: Compared
    name: str | None
    if len(set(trees)) > 1:
        of, name, names = "trees", names[0], [",".join(map(str, tree)) for tree in trees]
    elif runs == {None}:
        of, name = "drafters", None
    else:
        of, name = "checkpoints", runs.pop() if len(runs) == 1 else None
    steps = _next_steps(reference_of(results, of), given, engines)
    named = list(zip(names, results, strict=True))
    return comparison_report(name, named, of, findings=(), notes=notes, next_steps=steps)


def _report_of_targets(
    results: Sequence[Result],
    sources: Sequence[TraceSource],
    givens: Sequence[Invocation],
    names: Sequence[str],
    engines: Sequence[str],
) -> Report:
    first, findings = results[0], []
    for name, result, source in zip(names, results, sources, strict=True):
        if first.acceptance and result.acceptance and not source.has_tokenizer(first.fingerprints):
            message = f"The tokenizer or chat template of {name} is not that of {names[0]}."
            findings.append(Finding(Code.OTHER_TOKENIZER, message, "warning"))
    to_act_on = next((index for index, result in enumerate(results) if errors(result.findings)), -1)
    return comparison_report(
        str(first.candidate.saved.name),
        list(zip(names, results, strict=True)),
        "targets",
        findings=findings,
        notes=as_trained_notes(givens[0].options) + _memory_notes([first.candidate.saved]),
        next_steps=_next_steps(results[to_act_on], givens[to_act_on], engines),
    )


@isolated()
def validate(
    target: ModelName | Sequence[ModelName] | None,
    draft: Draft | Sequence[Draft],
    *,
    config: "Mapping[str, Any] | PreTrainedConfig | None" = None,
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
    distribute: bool = False,
    progress: Progress = silent,
) -> Report:
    """Check the drafter, measure its acceptance, and apply the gates. It passes only if `engine` serves the files as
    they are, or without one the newest vLLM or SGLang. With `as_trained`, and for a training run, no engine is asked.

    A `target` of None is the trace's, or else the one that the drafter names. Several drafters, a training run's
    folder, several targets or traces, or several `trees` give one report that compares them.

    A drafter may be a state dict with its `config`, or a module, whose own config is the default. It is judged as its
    saved folder would be, and measured on its device. With `distribute`, the processes that torchrun started share the
    prompts, and each must make this call."""
    targets: list[ModelName] = _listed(target)
    traces: list[ModelName] = _listed(trace)
    drafts: list[Draft] = _listed(draft)
    trees = list(dict.fromkeys(filter(None, (decoding.tree, *trees))))
    require(drafts, "Give at least one drafter.")
    require(
        not live or not (traces or server), "--live runs the target itself, so it takes neither --trace nor --server."
    )
    require(not (live and prompts.is_logged), "--live generates the answers, so it does not take --answers logged.")
    saved = _found(drafts, config, overrides)
    if len(saved) > 1 and not (targets or traces) and all(map(_names_a_head, saved)):
        targets, saved = [each.name for each in saved], saved[:1]  # each head on its own model
    several = [count > 1 for count in (len(saved), len(traces or targets), len(trees))]
    require(sum(several) <= 1, "Compare one thing at a time: several drafters, several targets or several trees.")
    require(not (server and any(several)), "A server runs one drafter, so --server takes one --draft, target and tree.")
    require(not (targets and traces) or len(targets) == len(traces), "Give one --target for each --trace, or none.")
    deepest = replace(decoding, tree=max(trees, key=lambda tree: tree.steps, default=None))
    options = Options(
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=deepest,
        runtime=_where_it_lies(runtime, saved),
        gates=gates,
        as_trained=as_trained,
        samples=samples,
    )
    names = [] if engine is None else [engine]
    engines, baseline = engines_asked(names, options), read_baseline_of(gates)
    chosen = targets if targets or traces else [_default_target(saved, options)]
    origins = [open_origin(its_target, its_trace, options) for its_target, its_trace in zip_longest(chosen, traces)]
    by_source = _candidates(saved, origins, trees, options, engines=engines, baseline=baseline, progress=progress)

    results = []
    with ExitStack() as stack:
        workers = cache(lambda: stack.enter_context(join_workers(distribute)))
        for source, candidates in by_source:
            validation = Validation(
                source=source,
                progress=progress,
                baseline=baseline,
                workers=workers,
                engine=engine,
                live=live,
                server=server,
            )
            results += validation.run(candidates)

    stated = replace(options, runtime=runtime)
    givens = [
        Invocation("", its_target or (origin.target.pinned_name if its_trace else None), stated, its_trace)
        for origin, its_target, its_trace in zip_longest(origins, targets, traces)
    ]
    if len(origins) == 1:
        return _report_of_one_target(results, givens[0], names)
    sources = [source for source, _ in by_source]
    return _report_of_targets(results, sources, givens, list(map(str, targets or traces)), names)
