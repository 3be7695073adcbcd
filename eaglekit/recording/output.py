"""Record a trace into the user's file, with any number of workers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

from eaglekit.drafters.spec.drafter import FINAL, stream_ids
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.atomic import remove, staged
from eaglekit.options import require
from eaglekit.recording.parts import part_files, read_parts
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.source import OpenTrace
from eaglekit.recording.workers import Workers
from eaglekit.trace.format import read_trace, write_trace
from eaglekit.trace.identity import IGNORED
from eaglekit.trace.records import Trace

Taps = Sequence[int] | Literal["all"] | None


def every_layer_id(target: Target) -> tuple[int, ...]:
    return (FINAL, *stream_ids(target), *range(target.num_layers + 1))


def layers_to_record(target: Target, taps: Taps, read: Iterable[int], own: Iterable[int]) -> tuple[int, ...]:
    """With neither `taps` nor layers that drafters `read`: what a default EAGLE-3 drafter and any EAGLE-1 drafter read,
    and the target's `own` MTP head."""
    valid = set(every_layer_id(target))
    wanted = valid if taps == "all" else set(taps or ())
    require(wanted <= valid, f"The target's layer ids are 0 to {target.num_layers}, not {sorted(wanted - valid)}.")
    return tuple(sorted(wanted | valid.intersection(read) or valid & {FINAL, *target.default_aux_layers, *own}))


def _stored_trace(path: Path) -> Trace | None:
    with suppress(EaglekitError):  # absent or damaged
        held = read_trace(path)
        for table in held.target.tensors().values():
            if table.verify:
                table.verify()
        return held
    return None


def has_earlier_defaults(path: Path) -> bool:
    """Whether a trace is there that was recorded before a target's and a record's own settings counted."""
    with suppress(EaglekitError):  # absent or damaged
        return read_trace(path).identity.settings.request_settings == IGNORED
    return False


def _is_current(held: Trace, source: Recorder, layer_ids: tuple[int, ...], *, overwrite: bool) -> bool:
    """One that holds more than is asked for serves too, unless it may be replaced."""
    is_exact = (held.layer_ids, held.max_k) == (layer_ids, source.deployment.max_k)
    holds_enough = is_exact or (held.max_k >= source.deployment.max_k and not overwrite)
    is_same_kind = held.features == source.features and bool(held.target.tensors())  # the cache's have no weights
    return holds_enough and is_same_kind and source.served_by(held, layer_ids) is not None


def _refuse_other_inputs(path: Path, held: Trace | None, source: Recorder, layer_ids: tuple[int, ...]) -> None:
    """Recording may have taken hours, on a machine that is gone."""
    if held is None:
        return
    if not source.has_inputs_of(held):
        why = "it is a trace of another target, other prompts or other settings"
    elif held.max_k > source.deployment.max_k or not set(held.layer_ids) <= set(layer_ids):
        why = "it holds layers, or a k, that this recording would not"
    elif (held.features, source.features) == ("exact", "int8"):
        why = "its features are exact"
    else:
        return
    message = f"The output {path} already exists, and is kept: {why}."
    raise EaglekitError(Code.BAD_OUTPUT, message, "Choose a new path, or pass --overwrite to replace it.")


def record_to_file(
    source: Recorder,
    path: Path,
    *,
    layer_ids: tuple[int, ...],
    workers: Workers,
    overwrite: bool,
    before_replacing: Callable[[], None],
) -> OpenTrace | None:
    """The first worker writes the file, unless it is current. Gives the trace to that worker, and None to others."""
    is_first = workers.rank == 0
    with staged(path if is_first else path.with_name(f"{path.name}.{workers.rank}")) as stage:
        held = _stored_trace(path) if is_first else None
        is_current = held is not None and _is_current(held, source, layer_ids, overwrite=overwrite)
        if is_first and not is_current and not overwrite:
            before_replacing()
            _refuse_other_inputs(path, held, source, layer_ids)
        reused = workers.gather(is_current)[0]
        if not reused:
            share = source.record(stage, layer_ids=layer_ids, max_k=source.deployment.max_k, workers=workers)
            own_parts = source.parts_folder(stage, layer_ids=layer_ids, max_k=source.deployment.max_k, workers=workers)
            received = stage.work / "received"
            received.mkdir()
            workers.collect(part_files(own_parts), received)
            skipped = tuple(sorted(chain.from_iterable(workers.gather(share.skipped))))
            if is_first:
                recordings = (*share.recordings, *read_parts(received))
                write_trace(stage.path, replace(share, recordings=recordings, skipped=skipped))
                read_trace(stage.path)  # refuses a trace that lacks a prompt
                before_replacing()
                stage.commit()
            workers.gather(None)  # the others keep their parts until the trace is safe
        remove(stage.kept)
    if not is_first:
        return None
    trace = read_trace(path)
    return OpenTrace(trace=trace, path=path, requests=len(trace.recordings), reused=reused)
