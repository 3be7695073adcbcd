"""The rows of a batch that is being decoded: requests join, advance a token at a time, and leave."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.nn.buckets import filled_to_bucket
from eaglekit.nn.device import ByDevice
from eaglekit.nn.kv_cache import KVCache
from eaglekit.nn.paged_cache import PagedCache
from eaglekit.target.attention import attending_by
from eaglekit.target.encode.encoder import Request
from eaglekit.target.errors import own_pass
from eaglekit.target.generate.batching import BatchLimits
from eaglekit.target.generate.prefill import prefill
from eaglekit.target.model import TargetModel, multimodal_positions, own_cache

_PROMPT_TOKENS = ByDevice(cpu=2048, accelerator=65_536)  # a batch's prompts take one pass, padding and all
_PROBE_TOKENS = 4
_ROUNDING = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # as a share of a state's length


@dataclass(frozen=True, slots=True)
class Admitted:
    """What the target made of some prompts."""

    logits: Tensor  # [B, vocabulary], for the first token of each answer
    hidden_states: Sequence[Tensor]  # each [P, layers, size]
    positions: Sequence[Tensor | None]  # multimodal ones, each [3, P]


class Rows(Protocol):
    def num_to_admit(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        """How many of the first that wait should join now. At least one, if none is running."""

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        """Drop other rows. Gives the old row now at each place."""

    def admit(self, requests: Sequence[Request]) -> Admitted:
        """Their rows follow the others."""

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row reads one token. Gives the logits, and the hidden states [B, layers, size]."""


