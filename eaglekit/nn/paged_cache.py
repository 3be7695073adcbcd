"""A KV cache for plain decoding on a CPU: rows of any length, in pages, after a beginning that they share.

Attention for one token is thousands of tiny matrix multiplications, in which torch's kernels wait for memory. Each is a
weighted sum of a matrix's rows, which is what `embedding_bag` computes, with kernels that fetch ahead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.io import libc
from eaglekit.nn.device import Placement
from eaglekit.nn.kv_cache import KVCache, additive_mask

_PAGE = 32  # KV slots
_FEWEST_ROWS = 4  # a step on pages takes more kernels
_MOST_GROUP = 8  # heads to a KV head; each makes its own pass over a page


def gains_from_pages(placement: Placement, *, group: int, rows: int) -> bool:
    """The kernels that fetch ahead are FBGEMM's, for x86."""
    is_x86 = placement.on_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and placement.dtype == torch.float32 and group <= _MOST_GROUP and rows >= _FEWEST_ROWS


@dataclass(frozen=True, slots=True)
class _Layer:
    shared_keys: Tensor  # [kv heads, shared, d]
    shared_values: Tensor
    keys: Tensor  # [pages, kv heads, d, _PAGE]
    values: Tensor  # [pages, kv heads, _PAGE, d]


@dataclass(slots=True)
class _Row:
    pages: range  # all that it may come to fill
    length: int  # its KV slots after the shared ones


def _pages_for(length: int) -> int:
    return math.ceil(length / _PAGE)


def _in_pages(sequence: Tensor) -> Tensor:
    """From [kv heads, T, d] to [pages, kv heads, _PAGE, d]."""
    padded = functional.pad(sequence, (0, 0, 0, -sequence.shape[1] % _PAGE))
    return torch.unflatten(padded, 1, (-1, _PAGE)).transpose(0, 1)


def _grown(store: Tensor, pages: int) -> Tensor:
    grown = store.new_zeros(pages, *store.shape[1:])
    grown[: len(store)] = store
    return grown


def _multiply_shared(left: Tensor, shared: Tensor) -> Tensor:
    """`left @ shared` without a copy for each row: [B, kv heads, group, inner] and [kv heads, inner, outer]."""
    product = torch.bmm(left.transpose(0, 1).flatten(1, 2), shared)
    return torch.unflatten(product, 1, (len(left), left.shape[2])).transpose(0, 1)


