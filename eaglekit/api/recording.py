"""The record command."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from eaglekit.api.static import open_drafter
from eaglekit.api.summaries import Model, local_paths, target_summary, versions
from eaglekit.api.traces import Ask, Recorder, prepare, summary
from eaglekit.decode.record import read_parts
from eaglekit.decode.settings import DEFAULT_MAX_K, Progress, needed_boundaries, silent
from eaglekit.decode.trace import Trace, read_trace, write_trace
from eaglekit.decode.workers import Workers, join_workers
from eaglekit.drafter import FINAL
from eaglekit.files.atomic import refuse_overlap, remove, staged
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.prompts.read import prompt_file
from eaglekit.recipe.options import Decoding, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.record import Report
from eaglekit.rules.drafter import unmeasurable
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


def _existing(out: Path) -> Trace | None:
    if not os.path.lexists(out) or (out.is_file() and not out.stat().st_size):
        return None
    try:
        return read_trace(out)
    except EaglekitError as error:
        message = f"The output {out} already exists, and is not a trace that can be read."
        raise EaglekitError(Code.BAD_OUTPUT, message, "Choose a new path, or remove it yourself.") from error


def _record(recorder: Recorder, out: Path, boundaries: tuple[int, ...], max_k: int, workers: Workers) -> Trace | None:
    """The first worker writes the file. Gives the trace to it, and None to the others."""
    with staged(out.with_name(f"{out.name}.{workers.rank}") if workers.rank else out) as stage:
        held = None if workers.rank else _existing(out)
        fits = held and (held.identity, held.boundaries, held.max_k) == (recorder.identity, boundaries, max_k)
        if workers.gather(bool(fits))[0]:
            remove(stage.kept)
            return held
        folder, recordings = recorder.record(stage, boundaries, max_k, workers)
        received = stage.work / "received"
        received.mkdir()
        workers.collect(sorted(folder.glob("*.part")), received)
        if not workers.rank:
            write_trace(stage.path, recorder.trace([*recordings, *read_parts(received)], boundaries, max_k))
            read_trace(stage.path)  # refuses a trace that lacks a prompt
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
    refuse_overlap(path, local_paths(target, *drafts, prompt_file(prompts)))
    opened = open_target(target, serving.hf_overrides)
    boundaries, findings = _boundaries(opened, drafts, taps, overrides)
    if findings:
        return Report(command="record", findings=tuple(findings), target=target_summary(opened), versions=versions())
    max_k = decoding.max_k or max(DEFAULT_MAX_K, decoding.depth)
    before = path.stat().st_mtime_ns if path.is_file() else None
    with join_workers() as workers:
        recorder = prepare(opened, Ask(prompts, decoding, serving, runtime, progress))
        workers.agree("target, prompts and settings", (recorder.identity.key, boundaries, max_k))
        trace = _record(recorder, path, boundaries, max_k, workers)
    return Report(
        command="record",
        name=str(out),
        target=target_summary(opened),
        trace=summary(trace, path, reused=before == path.stat().st_mtime_ns) if trace else None,
        settings=asdict(recorder.identity.settings) | {"prompt_count": len(recorder.conversations), "max_k": max_k},
        fingerprints=recorder.identity.fingerprints(),
        versions=versions("torch", "transformers"),
    )
