"""Run a batch's prompts through the target, in bounded passes, and their shared beginning only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from eaglekit.nn.buckets import key_length, query_length
from eaglekit.nn.device import ByDevice, Placement
from eaglekit.nn.kv_cache import KVCache, KVGroup, Segment, causal_segment, new_kv_cache
from eaglekit.target.encode.encoder import Request
from eaglekit.target.model import Prompt, TargetModel

_PASS_TOKENS = ByDevice(cpu=512, accelerator=8192)
_SEGMENT_TOKENS = 512  # keeps each mask linear in the context's length


@dataclass(slots=True)
class Prefilled:
    caches: KVCache
    states: Tensor  # [B, size]: the final state at each prompt's last token
    hidden_states: list[Tensor]  # each [P, layers, size]
    positions: list[Tensor | None]  # multimodal ones, each [3, P]
    shifts: Tensor  # [B]: a later token's position less its index; images take fewer positions than tokens


@dataclass(frozen=True, slots=True)
class _Span:
    row: int
    tokens: slice
    padding: int  # repeats of its last token, whose KV slots are written over before anything sees them

    @property
    def size(self) -> int:
        return int(self.tokens.stop - self.tokens.start) + self.padding

    def padded(self, own: Tensor) -> list[Tensor]:
        return [own, own[-1:].expand(self.padding, *own.shape[1:])]


@dataclass(slots=True)
class Pass:
    """Spans of several rows' tokens, to be run together."""

    spans: list[_Span] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [span.size for span in self.spans]

    def gather(self, by_row: Sequence[Tensor]) -> Tensor:
        return torch.cat([part for span in self.spans for part in span.padded(by_row[span.row][span.tokens])])

    def split(self, results: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each span's row and its part of the results."""
        for span, part in zip(self.spans, results.split(self.sizes), strict=True):
            yield span.row, part[: span.size - span.padding]

    def positions(self, multimodal: Sequence[Tensor | None], placement: Placement) -> Tensor:
        """[T], or [3, T] if any row has multimodal positions."""
        plain = placement.arange(max(span.tokens.stop for span in self.spans))
        if all(multimodal[span.row] is None for span in self.spans):
            return self.gather([plain] * len(multimodal))
        return self.gather([(plain.expand(3, -1) if known is None else known).T for known in multimodal]).T


def _rectangles(lengths: Sequence[int], low: int, room: int, placement: Placement) -> Iterator[tuple[slice, int]]:
    """Runs of rows that take the same number of tokens from `low`, with that number. The lengths ascend."""

    def width_of(row: int) -> int:
        return min(query_length(min(lengths[row] - low, _SEGMENT_TOKENS), placement), room)

    for width, run in groupby((row for row, length in enumerate(lengths) if length > low), width_of):
        rows = list(run)
        most = max(1, _PASS_TOKENS.on(placement) // width)
        for first in range(rows[0], rows[-1] + 1, most):
            yield slice(first, min(first + most, rows[-1] + 1)), width


def _segments(caches: KVCache, lengths: Sequence[int], start: int) -> Iterator[tuple[Segment, list[_Span]]]:
    placement = caches.placement
    for cache, own_rows in caches.spans():
        own = lengths[own_rows]
        for low in range(start, own[-1], _SEGMENT_TOKENS):
            for rows, width in _rectangles(own, low, cache.capacity - low, placement):
                kv_slots = placement.arange(low, low + width).expand(rows.stop - rows.start, -1)
                spans = []
                for row, length in enumerate(own[rows], own_rows.start + rows.start):
                    high = min(length, low + width)
                    spans.append(_Span(row, slice(low, high), padding=low + width - high))
                yield causal_segment(cache, kv_slots, length=key_length(low + width, placement), rows=rows), spans


def plan_passes(caches: KVCache, lengths: Sequence[int], *, start: int = 0) -> Iterator[Pass]:
    """Cover each row's tokens from `start`."""
    current = Pass()
    for segment, spans in _segments(caches, lengths, start):
        current.spans += spans
        current.segments.append(segment)
        if sum(current.sizes) >= _PASS_TOKENS.on(caches.placement):
            yield current
            current = Pass()
    if current.spans:
        yield current


def _run(
    model: TargetModel, caches: KVCache, prompts: Sequence[Prompt], *, layer_ids: Sequence[int], start: int = 0
) -> tuple[Tensor, list[list[Tensor]]]:
    """Each prompt's last state, and its hidden states in parts."""
    inputs = [prompt.tokens for prompt in prompts]
    if any(prompt.embeds is not None for prompt in prompts):
        inputs = [model.embed(prompt.tokens) if prompt.embeds is None else prompt.embeds for prompt in prompts]
    multimodal = [prompt.positions for prompt in prompts]
    last_states: dict[int, Tensor] = {}
    hidden_states: list[list[Tensor]] = [[] for _ in prompts]
    for each in plan_passes(caches, list(map(len, inputs)), start=start):
        positions = each.positions(multimodal, model.placement)
        states, captured = model.forward(each.gather(inputs), positions, segments=each.segments, layer_ids=layer_ids)
        for row, part in each.split(states):
            last_states[row] = part[-1].clone()
        for row, part in each.split(captured):
            hidden_states[row].append(part)
    return torch.stack([last_states[row] for row in range(len(prompts))]), hidden_states


def shared_length(requests: Sequence[Request]) -> int:
    """How many tokens all the prompts begin with. Each keeps at least its last token to itself."""
    if len(requests) == 1 or any(request.images for request in requests):
        return 0
    columns = zip(*(request.tokens[:-1] for request in requests), strict=False)
    for index, tokens in enumerate(columns):
        if len(set(tokens)) > 1:
            return index
    return len(requests[0].tokens) - 1


def _position_shift(positions: Tensor | None) -> int:
    return 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]


def prefill(model: TargetModel, requests: Sequence[Request], *, layer_ids: Sequence[int], room: int) -> Prefilled:
    """The requests come shortest first."""
    prompts = [model.prompt(request) for request in requests]
    caches = new_kv_cache([len(request.tokens) for request in requests], room, model.placement)
    shared_states: list[Tensor] = []
    if shared := shared_length(requests):
        prefix = KVGroup(1, shared)
        beginning = Prompt(prompts[0].tokens[:shared])
        _, (shared_states,) = _run(model, KVCache([prefix], model.placement), [beginning], layer_ids=layer_ids)
        for cache in caches.groups:
            cache.start_with(prefix)
    states, own_states = _run(model, caches, prompts, layer_ids=layer_ids, start=shared)
    return Prefilled(
        caches=caches,
        states=states,
        hidden_states=[torch.cat([*shared_states, *parts]) for parts in own_states],
        positions=[prompt.positions for prompt in prompts],
        shifts=model.placement.integers([_position_shift(prompt.positions) for prompt in prompts]),
    )
