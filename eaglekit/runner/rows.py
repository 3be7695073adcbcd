"""The rows of a batch that is being decoded: requests join, advance a token at a time, and leave."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from eaglekit.runner.batching import BatchLimits
from eaglekit.runner.buckets import filled_to_bucket
from eaglekit.runner.caches import Caches
from eaglekit.runner.prefill import prefill
from eaglekit.runner.requests import Request
from eaglekit.runner.target_model import TargetModel


@dataclass(frozen=True, slots=True)
class Joined:
    """What the target made of some prompts."""

    logits: Tensor  # [B, vocabulary], for the first token of each answer
    features: Sequence[Tensor]  # each [P, boundaries, size]
    positions: Sequence[Tensor | None]  # multimodal ones, each [3, P]


class Rows(Protocol):
    def joining(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        """How many of the first that wait should join now. At least one, if none is running."""

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        """Drop other rows. Gives the old row now at each place."""

    def join(self, requests: Sequence[Request]) -> Joined:
        """Their rows follow the others."""

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row reads one token. Gives the logits, and the features [B, boundaries, size]."""


class CachedRows:
    """On our caches, where requests can join at any time."""

    def __init__(self, model: TargetModel, boundaries: Sequence[int], limits: BatchLimits) -> None:
        self._model = model
        self._boundaries = boundaries
        self._limits = limits
        self._caches = Caches([], model.placement)
        self._lengths: list[int] = []  # the cells that each row has filled
        self._shifts = model.placement.integers([])  # see `Prefilled.shifts`

    def joining(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        return self._limits.joining(waiting, running)

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        """An idle row starts over at its first cell, so that it never outgrows its cache."""
        kept = filled_to_bucket(running, len(self._lengths), self._model.placement) if may_keep_idle else running
        order = self._caches.keep(kept)
        self._lengths = [self._lengths[row] if row in running else 0 for row in order]
        self._shifts = self._shifts[self._model.placement.integers(order)]
        return order

    def join(self, requests: Sequence[Request]) -> Joined:
        self._caches.release_dropped()
        start = prefill(self._model, requests, boundaries=self._boundaries, room=self._limits.room)
        self._caches.extend(start.caches)
        self._lengths += [len(request.tokens) for request in requests]
        self._shifts = torch.cat([self._shifts, start.shifts])
        return Joined(self._model.logits(start.states), start.features, start.positions)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cells = self._model.placement.integers(self._lengths)
        self._lengths = [length + 1 for length in self._lengths]
        segments = self._caches.causal(cells[:, None], self._lengths)
        positions = cells + self._shifts
        states, features = self._model.forward(tokens, positions, segments=segments, boundaries=self._boundaries)
        return self._model.logits(states), features
