"""The record command."""

import os
from collections.abc import Sequence
from pathlib import Path

from eaglekit.files.source import ModelName
from eaglekit.findings import Code
from eaglekit.outputs.access import Kind, Output, permit, reading, refuse_loss, writing
from eaglekit.progress import Progress, silent
from eaglekit.prompts.read import prompt_file
from eaglekit.recipe.options import Decoding, Options, Overrides, Prompts, Runtime, Serving
from eaglekit.report.measured import recorded_settings, trace_summary
from eaglekit.report.record import Report
from eaglekit.report.summaries import target_summary
from eaglekit.rules.drafter import check_target, open_drafter, unmeasurable
from eaglekit.runner.workers import join_workers
from eaglekit.trace.from_target import LocalTarget
from eaglekit.trace.recording import Taps, boundaries_to_record, record_to_file
from eaglekit.version import versions


def record(
    target: ModelName,
    out: str | os.PathLike[str],
    *,
    drafts: Sequence[ModelName] = (),
    taps: Taps = None,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Record the target's answers and features as a trace, keeping `taps` and whatever `drafts` read. An earlier
    trace at `out` is kept if it is this one, and otherwise replaced. An interrupted recording resumes."""
    path = Path(out)
    permit(
        reading(models=(target, *drafts), files=(prompt_file(prompts), *overrides.files)) + writing(path, Kind.TRACE)
    )
    options = Options(overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime)
    source = LocalTarget(target, options, progress)
    described = target_summary(source.target)

    opened = [open_drafter(draft, overrides, source.target) for draft in drafts]
    boundaries = boundaries_to_record(source.target, taps, [trained.drafter for trained, _ in opened])
    obstacles = unmeasurable(finding for _, findings in opened for finding in findings)
    if taps:  # these may be the very ones to diagnose it on
        obstacles = [finding for finding in obstacles if finding.code is not Code.TAPS_INVALID]
    if obstacles:
        return Report(command="record", findings=tuple(obstacles), target=described, versions=versions())

    with join_workers() as workers:
        workers.agree("target, prompts and settings", (source.identity.key, boundaries, source.max_k))
        recorded = record_to_file(
            source,
            path,
            boundaries=boundaries,
            workers=workers,
            before_replacing=lambda: refuse_loss(Output(path, Kind.TRACE)),  # again: recording may have taken hours
        )
    return Report(
        command="record",
        name=str(out),
        findings=tuple(check_target(source.target)),
        target=described,
        trace=trace_summary(recorded),
        settings=recorded_settings(source),
        fingerprints=source.identity.fingerprints(),
        versions=versions("torch", "transformers"),
    )