class PagedStep:
    """One new token in each of B rows, which then fill N pages. A row's length counts that token."""

    def __init__(self, layers: dict[int, _Layer], rows: Sequence[_Row]) -> None:
        self._layers = layers
        lengths = torch.tensor([row.length for row in rows], device="cpu")
        first_pages = torch.tensor([row.pages.start for row in rows], device="cpu")
        self._new_pages = first_pages + (lengths - 1) // _PAGE
        self._new_slots = (lengths - 1) % _PAGE

        counts = (lengths - 1) // _PAGE + 1
        self._starts = counts.cumsum(0) - counts  # [B]: of each row among the N
        self._rows = torch.repeat_interleave(counts)  # [N]
        self._each = torch.arange(len(self._rows), device="cpu")
        in_row = self._each - self._starts[self._rows]
        self._pages = first_pages[self._rows] + in_row
        slots = _PAGE * in_row[:, None] + torch.arange(_PAGE, device="cpu")
        self._mask = additive_mask(slots < lengths[self._rows, None], torch.float32)[:, None, None]
        self._bags: dict[torch.Size, Tensor] = {}  # made once for all layers

    def _multiply(self, left: Tensor, store: Tensor) -> Tensor:
        """`left @ store[pages]`, for [N, kv heads, group, inner] and [pages, kv heads, inner, outer]."""
        _, num_kv_heads, _, inner = left.shape
        if left.shape not in self._bags:
            in_page = torch.arange(num_kv_heads * inner, dtype=torch.int32, device="cpu").view(-1, 1, inner)
            indices = self._pages.int().view(-1, 1, 1, 1) * in_page.numel() + in_page
            self._bags[left.shape] = indices.expand_as(left).flatten(0, 2)
        weights = left.flatten(0, 2)
        sums = functional.embedding_bag(
            self._bags[left.shape], store.flatten(0, 2), mode="sum", per_sample_weights=weights
        )
        return torch.unflatten(sums, 0, left.shape[:3])

    def _over_pages(self, mode: str, by_page: Tensor) -> Tensor:
        """Each row's sum or max: from [N, ...] to [B, ...]."""
        by_row = functional.embedding_bag(self._each, by_page.flatten(1), self._starts, mode=mode)
        return torch.unflatten(by_row, 1, by_page.shape[1:])

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the keys and values, [B, kv heads, d], and attend with the queries, [B, heads, d]."""
        stored = self._layers[layer]
        stored.keys[self._new_pages, :, :, self._new_slots] = keys
        stored.values[self._new_pages, :, self._new_slots] = values
        queries = queries.unflatten(1, (keys.shape[1], -1)) * queries.shape[-1] ** -0.5  # [B, kv heads, group, d]

        scores = self._multiply(queries.index_select(0, self._rows), stored.keys).add_(self._mask)
        highest = self._over_pages("max", scores.amax(-1, keepdim=True))
        weights = scores.sub_(highest.index_select(0, self._rows)).mul_(math.log2(math.e)).exp2_()  # exp is slower
        total = self._over_pages("sum", weights.sum(-1, keepdim=True))
        own = self._over_pages("sum", self._multiply(weights, stored.values)).div_(total)

        # The shared beginning is read once, by all the rows' queries. A row's own KV slots count as one more.
        shared_scores = _multiply_shared(queries, stored.shared_keys.mT)
        shares = torch.cat([shared_scores, highest + total.log()], dim=-1).softmax(-1)
        shared = _multiply_shared(shares[..., :-1], stored.shared_values)
        return own.mul_(shares[..., -1:]).add_(shared).flatten(1, 2)


@dataclass(slots=True)
class PagedCache:
    """It changes size one layer at a time, so that it is never held twice."""

    shared: int  # KV slots with which every row begins
    _rows: list[_Row] = field(default_factory=list)
    _layers: dict[int, _Layer] = field(default_factory=dict)
    _page_count: int = 0

    @property
    def lengths(self) -> list[int]:
        return [self.shared + row.length for row in self._rows]

    def _add_row(self, length: int, pages: int) -> None:
        self._rows.append(_Row(range(self._page_count, self._page_count + pages), length))
        self._page_count += pages

    def keep(self, kept: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in kept]

    def release_dropped(self) -> None:
        """Give back the memory of the rows that were dropped, which takes a copy."""
        rows, self._rows, self._page_count = self._rows, [], 0
        for row in rows:
            self._add_row(row.length, len(row.pages))
        pages = torch.tensor([page for row in rows for page in row.pages], dtype=torch.long, device="cpu")
        for index, layer in self._layers.items():
            keys, values = (store.index_select(0, pages) for store in (layer.keys, layer.values))
            self._layers[index] = replace(layer, keys=keys, values=values)

    def _empty_layer(self, keys: Tensor, values: Tensor) -> _Layer:
        """From any row's, [kv heads, T, d]."""
        return _Layer(
            shared_keys=keys[:, : self.shared].clone(),
            shared_values=values[:, : self.shared].clone(),
            keys=keys.new_empty(0, len(keys), keys.shape[2], _PAGE),
            values=values.new_empty(0, len(values), _PAGE, values.shape[2]),
        )

    def extend(self, prefilled: KVCache, lengths: Sequence[int], room: int) -> None:
        """Take its rows, which have these lengths and may each grow by `room`. It is left empty."""
        for length in lengths:
            self._add_row(length - self.shared, _pages_for(length - self.shared + room))
        for index in list(prefilled.groups[0].layers):
            sequences = [pair for group in prefilled.groups for pair in zip(*group.layers.pop(index), strict=True)]
            layer = self._layers.get(index) or self._empty_layer(*sequences[0])
            key_store, value_store = _grown(layer.keys, self._page_count), _grown(layer.values, self._page_count)
            self._layers[index] = replace(layer, keys=key_store, values=value_store)
            for row, (keys, values) in zip(self._rows[-len(lengths) :], sequences, strict=True):
                own = slice(self.shared, self.shared + row.length)
                filled = slice(row.pages.start, row.pages.start + _pages_for(row.length))
                key_store[filled] = _in_pages(keys[:, own]).mT
                value_store[filled] = _in_pages(values[:, own])
            libc.trim_heap()  # or the places of its layers would stay in memory, beside the pages

    def step(self) -> PagedStep:
        """Each row takes one more token."""
        for row in self._rows:
            row.length += 1
        return PagedStep(self._layers, self._rows)
