"""95% intervals that hold at all of a run's looks together, and so wherever it stops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eaglekit.measure.gates.baseline import paired_moves
from eaglekit.measure.metrics import ERROR_RATE, influences, margin

Units = Sequence[tuple[int, int]]  # each independent prompt's rounds, and what it accepted in them

_LONGEST_LOOP = 16  # mean answers. Allowing for more would keep a run with a generous limit from ever stopping


class Bounds(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Intervals:
    """At one look. The error rates of all looks sum to that of one interval.

    Acceptance is skewed, and the first prompts can all be alike. So each side allows for one more prompt: one as long
    as the longest so far that accepts nothing, and an answer that loops for `loop_rounds`, accepting everything."""

    look: int
    loop_rounds: float

    @classmethod
    def at(cls, look: int, *, k: int, mean_tokens: float, most_tokens: int) -> "Intervals":
        """`most_tokens` is the limit on an answer, or 0 if it has none."""
        return cls(look, min(most_tokens or math.inf, _LONGEST_LOOP * mean_tokens) / (k + 1))

    def _around(self, value: float, moves: Sequence[float], units: Units, most: int, scale: float = 1) -> Bounds:
        rounds, accepted = map(sum, zip(*units, strict=True))
        longest, rate = max(count for count, _ in units), accepted / rounds
        unseen = (longest * rate / rounds, self.loop_rounds * (most - rate) / rounds)
        error_rate = ERROR_RATE / (self.look * (self.look + 1))
        down, up = (margin([*moves, move * scale], error_rate) for move in unseen)
        return Bounds(value - down, value + up)

    def of_rate(self, units: Units, most: int) -> Bounds:
        """Of the drafts that a round accepts, which are `most` at most."""
        units = [unit for unit in units if unit[0]]
        if len(units) < 2:
            return Bounds(0, most)
        rounds, accepted = map(sum, zip(*units, strict=True))
        low, high = self._around(accepted / rounds, influences(units), units, most)
        return Bounds(max(0, low), min(most, high))

    def of_length(self, units: Units, k: int) -> Bounds:
        low, high = self.of_rate(units, k)
        return Bounds(1.0 + low, 1.0 + high)

    def of_change(self, old: Units, new: Units, k: int) -> Bounds:
        """In acceptance length on the same prompts, as a share of the old one."""
        if min(sum(rounds > 0 for rounds, _ in side) for side in (old, new)) < 2:
            return Bounds(-math.inf, math.inf)
        old_length, change, moves = paired_moves(old, new)
        return self._around(change, moves, old, k, scale=1 / old_length)
