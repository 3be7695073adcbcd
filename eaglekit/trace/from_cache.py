"""A trace from the cache, recorded into it if need be."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from eaglekit.files.atomic import Stage, staged
from eaglekit.files.text import digest
from eaglekit.findings import EaglekitError
from eaglekit.runner.workers import Workers
from eaglekit.trace import cache
from eaglekit.trace.format import Trace, read_trace, write_trace
from eaglekit.trace.from_target import LocalTarget
from eaglekit.trace.source import OpenTrace


def _shrink(limit: int) -> None:
    with suppress(EaglekitError):  # the cache is read-only
        cache.shrink(limit)


class CachedTarget(LocalTarget):
    """The cache keeps only whole traces, so several workers do without it. So does a run that cannot write there."""

    def _read(self, path: Path) -> Trace | None:
        """The target's own tables serve in place of the stored ones."""
        try:
            trace = read_trace(path)
        except (EaglekitError, PermissionError):  # absent, damaged or another user's
            return None
        with suppress(OSError):  # another user's, in a shared cache
            os.utime(path)
        return replace(trace, target=self.target) if trace.identity == self.identity else None

    def _current_trace(self, stage: Stage, boundaries: Sequence[int], max_k: int) -> OpenTrace | None:
        """None if it must be recorded again, while another run is reading it."""
        held = self._read(stage.destination)
        if held and held.max_k >= max_k and self.would_repeat(held, boundaries):
            return OpenTrace(trace=held, path=stage.destination, requests=len(held.recordings), reused=True)
        if cache.has_readers(stage.destination):
            return None
        if held:  # whatever it served before, it still does
            boundaries = [*boundaries, *held.boundaries]
            max_k = max(max_k, held.max_k)
        write_trace(
            stage.path, self.record(stage, boundaries=tuple(sorted(set(boundaries))), max_k=max_k, workers=Workers())
        )
        stage.commit()
        trace = replace(read_trace(stage.destination), target=self.target)
        return OpenTrace(trace=trace, path=stage.destination, requests=len(trace.recordings), reused=False)

    def _open_cached(self, reading: ExitStack, boundaries: Sequence[int], max_k: int) -> OpenTrace | None:
        """The trace's lock is held only while it is checked or recorded."""
        path = cache.trace_path(digest([self.identity.key, self.placement.device.type]))
        reading.callback(_shrink, cache.size_limit())
        with ExitStack() as writing:
            try:
                stage = writing.enter_context(staged(path))
            except EaglekitError:
                return None
            opened = self._current_trace(stage, boundaries, max_k)
            if opened:
                reading.enter_context(cache.being_read(stage.destination))
            return opened

    @contextmanager
    def open(self, boundaries: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        with ExitStack() as stack:
            cached = self._open_cached(stack, boundaries, max_k) if workers.size == 1 else None
            yield cached or stack.enter_context(super().open(boundaries, max_k, workers))
