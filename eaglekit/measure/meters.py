"""The two ways to measure a proposer, behind one interface. Workers each take a share, and all get the whole result."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from eaglekit.drafters.alternatives import Lookup, lookup_for
from eaglekit.drafters.proposer import Proposer, ProposerSpec
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, Finding
from eaglekit.measure.live.comparison import Comparer, live_measurement
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.measure.speedup import with_acceptance
from eaglekit.measure.tally import Measurement, combined
from eaglekit.nn.device import Placement
from eaglekit.progress import Progress
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.target.session import require_answers, unanswered

Measurable = ProposerSpec | Lookup


def _placed(spec: Measurable, placement: Placement) -> Placement:
    return placement if isinstance(spec, Lookup) else spec.placed(placement)


def _loaded(spec: Measurable, placement: Placement, source: TraceSource) -> Proposer | Lookup:
    return spec if isinstance(spec, Lookup) else spec.load(source.budget.placed(spec.footprint, spec.placed(placement)))


def expect_proposers(source: TraceSource, specs: Sequence[Measurable | None]) -> None:
    """Before the source is opened, so that too little memory for them is refused before the work."""
    source.budget.proposers = [spec.footprint for spec in specs if isinstance(spec, ProposerSpec)]


def _check_overflow(model: Proposer | Lookup, workers: Workers) -> tuple[Finding, ...]:
    if isinstance(model, Lookup) or not model.float16 or not any(workers.gather(model.float16.overflowed)):
        return ()
    return (Finding(Code.FLOAT16, "The drafter overflows float16, which it is served in beside this target."),)


def _as_chain(deployment: Deployment) -> Deployment:
    """For the n-gram lookup that is tried beside a drafter."""
    return replace(deployment, tree=None, sample_drafts=False)


def with_figures(counted: Measurement, spec: Measurable, deployment: Deployment) -> Measurement:
    """Also those of the lookup beside it."""
    lookup = counted.lookup and with_acceptance(counted.lookup, Lookup.cost, _as_chain(deployment))
    return with_acceptance(replace(counted, lookup=lookup), spec.cost, deployment)


class Meter(Protocol):
    @property
    def opened(self) -> OpenTrace | None:
        """The trace that it replays, if any."""

    def measure(self, spec: Measurable, deployment: Deployment) -> Measurement:
        """With n-gram lookup beside it. It keeps none of the proposer's weights: a training run has many."""


@dataclass(frozen=True, slots=True)
class ReplayMeter:
    source: TraceSource
    opened: OpenTrace
    workers: Workers
    progress: Progress

    def measure(self, spec: Measurable, deployment: Deployment) -> Measurement:
        return with_figures(self.count(spec, deployment), spec, deployment)

    def count(self, spec: Measurable, deployment: Deployment) -> Measurement:
        """Only the tallies."""
        trace = self.opened.trace
        replayer = replayer_for(trace, deployment, self.source)
        replayer = replace(replayer, placement=_placed(spec, replayer.placement))
        trace.require(spec.layer_ids, deployment.max_k)
        self.source.budget.require_for_replay(replayer.placement, trace.recordings)
        model = _loaded(spec, replayer.placement, self.source)
        share = replayer.replay(model, trace.recordings, self.progress)
        lookup = None
        if not isinstance(spec, Lookup):
            looked_up = replayer.look_up(lookup_for(self.source.options.decoding), trace.recordings)
            lookup = Measurement(tally=combined(self.workers.gather(looked_up)))
        skipped = {key for keys in self.workers.gather(trace.skipped) for key in keys}
        return Measurement(
            tally=combined(self.workers.gather(share)),
            findings=(*self.source.self_check_findings, *_check_overflow(model, self.workers)),
            skipped=len(skipped),
            lookup=lookup,
        )


def open_for(
    source: TraceSource, specs: Sequence[Measurable], max_k: int, workers: Workers
) -> AbstractContextManager[OpenTrace]:
    """If a trace must be recorded, it is recorded once for all these proposers."""
    expect_proposers(source, specs)
    return source.open([layer_id for spec in specs for layer_id in spec.layer_ids], max_k, workers)


@contextmanager
def replay_meter(
    source: TraceSource, specs: Sequence[Measurable], max_k: int, *, workers: Workers, progress: Progress
) -> Iterator[Meter]:
    with open_for(source, specs, max_k, workers) as opened:
        yield ReplayMeter(source, opened, workers, progress)


class LiveMeter:
    opened = None

    def __init__(self, source: LocalTarget, specs: Sequence[Measurable], workers: Workers) -> None:
        expect_proposers(source, specs)
        source.budget.is_beside_target = True
        if lengths := source.sizer.lengths(workers.share(source.conversations)):
            source.sizer.require_memory(lengths, max(len(spec.layer_ids) for spec in specs))
        self._source = source
        self._session = source.load()
        self._workers = workers

    def measure(self, spec: Measurable, deployment: Deployment) -> Measurement:
        source = self._source
        model = _loaded(spec, source.placement, source)
        comparer = Comparer(source, self._session, model, deployment)
        share = comparer.compare(self._workers.share(source.conversations), source.progress)
        shares = self._workers.gather(share)
        answers = [answer for each in shares for answer in each.tally.answers]
        require_answers(len(answers))
        skipped = unanswered(source.conversations, answers)
        lookup = Measurement(tally=combined(each.lookup for each in shares))
        measurement = replace(live_measurement(shares, deployment.k), skipped=len(skipped), lookup=lookup)
        measurement = replace(measurement, findings=measurement.findings + _check_overflow(model, self._workers))
        return with_figures(measurement, spec, deployment)
