"""The record command."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from eaglekit.api.forecast import forecast_recording, without_downloads
from eaglekit.api.isolation import isolated
from eaglekit.drafters.checks.drafter import check_target, unmeasurable
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.mtp.assistant import Assistant, assistant_layer_ids
from eaglekit.drafters.mtp.head import find_head
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.engines.deployment import AS_TRAINED, Deployment, Inherited, choose_engines, resolve_deployment
from eaglekit.findings import Code, Finding, as_warning
from eaglekit.io.access import Kind, Output, input_access, output_access, permit, refuse_loss
from eaglekit.io.formats.training_run import drafters_in
from eaglekit.io.source import ModelName
from eaglekit.measure.answers import check_answers
from eaglekit.measure.candidates import OpenedDrafter, check_candidates, drafters_of, open_drafters
from eaglekit.measure.heads import layers_for_any_release
from eaglekit.measure.stopping.meter import StoppingMeter
from eaglekit.measure.validation import read_baseline_of
from eaglekit.options import Decoding, Gates, Options, Overrides, Prompts, Runtime, Serving, require
from eaglekit.progress import Progress, silent
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.output import Taps, has_earlier_defaults, layers_to_record, record_to_file
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.workers import Workers, join_workers
from eaglekit.report.next_steps import Invocation
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import target_summary
from eaglekit.trace.container import hub_address
from eaglekit.trace.format import has_trace_header
from eaglekit.trace.identity import IGNORED, Settings
from eaglekit.version import versions


@contextmanager
def _recorder(
    deployment: Deployment, options: Options, progress: Progress, url: str | None, layer_ids: Sequence[int]
) -> Iterator[Recorder]:
    if url is None:
        yield LocalTarget(deployment, options, progress)
        return
    from eaglekit.recording.server.connection import Connection
    from eaglekit.recording.server.recorder import ServedTarget

    with closing(Connection(url)) as connection:
        yield ServedTarget(deployment, options, progress, connection=connection, layer_ids=layer_ids)


def _obstacles(opened: Sequence[OpenedDrafter], *, has_taps: bool) -> tuple[list[Finding], list[Finding]]:
    """The errors that stop the recording, and a warning for each checkpoint that a training run can do without."""
    faults = {}
    for each in opened:
        # The layers that are stated may be the very ones to diagnose it on.
        found = [one for one in unmeasurable(each.findings) if not (has_taps and one.code is Code.TAPS_INVALID)]
        faults[each.saved] = found
    usable_runs = {saved.run for saved, found in faults.items() if saved.run and not found}
    obstacles, left_out = [], []
    for saved, found in faults.items():
        if saved.run not in usable_runs:
            obstacles += found
        elif found:
            left_out.append(as_warning(replace(found[0], message=f"{saved.name}: {found[0].message}")))
    return obstacles, left_out


def _layers_read(opened: Sequence[OpenedDrafter], target: Target) -> Iterator[int]:
    for each in opened:
        if each.trained:
            yield from each.trained.drafter.needed_layer_ids(target)
        if each.head:
            yield from layers_for_any_release(each.head, target)
        if isinstance(each.alternative, Assistant):
            yield from assistant_layer_ids(target)


def _stopper(
    opened: Sequence[OpenedDrafter], deployment: Deployment, source: Recorder, workers: Workers
) -> StoppingMeter:
    """It ends the recording once every drafter, as it was trained, is measured precisely enough."""
    candidates = check_candidates(opened, [replace(deployment, engines=AS_TRAINED)], source)
    require(any(each.spec for each in candidates), "--precision needs a drafter that `validate` can measure.")
    return StoppingMeter(source, candidates, workers=workers, progress=source.progress)


def _earlier_defaults(prompts: Prompts) -> Inherited:
    """A trace from before a target's and a record's own settings counted is kept, as it always was."""
    settings = Settings(request_settings=IGNORED)
    return Inherited(settings=replace(settings, max_new_tokens=0) if prompts.is_logged else settings)


@isolated()
def record(
    target: ModelName | None,
    out: str | os.PathLike[str],
    *,
    drafts: Sequence[ModelName] = (),
    taps: Taps = None,
    server: str | None = None,
    engine: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    precision: float | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    distribute: bool = False,
    progress: Progress = silent,
) -> Report:
    """Record the target's answers and hidden states as a trace, keeping `taps` and whatever `drafts` read. An earlier
    trace at `out` is reused if it holds this one. One of other inputs is replaced only with `overwrite`. An
    interrupted recording resumes.

    With `dry_run`, it only reports the trace's size and the memory needed.

    `server` is the address of a vLLM that saves hidden states. It then answers in place of the local target.
    `engine` is the one whose meaning the sampling settings have; by default vLLM. With `baseline`, a stored JSON
    report, the trace gets the sampling of that report. With `precision`, prompts are drawn in a shuffled order until
    each drafter's interval is within that share of its acceptance length."""
    require(not hub_address(out), "--out takes a local file; upload that with `hf upload`.")
    path = Path(out)
    options = Options(
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=decoding,
        runtime=runtime,
        gates=Gates(precision=precision),
    )
    require(drafts or precision is None, "--precision is that of a drafter's acceptance length, so name a drafter.")
    checkpoints = [saved for draft in drafts for saved in drafters_in(draft)]
    if target is None:
        require(drafts, "Give --target, or a drafter that names one.")
        target = default_target([saved.name for saved in checkpoints], options)
    inputs = input_access(models=(target, *drafts), files=(baseline, *prompts.files, *overrides.files))
    # Whether a trace that is there must go at all shows only once the inputs are fingerprinted.
    permit(inputs + output_access(path, Kind.TRACE, overwrite=overwrite or has_trace_header(path)))
    opened_target = open_target(target, serving.hf_overrides)
    opened_target = without_downloads(opened_target) if dry_run else opened_target
    described = target_summary(opened_target)

    opened = open_drafters(checkpoints, options, opened_target, download=precision is not None and not dry_run)
    obstacles, left_out = _obstacles(opened, has_taps=bool(taps))
    own_head = None if drafts or taps else find_head(target)
    own = layers_for_any_release(own_head, opened_target) if own_head else ()
    layer_ids = layers_to_record(opened_target, taps, _layers_read(opened, opened_target), own)
    if obstacles:
        return Report(command="record", findings=tuple(obstacles), target=described, versions=versions())
    stored = read_baseline_of(Gates(baseline=Path(baseline))) if baseline else None
    inherited = stored.inherited if stored else None
    if not (inherited or overwrite) and has_earlier_defaults(path):
        inherited = _earlier_defaults(prompts)
    engines = choose_engines([engine] if engine else [])
    deployment = resolve_deployment(options, opened_target, drafters_of(opened), engines=engines, baseline=inherited)
    if dry_run:
        has_head = any(each.head for each in opened)
        forecast, refusals = forecast_recording(
            deployment, options, path, set(layer_ids), has_head=has_head, is_served=server is not None
        )
        findings = (*refusals, *left_out)
        return Report(
            command="record", name=str(out), findings=findings, target=described, forecast=forecast, versions=versions()
        )

    with _recorder(deployment, options, progress, server, layer_ids) as source, join_workers(distribute) as workers:
        if source.has_images and any(each.head for each in opened):  # a head takes the embeddings of an image
            layer_ids = tuple(sorted({*layer_ids, 0}))
        workers.agree("target, prompts and settings", (source.key, layer_ids, deployment.max_k))
        stopper = _stopper(opened, deployment, source, workers) if precision else None
        recorded = record_to_file(
            source,
            path,
            layer_ids=layer_ids,
            workers=workers,
            overwrite=overwrite,
            before_replacing=lambda: refuse_loss(Output(path, Kind.TRACE, overwrite)),
        )
    drafting = Decoding(k=decoding.k, tree=decoding.tree, sample_drafts=decoding.sample_drafts)
    replay = Invocation(
        drafts[0] if drafts else target if own_head and not own_head.missing else "DRAFT",
        None,
        Options(overrides=overrides, decoding=drafting),
        out,
    )
    trace = recorded.trace if recorded else None  # only the first worker has it
    answers, of_answers = check_answers(trace.answers, len(trace.skipped)) if trace else (None, [])
    identity, of_stopping = trace.identity if trace else source.identity, stopper.shortfalls() if stopper else []
    return Report(
        command="record",
        name=str(out),
        findings=(
            *check_target(opened_target),
            *source.findings,
            *source.self_check_findings,
            *left_out,
            *of_answers,
            *of_stopping,
        ),
        target=described,
        trace=recorded.summary() if recorded else None,
        answers=answers,
        stopping=replace(stopper.summary(), prompts=len(identity.prompts)) if stopper else None,
        settings=asdict(identity.settings)
        | {"prompt_count": len(identity.prompts), "max_k": deployment.max_k, "features": source.features},
        fingerprints=(source.fingerprints(recorded) if recorded else {}) | identity.fingerprints(),
        next_steps=(replay.measuring("measure a drafter on it"),),
        versions=versions("torch", "transformers"),
    )
