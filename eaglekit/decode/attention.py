"""Preallocated KV caches and attention over them, for the target and the live drafter alike.

A pass carries its tokens flat, without padding, as a list of segments. A token is stored at a cell of its row and
sees the cells that its mask allows. Nothing is ever removed: rewinding is writing over the same cells again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eaglekit.drafter import Attention


@dataclass(slots=True)
class Cache:
    """Rows of similar length. A layer's keys and values, [rows, kv heads, capacity, d], appear on first use."""

    rows: int
    capacity: int
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.layers:
            stores = [
                like.new_zeros(self.rows, like.shape[-2], self.capacity, like.shape[-1]) for like in (keys, values)
            ]
            self.layers[index] = (stores[0], stores[1])
        return self.layers[index]

    def start_with(self, prefix: "Cache") -> None:
        for index, shared in prefix.layers.items():
            for store, source in zip(self.layer(index, *(s.transpose(1, 2) for s in shared)), shared, strict=True):
                store[:, :, : prefix.capacity] = source

    def move(self, source: Tensor, destination: Tensor) -> None:
        """Copy cells within each row; both are [rows, count]."""
        for store in (store for pair in self.layers.values() for store in pair):
            rows = torch.arange(self.rows, device=store.device)[:, None]
            store[rows, :, destination.to(store.device)] = store[rows, :, source.to(store.device)]

    def keep(self, kept: Sequence[int]) -> list[int]:
        """Drop the other rows, filling their places from the end. Gives the old row now at each place."""
        self.rows = len(kept)
        holes = sorted(set(range(self.rows)) - set(kept))
        movers = dict(zip(holes, [row for row in kept if row >= self.rows], strict=True))
        for index, pair in self.layers.items():
            for store in pair:
                for hole, row in movers.items():
                    store[hole] = store[row]
            self.layers[index] = (pair[0][: self.rows], pair[1][: self.rows])
        return [movers.get(row, row) for row in range(self.rows)]


def within_reach(visible: Tensor, query_order: Tensor, key_order: Tensor, reach: Attention) -> Tensor:
    """Narrow a mask to a layer's sliding window or chunk. The orders broadcast against it."""
    if reach.window:
        visible = visible & (query_order - key_order < reach.window)
    if reach.chunk:
        visible = visible & (query_order // reach.chunk == key_order // reach.chunk)
    return visible


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -math.inf)


@dataclass(slots=True)
class Segment:
    cache: Cache
    rows: slice
    cells: Tensor  # [B, Q]: where each token is stored
    order: Tensor  # [B, Q]: its place in its sequence; a tree's siblings share one
    visible: Tensor  # [B, Q, L]
    key_order: Tensor  # [B or 1, L]
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def mask(self, reach: Attention, group: int, like: Tensor) -> Tensor:
        """[B, 1, group * Q, L], made once for all layers of a kind."""
        key = (reach.window, reach.chunk, group, like.device)
        if key not in self._masks:
            visible = within_reach(self.visible, self.order[:, :, None], self.key_order[:, None], reach)
            self._masks[key] = additive(visible.to(like.device), like.dtype).repeat(1, group, 1)[:, None]
        return self._masks[key]


def causal_segment(cache: Cache, rows: slice, cells: Tensor, length: int) -> Segment:
    """`length` is a bound on the cells, known to the host."""
    keys = torch.arange(min(length, cache.capacity), device=cells.device)[None]
    return Segment(cache, rows, cells, cells, keys[:, None] <= cells[:, :, None], keys)


