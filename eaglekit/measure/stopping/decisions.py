"""Which gates the prompts so far have decided: those that a run on all the prompts would decide the same way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from eaglekit.measure.gates.baseline import Baseline, Outcome, Pairs
from eaglekit.measure.gates.embedding import HARMLESS_GAIN
from eaglekit.measure.gates.floors import HARDLY_ACCEPTED
from eaglekit.measure.metrics import Acceptance, RequestCounts, by_conversation, category_key, summarise
from eaglekit.measure.stopping.intervals import Bounds, Intervals
from eaglekit.measure.tally import Measurement
from eaglekit.options import Gates


def _outcome(bounds: Bounds, floor: float) -> Outcome:
    return "passed" if bounds.low >= floor else "failed" if bounds.high < floor else "undecided"


def _units(requests: Iterable[RequestCounts], accepted: Callable[[RequestCounts], int]) -> list[tuple[int, int]]:
    """A prompt that the log repeats is drawn as often as it weighs there, so here each draw is a sample."""
    sums: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for request in requests:
        rounds, count = sums[request.conversation]
        sums[request.conversation] = rounds + request.drafts, count + accepted(request)
    return list(sums.values())


@dataclass(frozen=True, slots=True)
class Look:
    """At what one drafter has shown so far."""

    intervals: Intervals
    measurement: Measurement
    acceptance: Acceptance

    def _length(self, requests: Iterable[RequestCounts]) -> Bounds:
        return self.intervals.of_length(_units(requests, lambda each: each.accepted), self.acceptance.k)

    def _position_rate(self, position: int) -> Bounds:
        units = _units(self.acceptance.requests, lambda each: each.accepted_per_position[position])
        return self.intervals.of_rate(units, 1)

    def _tokens_per_pass(self, acceptance: Acceptance) -> Bounds:
        return self.intervals.of_length(list(by_conversation(acceptance.requests).values()), acceptance.k)

    def _speedup(self, speedup: float, k: int | None) -> Bounds:
        """It is in proportion to the tokens that a pass gives at its k."""
        at_k = (k and summarise(self.measurement.tally.rounds(k), k)) or self.acceptance
        return Bounds(*(speedup * end / at_k.tokens_per_pass for end in self._tokens_per_pass(at_k)))

    def change_from(self, before: Pairs) -> Bounds:
        after = by_conversation(self.acceptance.requests)
        shared = [prompt for prompt in after if prompt in before]
        old, new = ([side[prompt] for prompt in shared] for side in (before, after))
        return self.intervals.of_change(old, new, self.acceptance.k)

    def is_accepted(self) -> Outcome:
        return _outcome(self._tokens_per_pass(self.acceptance), HARDLY_ACCEPTED)

    def floors(self, gates: Gates) -> Iterator[tuple[str, Outcome]]:
        """Those that no number of prompts could decide are left out."""
        requests = self.acceptance.requests
        if gates.min_acceptance_length is not None:
            yield "the floor on acceptance length", _outcome(self._length(requests), gates.min_acceptance_length)
        for position, floor in enumerate(gates.min_position_rates[: self.acceptance.k]):
            yield f"the floor at position {position + 1}", _outcome(self._position_rate(position), floor)
        for category, floor in gates.min_category_lengths.items():
            within = [each for each in requests if category_key(each.category) == category_key(category)]
            yield f"the floor in {category}", _outcome(self._length(within), floor) if within else "undecided"
        if gates.min_speedup and self.acceptance.speedup is not None:
            bounds = self._speedup(self.measurement.merit, self.acceptance.best_k)
            yield "the floor on the speed-up", _outcome(bounds, gates.min_speedup)

    def pays(self) -> Outcome:
        """At some load. It passes where no speed-up is claimed."""
        if self.acceptance.speedup is None:
            return "passed"
        if not (estimate := self.measurement.estimate):
            return _outcome(self._speedup(self.measurement.merit, self.acceptance.best_k), 1)
        best = max(estimate.by_load, key=lambda load: load.speedup)
        return _outcome(self._speedup(best.speedup, best.best_k), 1)

    def has_all_prompts_of(self, baseline: Baseline) -> bool:
        return baseline.pairs.keys() <= {each.conversation for each in self.acceptance.requests}

    def holds(self, baseline: Baseline, tolerance: float) -> Outcome:
        return _outcome(self.change_from(baseline.pairs), -tolerance)

    def keeps_own_embedding(self, with_targets: Acceptance) -> Outcome:
        low, high = self.change_from(by_conversation(with_targets.requests))
        return "failed" if high < 0 else "passed" if low >= -HARMLESS_GAIN else "undecided"