class CachedRows:
    """On our caches, where requests can join at any time."""

    def __init__(self, model: TargetModel, layer_ids: Sequence[int], limits: BatchLimits) -> None:
        self._model = model
        self._layer_ids = layer_ids
        self._limits = limits
        self._caches = KVCache([], model.placement)
        self._lengths: list[int] = []  # the KV slots that each row has filled
        self._shifts = model.placement.integers([])  # see `Prefilled.shifts`

    def num_to_admit(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        return self._limits.num_to_admit(waiting, running)

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        """An idle row starts over at its first KV slot, so that it never outgrows its cache."""
        kept = filled_to_bucket(running, len(self._lengths), self._model.placement) if may_keep_idle else running
        order = self._caches.keep(kept)
        self._lengths = [self._lengths[row] if row in running else 0 for row in order]
        self._shifts = self._shifts[self._model.placement.integers(order)]
        return order

    def admit(self, requests: Sequence[Request]) -> Admitted:
        self._caches.release_dropped()
        start = prefill(self._model, requests, layer_ids=self._layer_ids, room=self._limits.room)
        self._caches.extend(start.caches)
        self._lengths += [len(request.tokens) for request in requests]
        self._shifts = torch.cat([self._shifts, start.shifts])
        return Admitted(self._model.logits(start.states), start.hidden_states, start.positions)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        kv_slots = self._model.placement.integers(self._lengths)
        self._lengths = [length + 1 for length in self._lengths]
        segments = self._caches.causal(kv_slots[:, None], self._lengths)
        positions = kv_slots + self._shifts
        states, hidden_states = self._model.forward(tokens, positions, segments=segments, layer_ids=self._layer_ids)
        return self._model.logits(states), hidden_states


class PagedRows:
    """As `CachedRows`, where the model `can_page`. Every request begins with the same `shared` tokens."""

    def __init__(self, model: TargetModel, layer_ids: Sequence[int], limits: BatchLimits, *, shared: int) -> None:
        self._model = model
        self._layer_ids = layer_ids
        self._limits = limits
        self._cache = PagedCache(shared)
        self._shifts = model.placement.integers([])  # see `Prefilled.shifts`

    def num_to_admit(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        return self._limits.num_to_admit(waiting, running)

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        order = sorted(running)
        self._cache.keep(order)
        self._shifts = self._shifts[order]
        return order

    def admit(self, requests: Sequence[Request]) -> Admitted:
        self._cache.release_dropped()
        start = prefill(self._model, requests, layer_ids=self._layer_ids, room=0)
        self._cache.extend(start.caches, [len(request.tokens) for request in requests], self._limits.room)
        self._shifts = torch.cat([self._shifts, start.shifts])
        return Admitted(self._model.logits(start.states), start.hidden_states, start.positions)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        positions = self._model.placement.integers(self._cache.lengths) + self._shifts
        with attending_by(self._cache.step().attend):
            states, hidden_states = self._model.forward(tokens, positions, segments=(), layer_ids=self._layer_ids)
        return self._model.logits(states), hidden_states


class OwnCacheRows:
    def __init__(self, model: TargetModel, layer_ids: Sequence[int], limits: BatchLimits) -> None:
        self._model = model
        self._layer_ids = layer_ids
        self._limits = limits
        self._takes_positions = "position_ids" in inspect.signature(model.model.forward).parameters
        self._cache: dict[str, Any] = {}  # as the model's argument
        self._padding: dict[str, Tensor] = {}  # the mask and the positions of the last pass, if any row is padded
        self._count = 0

    def _padded(self, prompts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        width = max(map(len, prompts))
        integers = self._model.placement.integers
        inputs = {"input_ids": integers([[each[0]] * (width - len(each)) + list(each) for each in prompts])}
        if min(map(len, prompts)) < width:
            mask = inputs["attention_mask"] = integers(
                [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
            )
            if self._takes_positions:
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return inputs

    def _pass(self, inputs: Mapping[str, Any]) -> tuple[Any, dict[int, Tensor]]:
        """The model's output, and its states by layer, each [B, T, size]."""
        with self._model.capturing(self._layer_ids) as found, own_pass(self._model.target.family):
            return self._model.model(**inputs, use_cache=True, logits_to_keep=1), found

    @cached_property
    def _ignores_padding(self) -> bool:
        """In some families padding leaks into the recurrent state. Then a batch takes prompts of one length only."""
        if self._model.attends_by_blocks:  # padding would move their edges, which so short a probe cannot show
            return False
        tokens = list(range(10, 10 + _PROBE_TOKENS))
        _, alone = self._pass(self._padded([tokens]))
        _, padded = self._pass(self._padded([tokens, tokens * 3]))
        expected, found = alone[FINAL][0].float(), padded[FINAL][0, -_PROBE_TOKENS:].float()
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        return bool(errors.max() < _ROUNDING[self._model.placement.dtype])

    def _can_share(self, first: Request, other: Request) -> bool:
        if first.images or other.images:
            return False
        return len(first.tokens) == len(other.tokens) or self._ignores_padding

    def num_to_admit(self, waiting: Sequence[Request], running: Sequence[Request]) -> int:
        if running or not waiting:
            return 0
        count = 1
        for request in waiting[1 : self._limits.num_to_admit(waiting)]:
            is_full = (count + 1) * len(request.tokens) > _PROMPT_TOKENS.on(self._model.placement)
            if is_full or not self._can_share(waiting[0], request):
                break
            count += 1
        return count

    def keep(self, running: set[int], *, may_keep_idle: bool) -> list[int]:
        placement = self._model.placement
        order = sorted(filled_to_bucket(running, self._count, placement) if may_keep_idle else running)
        if not order:
            self._cache.clear()
        elif len(order) < self._count:
            rows = placement.integers(order)
            for cache in self._cache.values():
                cache.reorder_cache(rows)
            self._padding = {name: value[rows] for name, value in self._padding.items()}
        self._count = len(order)
        return order

    def _read(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The last logits, and the hidden states [B, T, layers, size]."""
        output, found = self._pass({**inputs, **self._cache})
        self._cache = own_cache(output)
        _, hidden_states = self._model.stack(found, self._layer_ids)
        return output.logits[:, -1].to(self._model.placement.device), hidden_states.unflatten(0, (self._count, -1))

    def admit(self, requests: Sequence[Request]) -> Admitted:
        self._count = len(requests)
        if requests[0].images:
            self._padding = {}
            with self._model.watching_inputs(stop=False) as seen, self._model.bounding_own_attention():
                logits, hidden_states = self._read(self._model.model_inputs(requests[0]))
            return Admitted(logits, [hidden_states[0]], [multimodal_positions(seen)])
        inputs = self._padded([request.tokens for request in requests])
        self._padding = {name: value for name, value in inputs.items() if name != "input_ids"}
        self._model.forget_image_offset()
        with self._model.bounding_own_attention():
            logits, hidden_states = self._read(inputs)
        own = [row[-len(request.tokens) :] for row, request in zip(hidden_states, requests, strict=True)]
        return Admitted(logits, own, [None] * len(requests))

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        padding = self._padding
        if padding:
            padding["attention_mask"] = torch.nn.functional.pad(padding["attention_mask"], (0, 1), value=1)
        if "position_ids" in padding:
            padding["position_ids"] = padding["position_ids"][:, -1:] + 1
        logits, hidden_states = self._read({"input_ids": tokens[:, None], **padding})
        return logits, hidden_states[:, 0]
