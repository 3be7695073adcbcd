"""Static KV caches, for the target and the live drafter alike.

A pass carries its tokens flat, without padding, as a list of segments. A token is stored at a KV slot of its row and
sees the KV slots that its mask allows. Nothing is ever removed: rewinding is writing over the same KV slots again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from eaglekit.nn.buckets import key_length
from eaglekit.nn.device import Placement
from eaglekit.nn.patterns import AttentionPattern

_GROUP_SPREAD = 1.3  # on a CPU, the longest row of a cache over its shortest


def within_pattern(visible: Tensor, pattern: AttentionPattern, *, queries: Tensor, keys: Tensor) -> Tensor:
    """Narrow a mask to a layer's sliding window or chunk, given the indices in the sequence of its queries and keys."""
    if pattern.window:
        distance = (queries - keys).abs() if pattern.bidirectional else queries - keys
        visible = visible & (distance < pattern.window)
    if pattern.chunk:
        visible = visible & (queries // pattern.chunk == keys // pattern.chunk)
    return visible


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -math.inf)


@dataclass(slots=True)
class KVGroup:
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

    def start_with(self, prefix: "KVGroup") -> None:
        """Copy a cache of one row to the beginning of every row."""
        for index, (keys, values) in prefix.layers.items():
            key_store, value_store = self.layer(index, keys.transpose(1, 2), values.transpose(1, 2))
            key_store[:, :, : prefix.capacity] = keys
            value_store[:, :, : prefix.capacity] = values

    def _stores(self) -> Iterator[Tensor]:
        for pair in self.layers.values():
            yield from pair

    def move(self, source: Tensor, destination: Tensor) -> None:
        """Copy KV slots within each row; both are [rows, count]."""
        for store in self._stores():
            rows = torch.arange(self.rows, device=store.device)[:, None]
            store[rows, :, destination.to(store.device)] = store[rows, :, source.to(store.device)]

    def keep(self, kept: Sequence[int], placement: Placement) -> list[int]:
        """Drop the other rows, filling their places from the end. Gives the old row now at each place."""
        if len(kept) == self.rows:
            return list(kept)
        self.rows = len(kept)
        holes = sorted(set(range(self.rows)) - set(kept))
        fillers = [row for row in kept if row >= self.rows]
        moves = placement.integers([holes, fillers])
        for store in self._stores() if holes else ():
            to_rows, from_rows = moves.to(store.device)
            store[to_rows] = store.index_select(0, from_rows)
        for index, (keys, values) in self.layers.items():
            self.layers[index] = (keys[: self.rows], values[: self.rows])
        moved = dict(zip(holes, fillers, strict=True))
        return [moved.get(row, row) for row in range(self.rows)]

    def release_dropped(self) -> None:
        """Give back the memory of the rows that were dropped, which takes a copy."""
        for index, (keys, values) in self.layers.items():
            if keys.nbytes < keys.untyped_storage().nbytes():
                self.layers[index] = (keys.clone(), values.clone())

    def append(self, other: "KVGroup") -> None:
        """Take its rows, one layer at a time, so that neither cache is ever held twice."""
        own_rows, own_capacity = self.rows, self.capacity
        self.rows += other.rows
        self.capacity = max(self.capacity, other.capacity)
        for index in list(self.layers):
            own, others = self.layers.pop(index), other.layers.pop(index)
            stores = self.layer(index, *(store.transpose(1, 2) for store in own))
            for store, first, second in zip(stores, own, others, strict=True):
                store[:own_rows, :, :own_capacity] = first
                store[own_rows:, :, : other.capacity] = second


@dataclass(slots=True, kw_only=True)
class Segment:
    """Q new tokens in each of B rows of one cache, which see its first L KV slots."""

    cache: KVGroup
    rows: slice
    kv_slots: Tensor  # [B, Q]: where each token is stored
    indices: Tensor  # [B, Q]: its index in its sequence; a tree's siblings share one
    visible: Tensor  # [B, Q, L]
    key_indices: Tensor  # [B or 1, L]
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def mask(self, pattern: AttentionPattern, group: int, like: Tensor) -> Tensor:
        """[B, 1, group * Q, L], made once for all layers of a kind."""
        key = (pattern.window, pattern.chunk, pattern.bidirectional, group, like.device)
        if key not in self._masks:
            queries, keys = self.indices[:, :, None], self.key_indices[:, None]
            visible = self.visible[:, -1:].expand_as(self.visible) if pattern.bidirectional else self.visible
            visible = within_pattern(visible, pattern, queries=queries, keys=keys)
            self._masks[key] = additive_mask(visible.to(like.device), like.dtype).repeat(1, group, 1)[:, None]
        return self._masks[key]


