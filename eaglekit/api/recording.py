"""The record command."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from eaglekit.api.static import open_drafter
from eaglekit.api.summaries import Model, target_summary, versions
from eaglekit.api.traces import Ask, Recorder, prepare, summary
from eaglekit.decode.record import read_parts
from eaglekit.decode.settings import needed_boundaries
from eaglekit.decode.trace import Trace, read_trace, write_trace
from eaglekit.decode.workers import Workers, join_workers
from eaglekit.drafter import FINAL
from eaglekit.files.atomic import remove, staged
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.outputs.access import Kind, Output, permit, reading, refuse_loss, writing
from eaglekit.progress import Progress, silent
from eaglekit.prompts.read import prompt_file
from eaglekit.recipe.options import Decoding, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.record import Report
from eaglekit.rules.drafter import check_target, unmeasurable
from eaglekit.target import Target, open_target


def every_boundary(target: Target) -> tuple[int, ...]:
    return (FINAL, *range(target.layers + 1))


def _boundaries(
    target: Target, drafts: Sequence[Model], taps: Sequence[int] | Literal["all"] | None, overrides: Overrides
) -> tuple[tuple[int, ...], list[Finding]]:
    """With neither drafters nor taps: what a default EAGLE-3 drafter and any EAGLE-1 drafter read."""
    valid = every_boundary(target)
    wanted = set(valid if taps == "all" else taps or ())
    require(
        wanted <= set(valid), f"The target's boundaries are 0 to {target.layers}, not {sorted(wanted - set(valid))}."
    )
    findings = []
    for draft in drafts:
        trained, found = open_drafter(draft, overrides, target)
        findings += [finding for finding in unmeasurable(found) if not (taps and finding.code is Code.TAPS_INVALID)]
        wanted |= set(needed_boundaries(trained.drafter, target)) & set(valid)
    return tuple(sorted(wanted or {FINAL, *target.default_taps} & set(valid))), findings


def _is_current(out: Path, recorder: Recorder, boundaries: tuple[int, ...], max_k: int) -> bool:
    refuse_loss(Output(out, Kind.TRACE))
    with suppress(EaglekitError):  # absent or damaged
        held = read_trace(out)
        for table in held.target.tensors().values():
            table.read(0, 1)  # checks all of it
        return (held.boundaries, held.max_k) == (boundaries, max_k) and recorder.would_repeat(held, boundaries)
    return False


def _record(recorder: Recorder, out: Path, boundaries: tuple[int, ...], max_k: int, workers: Workers) -> Trace | None:
    """The first worker writes the file. Gives the trace to it, and None to the others."""
    with staged(out.with_name(f"{out.name}.{workers.rank}") if workers.rank else out) as stage:
        is_current = not workers.rank and _is_current(out, recorder, boundaries, max_k)
        if workers.gather(is_current)[0]:
            remove(stage.kept)
            return read_trace(out) if is_current else None
        folder, recordings = recorder.record(stage, boundaries, max_k, workers)
        received = stage.work / "received"
        received.mkdir()
        workers.collect(sorted(folder.glob("*.part")), received)
        if not workers.rank:
            write_trace(stage.path, recorder.trace([*recordings, *read_parts(received)], boundaries, max_k))
            read_trace(stage.path)  # refuses a trace that lacks a prompt
            refuse_loss(Output(out, Kind.TRACE))  # again: recording may have taken hours
            stage.commit()
        workers.gather(None)  # the others keep their parts until the trace is safe
        remove(stage.kept)
    return None if workers.rank else read_trace(out)


def record(
    target: Model,
    out: str | os.PathLike[str],
    *,
    drafts: Sequence[Model] = (),
    taps: Sequence[int] | Literal["all"] | None = None,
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
    inputs = reading(models=(target, *drafts), files=(prompt_file(prompts), overrides.config))
    permit(inputs + writing(path, Kind.TRACE))
    opened = open_target(target, serving.hf_overrides)
    boundaries, findings = _boundaries(opened, drafts, taps, overrides)
    if findings:
        return Report(command="record", findings=tuple(findings), target=target_summary(opened), versions=versions())
    max_k = decoding.lookahead()
    before = path.stat().st_mtime_ns if path.is_file() else None
    with join_workers() as workers:
        recorder = prepare(opened, Ask(prompts, decoding, serving, runtime, progress))
        workers.agree("target, prompts and settings", (recorder.identity.key, boundaries, max_k))
        trace = _record(recorder, path, boundaries, max_k, workers)
    return Report(
        command="record",
        name=str(out),
        findings=tuple(check_target(opened)),
        target=target_summary(opened),
        trace=summary(trace, path, reused=before == path.stat().st_mtime_ns) if trace else None,
        settings=asdict(recorder.identity.settings) | {"prompt_count": len(recorder.conversations), "max_k": max_k},
        fingerprints=recorder.identity.fingerprints(),
        versions=versions("torch", "transformers"),
    )
