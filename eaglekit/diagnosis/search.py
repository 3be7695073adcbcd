"""Coordinate search for the likeliest reading. Candidates race on growing samples, and losers drop out early."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eaglekit.decode.draft_model import DraftModel, Loader
from eaglekit.decode.slots import Recorded
from eaglekit.diagnosis.likelihood import gain, log_likelihoods
from eaglekit.diagnosis.readings import Coordinate, Reading, Readings
from eaglekit.files.dtypes import Array
from eaglekit.progress import Progress

_MOST_SWEEPS = 5
_LEAST_GAIN = 0.004  # nats for each token; and a gain must also be twice its standard error
_NEARLY = 0.1  # nats for each token
_CROWD = 6  # a race of more is first thinned on the first draft step alone


@dataclass(slots=True)
class Search:
    readings: Readings
    loader: Loader
    samples: Sequence[Sequence[Recorded]]  # each larger than the last
    steps: int
    progress: Progress
    tried: set[str] = field(default_factory=set)
    _scores: dict[tuple[str, int, int], Array] = field(default_factory=dict)

    def model(self, reading: Reading) -> DraftModel:
        return DraftModel(self.readings.drafter(reading), self.loader)

    def _score(self, reading: Reading, size: int, steps: int) -> Array:
        key = (repr(sorted(reading.items())), size % len(self.samples), steps)
        if key not in self._scores:
            self.tried.add(key[0])
            self._scores[key] = log_likelihoods(self.model(reading), self.samples[size], steps)
        return self._scores[key]

    def _beats(self, challenger: Reading, holder: Reading) -> bool:
        mean, error = gain(*(self._score(reading, -1, self.steps) for reading in (challenger, holder)))
        return mean > max(_LEAST_GAIN, 2 * error)

    def race(self, coordinate: Coordinate, current: Reading) -> Reading:
        field = coordinate(current)
        steps = 1 if len(field) > _CROWD else self.steps
        for size in range(len(self.samples) - 1):
            held = self._score(current, size, steps) if field else None
            gains = [gain(self._score(reading, size, steps), held) for reading in field if held is not None]
            ranked = sorted(zip(gains, field, strict=True), key=lambda entry: -entry[0][0])
            places = 2 if size == len(self.samples) - 2 else max(3, math.ceil(len(field) / 5))
            field = [reading for (mean, error), reading in ranked[:places] if mean + 2 * error > _LEAST_GAIN]
        best = max(field, key=lambda reading: self._score(reading, -1, self.steps).mean(), default=current)
        return best if field and self._beats(best, current) else current

    def climb(self, coordinates: Sequence[Coordinate], start: Reading) -> Reading:
        """Until no coordinate improves. Going round again undoes a change that only made up for another fault."""
        current, settled = start, 0
        for turn in range(_MOST_SWEEPS * len(coordinates)):
            self.progress("Searching", settled, len(coordinates))
            moved = self.race(coordinates[turn % len(coordinates)], current)
            current, settled = moved, settled + 1 if moved is current else 1
            if settled == len(coordinates):
                break
        self.progress("Searching", 1, 1)
        return current

    def polished(self, reading: Reading) -> Reading:
        """Among near neighbours the early heats are noise, so a value that was changed anyway is settled on the whole
        sample. A usual value wins unless it is clearly worse: a fine difference here may be a large one in use."""
        for neighbours in self.readings.neighbours(reading):
            reading = max([reading, *neighbours(reading)], key=lambda other: self._score(other, -1, self.steps).mean())
        for usual in self.readings.usual(reading):
            reading = next((other for other in usual(reading) if not self._beats(reading, other)), reading)
        return reading

    def settled(self, reading: Reading, length: Callable[[Reading], float]) -> Reading:
        """Likelihood also rewards taps that only make the drafter less sure, so acceptance has the last word between
        them and usual taps that are nearly as likely."""
        bar = self._score(reading, -1, self.steps).mean() - _NEARLY
        rivals = [
            other for other in self.readings.usual_taps(reading) if self._score(other, -1, self.steps).mean() > bar
        ]
        return max([reading, *rivals], key=length) if rivals else reading

    def pruned(self, reading: Reading, required: Reading) -> Reading:
        """Without the changes that earn nothing now that the others are made."""
        for name in [name for name in reading if name not in required]:
            rest = {key: value for key, value in reading.items() if key != name}
            reading = reading if self._beats(reading, rest) else rest
        return reading