@dataclass(slots=True)
class Caches:
    """A batch's caches. Rows count through the groups, so that no row attends over a much longer one's padding."""

    groups: list[Cache]

    def spans(self) -> Iterator[tuple[Cache, slice]]:
        start = 0
        for cache in self.groups:
            yield cache, slice(start, start + cache.rows)
            start += cache.rows

    def causal(self, cells: Tensor, bounds: Sequence[int]) -> list[Segment]:
        """`bounds` holds, for each row, a number above its cells."""
        return [causal_segment(cache, slice(None), cells[rows], max(bounds[rows])) for cache, rows in self.spans()]

    def tree(self, base: Tensor, depth: Tensor, lineage: Tensor, bounds: Sequence[int]) -> list[Segment]:
        """Nodes lie at cells from `base` [B], at `depth` [B, N] past it. The last Q are new, and `lineage` [B, Q, N]
        marks the nodes that each of those sees."""
        new, nodes = lineage.shape[1:]
        segments = []
        for cache, rows in self.spans():
            keys = torch.arange(min(max(bounds[rows]) + nodes, cache.capacity), device=base.device)[None]
            start = base[rows, None]
            node = (keys - start).clamp(0, nodes - 1)  # [B, L]
            seen = lineage[rows].gather(2, node[:, None].expand(-1, new, -1)) & (keys < start + nodes)[:, None]
            key_order = torch.where(keys < start, keys, start + depth[rows].gather(1, node))
            cells = start + torch.arange(nodes - new, nodes, device=base.device)
            order = start + depth[rows, nodes - new :]
            segments.append(Segment(cache, slice(None), cells, order, seen | (keys < start)[:, None], key_order))
        return segments

    def move(self, source: Tensor, destination: Tensor) -> None:
        for cache, rows in self.spans():
            cache.move(source[rows], destination[rows])

    def keep(self, kept: set[int]) -> list[int]:
        """Gives the old row now at each place."""
        order = []
        for cache, rows in list(self.spans()):
            order += [rows.start + row for row in cache.keep([r for r in range(cache.rows) if rows.start + r in kept])]
        self.groups = [cache for cache in self.groups if cache.rows]
        return order


def tuned_queries(queries: Tensor, order: Tensor, reach: Attention) -> Tensor:
    """Llama 4 sharpens attention with position in layers that do not rotate. `order` is [T]."""
    if not reach.temperature:
        return queries
    period, rate = reach.temperature
    growth = 1 + rate * torch.log1p(torch.floor((order.to(queries.device) + 1) / period))
    return (queries * growth[:, None, None]).to(queries.dtype)


def _weighted(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, sinks: Tensor | None, cap: float | None
) -> Tensor:
    if sinks is None and cap is None and queries.is_cpu and queries.dtype == torch.float32 and queries.shape[2] <= 8:
        # For so few queries, streaming the keys as the left operand is faster than the CPU's fused kernel.
        scores = torch.add(mask, (keys @ queries.transpose(2, 3)).transpose(2, 3), alpha=scale)
        return scores.softmax(-1) @ values
    if sinks is None and cap is None:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = (queries @ keys.transpose(2, 3)).float() * scale
    scores = (scores if cap is None else torch.tanh(scores / cap) * cap) + mask
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # gpt-oss: one more logit for each head, which has no value
        per_query = (
            sinks.float()
            .view(keys.shape[1], -1, 1)
            .repeat_interleave(queries.shape[2] * keys.shape[1] // len(sinks), 1)
        )
        total = torch.logaddexp(total, per_query)
    return (scores - total).exp().to(values.dtype) @ values


def attend(
    segments: Sequence[Segment],
    layer: int,
    reach: Attention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """Store the keys and values, [T, kv heads, d], and attend with the queries, [T, heads, d]."""
    heads, kv_heads, size = queries.shape[1], keys.shape[1], queries.shape[2]
    group, outputs, start = heads // kv_heads, [], 0
    if reach.temperature:
        queries = tuned_queries(queries, torch.cat([segment.order.flatten() for segment in segments]), reach)
    for segment in segments:
        rows, count = segment.cells.shape
        span, start = slice(start, start + rows * count), start + rows * count
        cells = segment.cells.to(keys.device)[:, None, :, None]
        stores = [store[segment.rows] for store in segment.cache.layer(layer, keys, values)]
        for store, new in zip(stores, (keys, values), strict=True):
            placed = new[span].unflatten(0, (rows, count)).transpose(1, 2)
            store.scatter_(2, cells.expand_as(placed), placed)
        # The heads that share a kv head become more queries of that one head, so no key is ever repeated.
        folded = queries[span].unflatten(0, (rows, count)).transpose(1, 2).reshape(rows, kv_heads, group * count, size)
        seen = [store[:, :, : segment.visible.shape[2]] for store in stores]
        mixed = _weighted(
            folded, seen[0], seen[1], segment.mask(reach, group, queries), scale or size**-0.5, sinks, cap
        )
        outputs.append(mixed.reshape(rows, heads, count, -1).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
