"""Preallocated KV caches, for the target and the live drafter alike.

A pass carries its tokens flat, without padding, as a list of segments. A token is stored at a cell of its row and
sees the cells that its mask allows. Nothing is ever removed: rewinding is writing over the same cells again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eaglekit.spec.attention import AttentionPattern


def within_pattern(visible: Tensor, pattern: AttentionPattern, *, queries: Tensor, keys: Tensor) -> Tensor:
    """Narrow a mask to a layer's sliding window or chunk, given the indices in the sequence of its queries and keys."""
    if pattern.window:
        visible = visible & (queries - keys < pattern.window)
    if pattern.chunk:
        visible = visible & (queries // pattern.chunk == keys // pattern.chunk)
    return visible


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -math.inf)


@dataclass(slots=True)
class Cache:
    """Rows of similar length. A layer's keys and values, [rows, kv heads, capacity, d], appear on first use."""

    rows: int
    capacity: int
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def _new_store(self, like: Tensor) -> Tensor:
        num_heads, head_dim = like.shape[-2:]
        return like.new_zeros(self.rows, num_heads, self.capacity, head_dim)

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The stores for keys and values like these, [..., kv heads, d]."""
        if index not in self.layers:
            self.layers[index] = (self._new_store(keys), self._new_store(values))
        return self.layers[index]

    def start_with(self, prefix: "Cache") -> None:
        """Copy a cache of one row to the beginning of every row."""
        for index, (keys, values) in prefix.layers.items():
            key_store, value_store = self.layer(index, keys.transpose(1, 2), values.transpose(1, 2))
            key_store[:, :, : prefix.capacity] = keys
            value_store[:, :, : prefix.capacity] = values

    def _stores(self) -> Iterator[Tensor]:
        for pair in self.layers.values():
            yield from pair

    def move(self, source: Tensor, destination: Tensor) -> None:
        """Copy cells within each row; both are [rows, count]."""
        for store in self._stores():
            rows = torch.arange(self.rows, device=store.device)[:, None]
            store[rows, :, destination.to(store.device)] = store[rows, :, source.to(store.device)]

    def keep(self, kept: Sequence[int]) -> list[int]:
        """Drop the other rows, filling their places from the end. Gives the old row now at each place."""
        self.rows = len(kept)
        holes = sorted(set(range(self.rows)) - set(kept))
        fillers = dict(zip(holes, [row for row in kept if row >= self.rows], strict=True))
        for store in self._stores():
            for hole, row in fillers.items():
                store[hole] = store[row]
        for index, (keys, values) in self.layers.items():
            self.layers[index] = (keys[: self.rows], values[: self.rows])
        return [fillers.get(row, row) for row in range(self.rows)]


@dataclass(slots=True, kw_only=True)
class Segment:
    """Q new tokens in each of B rows of one cache, which see its first L cells."""

    cache: Cache
    rows: slice
    cells: Tensor  # [B, Q]: where each token is stored
    indices: Tensor  # [B, Q]: its index in its sequence; a tree's siblings share one
    visible: Tensor  # [B, Q, L]
    key_indices: Tensor  # [B or 1, L]
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def mask(self, pattern: AttentionPattern, group: int, like: Tensor) -> Tensor:
        """[B, 1, group * Q, L], made once for all layers of a kind."""
        key = (pattern.window, pattern.chunk, group, like.device)
        if key not in self._masks:
            queries, keys = self.indices[:, :, None], self.key_indices[:, None]
            visible = within_pattern(self.visible, pattern, queries=queries, keys=keys)
            self._masks[key] = additive_mask(visible.to(like.device), like.dtype).repeat(1, group, 1)[:, None]
        return self._masks[key]


def causal_segment(cache: Cache, cells: Tensor, *, length: int, rows: slice = slice(None)) -> Segment:
    """`length` is a bound on the cells, known to the host."""
    keys = torch.arange(min(length, cache.capacity), device=cells.device)[None]
    visible = keys[:, None] <= cells[:, :, None]
    return Segment(cache=cache, rows=rows, cells=cells, indices=cells, visible=visible, key_indices=keys)


def _tree_segment(cache: Cache, start: Tensor, *, depth: Tensor, lineage: Tensor, length: int) -> Segment:
    new_nodes, nodes = lineage.shape[1:]
    keys = torch.arange(min(length + nodes, cache.capacity), device=start.device)[None]
    is_before_tree = keys < start
    is_in_reach = keys < start + nodes
    node_at_cell = (keys - start).clamp(0, nodes - 1)  # [B, L]
    is_ancestor = lineage.gather(2, node_at_cell[:, None].expand(-1, new_nodes, -1))
    return Segment(
        cache=cache,
        rows=slice(None),
        cells=start + torch.arange(nodes - new_nodes, nodes, device=start.device),
        indices=start + depth[:, nodes - new_nodes :],
        visible=(is_ancestor & is_in_reach[:, None]) | is_before_tree[:, None],
        key_indices=torch.where(is_before_tree, keys, start + depth.gather(1, node_at_cell)),
    )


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
        return [causal_segment(cache, cells[rows], length=max(bounds[rows])) for cache, rows in self.spans()]

    def tree(self, base: Tensor, *, depth: Tensor, lineage: Tensor, bounds: Sequence[int]) -> list[Segment]:
        """Nodes lie at cells from `base` [B], at `depth` [B, N] past it. The last Q are new, and `lineage` [B, Q, N]
        marks the nodes that each of those sees."""
        return [
            _tree_segment(cache, base[rows, None], depth=depth[rows], lineage=lineage[rows], length=max(bounds[rows]))
            for cache, rows in self.spans()
        ]

    def move(self, source: Tensor, destination: Tensor) -> None:
        for cache, rows in self.spans():
            cache.move(source[rows], destination[rows])

    def keep(self, kept: set[int]) -> list[int]:
        """Gives the old row now at each place."""
        order = []
        for cache, rows in list(self.spans()):
            kept_here = [row for row in range(cache.rows) if rows.start + row in kept]
            order += [rows.start + row for row in cache.keep(kept_here)]
        self.groups = [cache for cache in self.groups if cache.rows]
        return order