def causal_segment(cache: KVGroup, kv_slots: Tensor, *, length: int, rows: slice = slice(None)) -> Segment:
    """`length` is a bound on the KV slots, known to the host."""
    keys = torch.arange(min(length, cache.capacity), device=kv_slots.device)[None]
    visible = keys[:, None] <= kv_slots[:, :, None]
    return Segment(cache=cache, rows=rows, kv_slots=kv_slots, indices=kv_slots, visible=visible, key_indices=keys)


def _tree_segment(cache: KVGroup, start: Tensor, *, depth: Tensor, lineage: Tensor, length: int) -> Segment:
    new_nodes, nodes = lineage.shape[1:]
    keys = torch.arange(min(length, cache.capacity), device=start.device)[None]
    is_before_tree = keys < start
    is_in_reach = keys < start + nodes
    node_at_kv_slot = (keys - start).clamp(0, nodes - 1)  # [B, L]
    is_ancestor = lineage.gather(2, node_at_kv_slot[:, None].expand(-1, new_nodes, -1))
    return Segment(
        cache=cache,
        rows=slice(None),
        kv_slots=start + torch.arange(nodes - new_nodes, nodes, device=start.device),
        indices=start + depth[:, nodes - new_nodes :],
        visible=(is_ancestor & is_in_reach[:, None]) | is_before_tree[:, None],
        key_indices=torch.where(is_before_tree, keys, start + depth.gather(1, node_at_kv_slot)),
    )


@dataclass(slots=True)
class KVCache:
    """A batch's caches. Rows count through the groups.

    A CPU pays for every KV slot that attention reads, so there only rows of similar length share a cache. A GPU pays
    for every kernel, so there all rows share one."""

    groups: list[KVGroup]
    placement: Placement

    def spans(self) -> Iterator[tuple[KVGroup, slice]]:
        start = 0
        for cache in self.groups:
            yield cache, slice(start, start + cache.rows)
            start += cache.rows

    def causal(self, kv_slots: Tensor, bounds: Sequence[int]) -> list[Segment]:
        """`bounds` holds, for each row, a number above its KV slots."""
        return [
            causal_segment(cache, kv_slots[rows], length=key_length(max(bounds[rows]), self.placement))
            for cache, rows in self.spans()
        ]

    def tree(self, base: Tensor, *, depth: Tensor, lineage: Tensor, bounds: Sequence[int]) -> list[Segment]:
        """Nodes lie at KV slots from `base` [B], at `depth` [B, N] past it. The last Q are new, and `lineage` [B, Q, N]
        marks the nodes that each of those sees."""
        segments = []
        for cache, rows in self.spans():
            length = key_length(max(bounds[rows]) + depth.shape[1], self.placement)
            start = base[rows, None]
            segments.append(_tree_segment(cache, start, depth=depth[rows], lineage=lineage[rows], length=length))
        return segments

    def move(self, source: Tensor, destination: Tensor) -> None:
        for cache, rows in self.spans():
            cache.move(source[rows], destination[rows])

    def keep(self, kept: set[int]) -> list[int]:
        """Gives the old row now at each place."""
        order = []
        for cache, rows in list(self.spans()):
            kept_here = [row for row in range(cache.rows) if rows.start + row in kept]
            order += [rows.start + row for row in cache.keep(kept_here, self.placement)]
        self.groups = [cache for cache in self.groups if cache.rows]
        return order

    def release_dropped(self) -> None:
        for cache in self.groups:
            cache.release_dropped()

    def extend(self, other: "KVCache") -> None:
        """Its rows follow these."""
        if self.placement.on_cpu or not self.groups:
            self.groups += other.groups
        else:
            self.groups[0].append(other.groups[0])


def _group_sizes(lengths: Sequence[int]) -> list[int]:
    """Cut ascending lengths into runs that are close enough to share a cache."""
    sizes: list[int] = []
    shortest = 0
    for length in lengths:
        if length > shortest * _GROUP_SPREAD:
            sizes.append(0)
            shortest = length
        sizes[-1] += 1
    return sizes


def new_kv_cache(lengths: Sequence[int], room: int, placement: Placement) -> KVCache:
    """For rows of ascending length that may each grow by `room`."""
    sizes = _group_sizes([length + room // 2 for length in lengths]) if placement.on_cpu else [len(lengths)]
    groups = [
        KVGroup(size, key_length(lengths[end - 1] + room, placement))
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]
    return KVCache(groups, placement)
