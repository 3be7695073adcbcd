"""The other ways to read the same weights, one coordinate at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, permutations
from typing import Any

import numpy as np

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json
from eaglekit.layouts.overrides import apply_overrides
from eaglekit.layouts.read import Trained, read_drafter
from eaglekit.recipe.options import Overrides
from eaglekit.rope import DEFAULT_THETA, LLAMA3_SCALING, Rope, read_rope
from eaglekit.target import Target

# Overrides by name, on top of the drafter as read. Here `taps` is in the order of fc's inputs.
Reading = Mapping[str, Any]
Coordinate = Callable[[Reading], list[Reading]]

_THETAS = (1e2, 1e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_MOST_ORDERS = 24
_FC_NORMS = {"norm_before_fc": "input_norm.weight", "fc_norm": "fc_norm.0.weight"}


@dataclass(slots=True)
class Readings:
    trained: Trained
    target: Target
    given: Overrides
    boundaries: Sequence[int]  # those in the trace
    _maps: dict[str, Tensor] = field(default_factory=dict)
    _weights: dict[object, Drafter] = field(default_factory=dict)

    def drafter(self, reading: Reading) -> Drafter:
        """Readings that differ only in cheap ways share their tensors, so that each is loaded once."""
        costly = {name: reading[name] for name in ("head", "fc_order") if name in reading}
        key = (reading.get("token_map"), *costly.items())
        if key not in self._weights:
            base = self.trained.drafter
            mapped = {MAP: self._maps[reading["token_map"]]} if "token_map" in reading else {}
            self._weights[key] = apply_overrides(
                replace(base, weights={**base.weights, **mapped}), Overrides(**costly), self.target
            )
        cheap = {name: value for name, value in reading.items() if name not in (*costly, "token_map", "taps")}
        drafter = apply_overrides(self._weights[key], Overrides(**cheap), self.target)
        return replace(drafter, taps=reading.get("taps", drafter.taps))

    def overrides(self, reading: Reading) -> Overrides:
        """The user's overrides with this reading on top."""
        changes = dict(reading)
        order = changes.get("fc_order")
        if "taps" in changes:
            changes["taps"] = tuple(sorted(reading["taps"]))
            order = tuple(reading["taps"].index(tap) for tap in changes["taps"])
        if order:
            composed = tuple((self.given.fc_order or sorted(order))[block] for block in order)
            changes["fc_order"] = None if list(composed) == sorted(composed) else composed
        return replace(self.given, **changes)

    @staticmethod
    def _choices(name: str, values: Sequence[Any]) -> Coordinate:
        """Each value, and the drafter's own."""

        def others(reading: Reading) -> list[Reading]:
            rest = {key: value for key, value in reading.items() if key != name}
            return [other for other in (rest, *({**rest, name: value} for value in values)) if other != reading]

        return others

    def map_coordinate(self) -> Coordinate:
        base = self.trained.drafter
        for convention in ("offsets", "absolute", "t2d") if MAP in base.weights else ():
            if convention != "t2d" or self.trained.members is not None:
                other = read_drafter(self.trained.checkpoint, replace(self.given, token_map=convention), self.target)
                ids = other.drafter.token_ids()
                usable = MAP in other.drafter.weights and ids.min() >= 0 and ids.max() < base.vocabulary
                if usable and not np.array_equal(ids, base.token_ids()):
                    self._maps[convention] = other.drafter.weights[MAP]
        return self._choices("token_map", list(self._maps))

    def _with_taps(self, reading: Reading, candidates: Iterator[Sequence[int]]) -> list[Reading]:
        current, stated = self.drafter(reading).taps, self.trained.drafter.taps
        rest = {name: value for name, value in reading.items() if name != "taps"}
        return [
            rest if taps == stated else {**rest, "taps": taps}
            for taps in dict.fromkeys(map(tuple, candidates))
            if taps != current and len(set(taps) & set(self.boundaries)) == len(taps) == len(current)
        ]

    def _all_taps(self, reading: Reading) -> list[Reading]:
        """The mistakes that move every tap: another convention, another order, or the default."""
        taps = self.drafter(reading).taps
        shifted = [[tap + shift for tap in taps] for shift in (-2, -1, 1, 2)]
        orders = islice(permutations(taps), _MOST_ORDERS)
        return self._with_taps(reading, iter([*shifted, *orders, self.target.default_taps, self.trained.drafter.taps]))

    def _one_tap(self, place: int, reach: float = math.inf) -> Coordinate:
        def others(reading: Reading) -> list[Reading]:
            taps = self.drafter(reading).taps

            def moved(boundary: int) -> list[int]:
                # A boundary that another input reads already changes places with this one.
                return [
                    boundary if i == place else taps[place] if tap == boundary else tap for i, tap in enumerate(taps)
                ]

            return self._with_taps(
                reading, (moved(b) for b in self.boundaries if b >= 0 and abs(b - taps[place]) <= reach)
            )

        return others

    def neighbours(self, reading: Reading) -> list[Coordinate]:
        return [self._one_tap(place, reach=2) for place in range(len(reading.get("taps", ())))]

    def usual_taps(self, reading: Reading) -> list[Reading]:
        """In place of changed taps, the default and the stated ones, in the same order."""
        taps, known = reading.get("taps", ()), (self.target.default_taps, sorted(self.trained.drafter.taps))
        ranks = [sorted(taps).index(tap) for tap in taps]
        return self._with_taps(reading, ([ids[rank] for rank in ranks] for ids in known if len(ids) == len(taps) > 0))

    def usual(self, reading: Reading) -> Iterator[Coordinate]:
        """For each changed value, the ones that trainers mostly use."""
        yield self.usual_taps
        if "rope_theta" in reading:
            thetas = (max(self._target_rope.theta, 1), DEFAULT_THETA)
            yield lambda current: [{**current, "rope_theta": theta} for theta in thetas]

    @property
    def _target_rope(self) -> Rope:
        return read_rope(self.target.text, self.target.context or self.trained.drafter.context)[0]

    def _rope_coordinates(self) -> Iterator[Coordinate]:
        base, theirs = self.trained.drafter, self._target_rope
        yield self._choices("rope_theta", sorted({*_THETAS, max(theirs.theta, 1)} - {base.rope.theta}))
        scalings: list[Json] = [
            *(
                [dict(theirs.scaling)]
                if theirs.scaling and theirs.kind in ("linear", "dynamic", "yarn", "llama3")
                else []
            ),
            *([{"rope_type": "default"}] if base.rope.scaling else []),
            *({"rope_type": "linear", "factor": factor} for factor in (2.0, 4.0, 8.0)),
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": base.context},
            {"rope_type": "llama3", "factor": 8.0, **LLAMA3_SCALING},
        ]
        yield self._choices("rope_scaling", [scaling for scaling in scalings if scaling != base.rope.scaling])

    def without_missing_norms(self) -> Reading:
        base = self.trained.drafter
        return {name: False for name, weight in _FC_NORMS.items() if getattr(base, name) and weight not in base.weights}

    def coordinates(self, *, keep_head: bool) -> Iterator[Coordinate]:
        """The gross faults first, since they hide the fine ones."""
        base = self.trained.drafter
        for table, name in (("embedding", EMBEDDING), ("head", HEAD)):
            if name in base.weights and base.width == self.target.width and not (keep_head and name == HEAD):
                yield self._choices(table, ["target"])
        if base.kind == "eagle":
            yield self._choices("fc_order", [(1, 0)])
        # These two need a weight, so they can only be switched off; without their weight, they stay off.
        held = [name for name, weight in _FC_NORMS.items() if weight in base.weights]
        yield from (self._choices(name, [False]) for name in held)
        if base.tap_count:
            yield self._all_taps
        if base.kind == "eagle3":
            yield self._choices("norm_before_residual", [not base.norm_before_residual])
        yield from (self._one_tap(place) for place in reversed(range(base.tap_count)))
        if base.final_norm:
            yield self._choices("norm_output", [not base.norm_output])
        yield from self._rope_coordinates()
