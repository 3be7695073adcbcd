"""The two ways to measure drafters, behind one interface. Workers each take a share, and all get the whole result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.measure.live.comparison import Comparer, live_measurement
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.measure.tally import Measurement, combined
from eaglekit.options import Decoding
from eaglekit.progress import Progress
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.target.session import require_answers, unanswered


class Meter(Protocol):
    @property
    def opened(self) -> OpenTrace | None:
        """The trace that it replays, if any."""

    def measure(self, spec: ProposerSpec, decoding: Decoding) -> Measurement:
        """It keeps none of the drafter's weights: a training run has many drafters."""


class ReplayMeter:
    def __init__(self, source: TraceSource, opened: OpenTrace, *, workers: Workers, progress: Progress) -> None:
        placement = source.replay_placement
        self.opened = opened
        self._replayer = replayer_for(opened.trace, source.options, max_k=source.max_k, placement=placement)
        self._workers = workers
        self._progress = progress

    def measure(self, spec: ProposerSpec, decoding: Decoding) -> Measurement:
        trace, replayer = self.opened.trace, replace(self._replayer, decoding=decoding)
        trace.require(spec.boundaries, replayer.max_k)
        model = spec.load(replayer.placement)
        share = replayer.replay(model, trace.recordings, self._progress)
        skipped = {key for keys in self._workers.gather(trace.skipped) for key in keys}
        return Measurement(tally=combined(self._workers.gather(share)), skipped=len(skipped))


class LiveMeter:
    opened = None

    def __init__(self, source: LocalTarget, workers: Workers) -> None:
        self._source = source
        self._session = source.load()
        self._workers = workers

    def measure(self, spec: ProposerSpec, decoding: Decoding) -> Measurement:
        source = self._source
        model = spec.load(source.placement)
        comparer = Comparer(self._session, model, decoding=decoding, max_k=source.max_k)
        share = comparer.compare(self._workers.share(source.conversations), source.progress)
        shares = self._workers.gather(share)
        answers = [answer for each in shares for answer in each.tally.answers]
        require_answers(len(answers))
        skipped = unanswered(source.conversations, answers)
        return replace(live_measurement(shares, decoding.depth), skipped=len(skipped))


@contextmanager
def live_meter(source: TraceSource, workers: Workers) -> Iterator[Meter]:
    yield LiveMeter(source.runnable(), workers)


@contextmanager
def replay_meter(
    source: TraceSource, specs: Sequence[ProposerSpec], *, workers: Workers, progress: Progress
) -> Iterator[Meter]:
    """If a trace must be recorded, it is recorded once for all these drafters."""
    boundaries = [boundary for spec in specs for boundary in spec.boundaries] or [FINAL]
    with source.open(boundaries, source.max_k, workers) as opened:
        yield ReplayMeter(source, opened, workers=workers, progress=progress)
