"""The record command."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from eaglekit.api.default_target import default_target
from eaglekit.engines.vllm.launch import features_command
from eaglekit.files.source import ModelName
from eaglekit.files.training_run import drafters_in
from eaglekit.findings import Code
from eaglekit.outputs.access import Kind, Output, permit, reading, refuse_loss, writing
from eaglekit.progress import Progress, silent
from eaglekit.recipe.options import Decoding, Options, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.launch import Served, launch_of, local, served_model
from eaglekit.report.measured import measured_fingerprints, recorded_settings, trace_summary, with_answers_of
from eaglekit.report.next_steps import Given
from eaglekit.report.record import NextStep, Report
from eaglekit.report.summaries import target_summary
from eaglekit.rules.drafter import check_target, open_drafter, unmeasurable
from eaglekit.runner.workers import join_workers
from eaglekit.spec.target import Target, open_target
from eaglekit.trace.from_target import LocalTarget
from eaglekit.trace.recorder import Recorder
from eaglekit.trace.recording import Taps, boundaries_to_record, record_to_file
from eaglekit.version import versions


@contextmanager
def _recorder(
    target: Target, options: Options, progress: Progress, url: str | None, boundaries: Sequence[int]
) -> Iterator[Recorder]:
    if url is None:
        yield LocalTarget(target, options, progress)
        return
    from eaglekit.server.connection import Connection
    from eaglekit.server.recorder import ServedTarget, layer_boundaries

    launch = launch_of(target, served_model(target), Served(""), options.decoding.depth)
    command = features_command(target, launch, layer_boundaries(boundaries, target), options)
    with closing(Connection(url)) as connection:
        yield ServedTarget(
            target, options, progress, connection=connection, boundaries=boundaries, start_command=command
        )


def record(
    target: ModelName | None,
    out: str | os.PathLike[str],
    *,
    drafts: Sequence[ModelName] = (),
    taps: Taps = None,
    server: str | None = None,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Record the target's answers and features as a trace, keeping `taps` and whatever `drafts` read. An earlier
    trace at `out` is kept if it is this one, and otherwise replaced. An interrupted recording resumes.

    `server` is the address of a vLLM that saves features. It then answers in place of the local target."""
    path = Path(out)
    options = Options(overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime)
    checkpoints = [saved.name for draft in drafts for saved in drafters_in(draft)]
    if target is None:
        require(drafts, "Give --target, or a drafter that names one.")
        target = default_target(checkpoints, options)
    permit(reading(models=(target, *drafts), files=(*prompts.files, *overrides.files)) + writing(path, Kind.TRACE))
    opened_target = open_target(target, serving.hf_overrides)
    described = target_summary(opened_target)

    opened = [open_drafter(draft, overrides, opened_target) for draft in checkpoints]
    boundaries = boundaries_to_record(opened_target, taps, [trained.drafter for trained, _ in opened])
    obstacles = unmeasurable(finding for _, findings in opened for finding in findings)
    if taps:  # these may be the very ones to diagnose it on
        obstacles = [finding for finding in obstacles if finding.code is not Code.TAPS_INVALID]
    if obstacles:
        return Report(command="record", findings=tuple(obstacles), target=described, versions=versions())

    with _recorder(opened_target, options, progress, server, boundaries) as source, join_workers() as workers:
        workers.agree("target, prompts and settings", (source.identity.key, boundaries, source.max_k))
        recorded = record_to_file(
            source,
            path,
            boundaries=boundaries,
            workers=workers,
            before_replacing=lambda: refuse_loss(Output(path, Kind.TRACE)),  # again: recording may have taken hours
        )
    replay = Given(drafts[0] if drafts else "DRAFT", None, Options(overrides=overrides))
    report = Report(
        command="record",
        name=str(out),
        findings=(*check_target(opened_target), *source.findings),
        target=described,
        trace=trace_summary(recorded),
        settings=recorded_settings(source),
        fingerprints=measured_fingerprints(source, recorded) if recorded else source.identity.fingerprints(),
        next_steps=(NextStep("measure a drafter on it", replay.command("validate", "--trace", local(out).name)),),
        versions=versions("torch", "transformers"),
    )
    return with_answers_of(report, recorded.trace) if recorded else report
