"""Search for the likeliest hypothesis, and cut it down to what the data supports.

Rivals race on growing samples of half of the prompts, and losers drop out early. Both halves judge the finalists."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from eaglekit.drafters.proposer import Proposer
from eaglekit.measure.diagnosis.halves import Halves
from eaglekit.measure.diagnosis.hypotheses import Hypothesis
from eaglekit.measure.diagnosis.scores import Comparison, Scores, Slots, compare, joined, score
from eaglekit.progress import Progress

Coordinate = Callable[[Hypothesis], list[Hypothesis]]  # gives the rivals of a hypothesis that differ in one thing
Rivals = dict[Coordinate, list[Hypothesis]]

_MOST_RACES = 24
_FINALISTS = 2  # of one coordinate
_THINNING = 5  # a heat leaves one in so many


class Space(Protocol):
    """The hypotheses that are searched."""

    def coordinates(self) -> Sequence[Coordinate]: ...

    def simpler(self, hypothesis: Hypothesis) -> Iterable[Hypothesis]:
        """With one of its changes undone."""

    def usual(self, hypothesis: Hypothesis) -> Iterable[Coordinate]:
        """For each change, what trainers mostly use in its place."""

    def subjects(self, hypothesis: Hypothesis) -> set[str]:
        """The things that it changes."""


@dataclass(frozen=True, slots=True)
class Verdict:
    repair: Hypothesis
    undecided: Hypothesis | None = None  # one that these prompts neither show nor rule out


def _name(hypothesis: Hypothesis) -> str:
    return repr(sorted(hypothesis.items()))


@dataclass(slots=True, kw_only=True)
class Search:
    space: Space
    load: Callable[[Hypothesis], Proposer]
    halves: Halves
    required: Hypothesis  # the search starts from these changes, and may alter but never undo them
    steps: int
    progress: Progress
    tried: dict[str, dict[Slots, Scores]] = field(default_factory=dict)  # by name, and then by sample
    _finalists: dict[str, Hypothesis] = field(default_factory=dict)

    def _scores(self, hypothesis: Hypothesis, slots: Slots, *, held_out: bool = False) -> Scores:
        known = self.tried.setdefault(_name(hypothesis), {})
        if slots not in known:
            known[slots] = score(self.load(hypothesis), slots, self.steps, held_out=held_out)
        return known[slots]

    def _allowed(self, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
        return [hypothesis for hypothesis in hypotheses if self.required.keys() <= hypothesis.keys()]

    def _on_both_halves(self, hypothesis: Hypothesis, parts: int) -> Scores:
        self._finalists[_name(hypothesis)] = hypothesis
        picking = [self._scores(hypothesis, slots) for slots in self.halves.picking[:parts]]
        held_out = [self._scores(hypothesis, slots, held_out=True) for slots in self.halves.held_out[:parts]]
        return joined(picking + held_out)

    def _likelihood(self, hypothesis: Hypothesis) -> float:
        return float(self._on_both_halves(hypothesis, 1).likelihood.mean())

    def compared(self, challenger: Hypothesis, holder: Hypothesis) -> Comparison:
        """On no more slots than it takes."""
        for parts in range(1, self.halves.part_count + 1):
            found = compare(self._on_both_halves(challenger, parts), self._on_both_halves(holder, parts))
            if found.is_shown or not found.may_matter:
                break
        return found

    def _heat(self, rivals: Rivals, holder: Hypothesis, slots: Slots, advanced: Callable[[float], None]) -> Rivals:
        """The best few of each coordinate, if they may yet beat the holder, and a leader that is known to."""
        entered, scores = [rival for each in rivals.values() for rival in each], {}
        for done, rival in enumerate(entered):
            advanced(done / len(entered))
            scores[_name(rival)] = self._scores(rival, slots)
        own = self._scores(holder, slots)
        leader = max(entered, key=lambda rival: scores[_name(rival)].likelihood.mean(), default=holder)
        best = self._scores(leader, slots)
        will_win = compare(best, own).is_clear and self.compared(leader, holder).is_clear

        def is_hopeful(rival: Hypothesis) -> bool:
            theirs = scores[_name(rival)]
            if will_win:
                return rival is leader or (compare(theirs, own).may_help and not compare(best, theirs).is_clear)
            return compare(theirs, own).may_help

        left = {}
        for coordinate, each in rivals.items():
            ranked = sorted(each, key=lambda rival: -scores[_name(rival)].likelihood.mean())
            left[coordinate] = list(filter(is_hopeful, ranked[: max(_FINALISTS, math.ceil(len(each) / _THINNING))]))
        return left

    def _race(self, coordinates: Sequence[Coordinate], holder: Hypothesis, label: str) -> dict[Coordinate, Hypothesis]:
        """The best rival of each coordinate that has a finalist."""
        rivals = {coordinate: self._allowed(coordinate(holder)) for coordinate in coordinates}
        heats = self.halves.heats

        def advanced(heat: int, share: float) -> None:
            self.progress(label, heat + share, len(heats))

        for heat, slots in enumerate(heats):
            rivals = self._heat(rivals, holder, slots, partial(advanced, heat))
        best = {coordinate: max(each[:_FINALISTS], key=self._likelihood) for coordinate, each in rivals.items() if each}
        self.progress(label, len(heats), len(heats))
        return best

    def _climb(self) -> Hypothesis:
        """The best change first, so that no other makes up for its fault. Then the coordinates that came close to it
        race again; and when none of those helps, all do."""
        current, every = self.required, self.space.coordinates()
        racing, rounds = every, 1
        for _ in range(_MOST_RACES):
            best = self._race(racing, current, f"Searching, round {rounds}")
            better = [rival for rival in best.values() if self.compared(rival, current).is_clear]
            if better:
                current, racing = self._usual(max(better, key=self._likelihood)), list(best)
            elif racing is every:
                break
            else:
                racing, rounds = every, rounds + 1
        return current

    def _usual(self, hypothesis: Hypothesis) -> Hypothesis:
        """A usual value wins unless it is clearly worse: a fine difference here may be a large one in use."""
        for coordinate in self.space.usual(hypothesis):
            others = self._allowed(coordinate(hypothesis))
            as_good = [other for other in others if not self.compared(hypothesis, other).is_clear]
            hypothesis = max(as_good, key=self._likelihood, default=hypothesis)
        return hypothesis

    def _pruned(self, hypothesis: Hypothesis) -> Hypothesis:
        """Each change must earn its place against the repair without it. The one that earns least goes first."""
        simpler = self._allowed(self.space.simpler(hypothesis))
        as_good = [other for other in simpler if not self.compared(hypothesis, other).is_shown]
        return self._pruned(max(as_good, key=self._likelihood)) if as_good else hypothesis

    def _contests(self, other: Hypothesis, repair: Hypothesis) -> bool:
        """Whether it may be the right repair instead: by another value, or by changing no more, but other things."""
        ours, theirs = self.space.subjects(repair), self.space.subjects(other)
        if not ours <= theirs:
            return len(theirs) <= len(ours) and not self.compared(repair, other).is_clear
        return not all(other.get(name) == value for name, value in repair.items()) and self._is_open(other, repair)

    def _is_open(self, other: Hypothesis, repair: Hypothesis) -> bool:
        return self.compared(other, repair).may_matter

    def verdict(self) -> Verdict:
        """A change that another hypothesis contests is withheld."""
        best = self._pruned(self._climb())
        others = sorted(self._finalists.values(), key=self._likelihood, reverse=True)
        rivals = [other for other in others if other != best and self._contests(other, best)]
        agreed = {name: value for name, value in best.items() if all(other.get(name) == value for other in rivals)}
        if agreed != best:
            can_run = self.required.keys() <= agreed.keys()
            return Verdict(self._pruned(agreed) if can_run else self.required, undecided=best)
        return Verdict(best, min((other for other in others if self._is_open(other, best)), key=len, default=None))
