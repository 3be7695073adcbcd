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

    def _lock(self, stack: ExitStack) -> Stage | None:
        path = cache.trace_path(digest([self.identity.key, self.placement.device.type]))
        stack.callback(_shrink, cache.size_limit())
        with suppress(EaglekitError):
            return stack.enter_context(staged(path))
        return None

    def _read(self, path: Path) -> Trace | None:
        """The target's own tables serve in place of the stored ones."""
        try:
            trace = read_trace(path)
        except EaglekitError:  # absent or damaged
            return None
        with suppress(OSError):  # another user's, in a shared cache
            os.utime(path)
        return replace(trace, target=self.target) if trace.identity == self.identity else None

    def _current_trace(self, stage: Stage, boundaries: Sequence[int], max_k: int) -> OpenTrace:
        held = self._read(stage.destination)
        if held and held.max_k >= max_k and self.would_repeat(held, boundaries):
            return OpenTrace(trace=held, path=stage.destination, requests=len(held.recordings), reused=True)
        if held:  # whatever it served before, it still does
            boundaries = [*boundaries, *held.boundaries]
            max_k = max(max_k, held.max_k)
        write_trace(
            stage.path, self.record(stage, boundaries=tuple(sorted(set(boundaries))), max_k=max_k, workers=Workers())
        )
        stage.commit()
        trace = replace(read_trace(stage.destination), target=self.target)
        return OpenTrace(trace=trace, path=stage.destination, requests=len(trace.recordings), reused=False)

    @contextmanager
    def open(self, boundaries: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        with ExitStack() as stack:
            stage = self._lock(stack) if workers.size == 1 else None
            if stage:
                yield self._current_trace(stage, boundaries, max_k)
            else:
                yield stack.enter_context(super().open(boundaries, max_k, workers))
