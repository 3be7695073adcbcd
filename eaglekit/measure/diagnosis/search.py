"""Coordinate search for the likeliest hypothesis. Rivals race on growing samples, and losers drop out early."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eaglekit.drafters.load import ModelLoader
from eaglekit.drafters.model import DraftModel
from eaglekit.io.tensors import Array
from eaglekit.measure.diagnosis.coordinates import Coordinate, Coordinates
from eaglekit.measure.diagnosis.hypotheses import Hypothesis, without
from eaglekit.measure.diagnosis.likelihood import Slots, gain, log_likelihoods
from eaglekit.progress import Progress

_MOST_SWEEPS = 5
_LEAST_GAIN = 0.004  # nats for each token; and a gain must also be twice its standard error
_NEARLY = 0.1  # nats for each token
_CROWD = 6  # a race of more is first thinned on the first draft step alone
_FINALISTS = 2
_LEAST_RISE = 1.01  # of the acceptance length


@dataclass(slots=True, kw_only=True)
class Search:
    coordinates: Coordinates
    loader: ModelLoader
    samples: Sequence[Slots]  # each larger than the last
    steps: int
    progress: Progress
    tried: set[str] = field(default_factory=set)
    _known: dict[tuple[str, int, int], Array] = field(default_factory=dict)

    def model(self, hypothesis: Hypothesis) -> DraftModel:
        return self.loader.load(self.coordinates.hypotheses.drafter(hypothesis))

    def _scores(self, hypothesis: Hypothesis, sample: int, steps: int) -> Array:
        name = repr(sorted(hypothesis.items()))
        if (name, sample, steps) not in self._known:
            self.tried.add(name)
            self._known[name, sample, steps] = log_likelihoods(self.model(hypothesis), self.samples[sample], steps)
        return self._known[name, sample, steps]

    def _final_scores(self, hypothesis: Hypothesis) -> Array:
        return self._scores(hypothesis, len(self.samples) - 1, self.steps)

    def _likelihood(self, hypothesis: Hypothesis) -> float:
        return float(self._final_scores(hypothesis).mean())

    def _beats(self, challenger: Hypothesis, holder: Hypothesis) -> bool:
        found = gain(self._final_scores(challenger), self._final_scores(holder))
        return found.mean > max(_LEAST_GAIN, 2 * found.error)

    def _heat(self, rivals: list[Hypothesis], holder: Hypothesis, *, sample: int, steps: int) -> list[Hypothesis]:
        """The best few, if they may yet beat the holder."""
        is_last = sample == len(self.samples) - 2
        count = _FINALISTS if is_last else max(3, math.ceil(len(rivals) / 5))
        gains = [gain(self._scores(rival, sample, steps), self._scores(holder, sample, steps)) for rival in rivals]
        ranked = sorted(zip(gains, rivals, strict=True), key=lambda entry: -entry[0].mean)
        return [rival for found, rival in ranked[:count] if found.mean + 2 * found.error > _LEAST_GAIN]

    def race(self, coordinate: Coordinate, holder: Hypothesis) -> Hypothesis:
        rivals = coordinate(holder)
        steps = 1 if len(rivals) > _CROWD else self.steps
        for sample in range(len(self.samples) - 1):
            rivals = self._heat(rivals, holder, sample=sample, steps=steps)
        if not rivals:
            return holder
        best = max(rivals, key=self._likelihood)
        return best if self._beats(best, holder) else holder

    def climb(self, coordinates: Sequence[Coordinate], start: Hypothesis) -> Hypothesis:
        """Until no coordinate improves. Going round again undoes a change that only made up for another fault."""
        current = start
        settled = 0
        for turn in range(_MOST_SWEEPS * len(coordinates)):
            self.progress("Searching", settled, len(coordinates))
            winner = self.race(coordinates[turn % len(coordinates)], current)
            settled = settled + 1 if winner is current else 1
            current = winner
            if settled == len(coordinates):
                break
        self.progress("Searching", 1, 1)
        return current

    def _usual_unless_worse(self, hypothesis: Hypothesis, usual: Coordinate) -> Hypothesis:
        return next((other for other in usual(hypothesis) if not self._beats(hypothesis, other)), hypothesis)

    def polished(self, hypothesis: Hypothesis) -> Hypothesis:
        """Among near neighbours the early heats are noise, so a value that was changed anyway is settled on the whole
        sample. A usual value wins unless it is clearly worse: a fine difference here may be a large one in use."""
        for neighbours in self.coordinates.near_aux_layers(hypothesis):
            hypothesis = max([hypothesis, *neighbours(hypothesis)], key=self._likelihood)
        hypothesis = self._usual_unless_worse(hypothesis, self.coordinates.usual_aux_layers)
        return self._usual_unless_worse(hypothesis, self.coordinates.usual_thetas)

    def settled(self, hypothesis: Hypothesis, acceptance_length: Callable[[Hypothesis], float]) -> Hypothesis:
        """Likelihood also rewards auxiliary layers that only make the drafter less sure, so acceptance has the last
        word between them and usual auxiliary layers that are nearly as likely."""
        bar = self._likelihood(hypothesis) - _NEARLY
        rivals = [other for other in self.coordinates.usual_aux_layers(hypothesis) if self._likelihood(other) > bar]
        if not rivals:
            return hypothesis
        return max([hypothesis, *rivals], key=acceptance_length)

    def with_settled_mask(self, hypothesis: Hypothesis, acceptance_length: Callable[[Hypothesis], float]) -> Hypothesis:
        """A wrong mask token, too, can be likelier only by making the drafter less sure."""
        if "mask_token_id" not in hypothesis:
            return hypothesis
        own = without(hypothesis, "mask_token_id")
        rivals = [other for other in self.coordinates.mask_tokens()(hypothesis) if other != own]
        likeliest = sorted(rivals, key=lambda other: -self._scores(other, 0, 1).mean())[:_CROWD]
        best = max([hypothesis, *likeliest], key=acceptance_length)
        if not self.coordinates.has_valid_mask:
            return best
        return best if acceptance_length(best) > acceptance_length(own) * _LEAST_RISE else own

    def pruned(self, hypothesis: Hypothesis, required: Hypothesis) -> Hypothesis:
        """Without the changes that earn nothing now that the others are made."""
        for name in without(hypothesis, *required):
            rest = without(hypothesis, name)
            if not self._beats(hypothesis, rest):
                hypothesis = rest
        return hypothesis
