"""Attention over static KV caches, or over whole sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.nn.grouped_heads import has_grouped_kernel
from eaglekit.nn.kv_cache import Segment, within_pattern
from eaglekit.nn.mixing import Mix, Seen
from eaglekit.nn.patterns import AttentionPattern

_QUERIES_AT_ONCE = 128  # a CPU takes half as many, since it pays for the scores that the mask hides


@dataclass(frozen=True, slots=True)
class LayerAttention:
    """How one layer attends."""

    layer: int
    pattern: AttentionPattern
    scale: float | None = None  # by default, one over the root of a head's size
    sinks: Tensor | None = None  # gpt-oss: one more logit for each head, which has no value
    softcap: float | None = None


def tempered_queries(queries: Tensor, indices: Tensor, pattern: AttentionPattern) -> Tensor:
    """Llama 4 sharpens attention with position in layers that do not rotate. `indices` is [T]."""
    if not pattern.temperature:
        return queries
    period, rate = pattern.temperature
    growth = 1 + rate * torch.log1p(torch.floor((indices.to(queries.device) + pattern.counts_from) / period))
    return (queries * growth[:, None, None]).to(queries.dtype)


def _capped_or_sunk(scores: Tensor, mask: Tensor, how: LayerAttention) -> Tensor:
    """The attention's weights, from scores [B, kv heads, group * Q, L]."""
    if how.softcap is not None:
        scores = torch.tanh(scores / how.softcap) * how.softcap
    scores = scores + mask
    total = scores.logsumexp(-1, keepdim=True)
    if how.sinks is not None:
        _, num_kv_heads, rows, _ = scores.shape
        by_head = how.sinks.float().view(num_kv_heads, -1, 1)
        total = torch.logaddexp(total, by_head.repeat_interleave(rows // by_head.shape[1], 1))
    return (scores - total).exp()


def _mix(queries: Tensor, stores: Sequence[Tensor], mask: Tensor, how: LayerAttention) -> Tensor:
    keys, values = stores
    scale = how.scale or queries.shape[-1] ** -0.5
    if how.sinks is not None or how.softcap is not None:
        scores = (queries.float() @ keys.float().transpose(2, 3)) * scale
        return _capped_or_sunk(scores, mask, how).to(values.dtype) @ values
    return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def _store_in(segment: Segment, layer: int, keys: Tensor, values: Tensor) -> list[Tensor]:
    """Gives the two stores of the segment's rows."""
    kv_slots = segment.kv_slots.to(keys.device)[:, None, :, None]
    stores = [store[segment.rows] for store in segment.cache.layer(layer, keys, values)]
    for store, new in zip(stores, (keys, values), strict=True):
        by_row = new.unflatten(0, segment.kv_slots.shape).transpose(1, 2)
        store.scatter_(2, kv_slots.expand_as(by_row), by_row)
    return stores


def store_only(segments: Sequence[Segment], layer: int, keys: Tensor, values: Tensor) -> None:
    sizes = [segment.kv_slots.numel() for segment in segments]
    for segment, own_keys, own_values in zip(segments, keys.split(sizes), values.split(sizes), strict=True):
        _store_in(segment, layer, own_keys, own_values)


def _attend_segment(segment: Segment, how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows, count = segment.kv_slots.shape
    _, num_heads, head_dim = queries.shape
    num_kv_heads = keys.shape[1]
    group = num_heads // num_kv_heads
    stores = _store_in(segment, how.layer, keys, values)

    # The heads that share a kv head become more queries of that one head, so no key is ever repeated.
    folded = queries.unflatten(0, (rows, count)).transpose(1, 2).reshape(rows, num_kv_heads, group * count, head_dim)
    mask = segment.mask(how.pattern, group, queries)
    mixed = _mix(folded, [store[:, :, : mask.shape[-1]] for store in stores], mask, how)
    return mixed.reshape(rows, num_heads, count, -1).transpose(1, 2).flatten(0, 1)


def attend(
    segments: Sequence[Segment], how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Store the keys and values, [T, kv heads, d], and attend with the queries, [T, heads, d]."""
    if how.pattern.temperature:
        indices = torch.cat([segment.indices.flatten() for segment in segments])
        queries = tempered_queries(queries, indices, how.pattern)
    outputs = []
    end = 0
    for segment in segments:
        tokens = slice(end, end + segment.kv_slots.numel())
        end = tokens.stop
        outputs.append(_attend_segment(segment, how, queries=queries[tokens], keys=keys[tokens], values=values[tokens]))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def attend_by(
    segments: Sequence[Segment], layer: int, queries: Tensor, keys: Tensor, values: Tensor, mix: Mix
) -> Tensor:
    """Store the keys and values, and leave the rest to `mix`."""
    sizes, outputs = [segment.kv_slots.numel() for segment in segments], []
    for segment, asking, *new in zip(segments, *(part.split(sizes) for part in (queries, keys, values)), strict=True):
        key_store, value_store = (store[:, :, : segment.visible.shape[-1]] for store in _store_in(segment, layer, *new))
        seen = Seen(
            keys=key_store,
            values=value_store,
            visible=segment.visible,
            query_indices=segment.indices[:, :, None],
            key_indices=segment.key_indices[:, None],
        )
        outputs.append(mix(asking.unflatten(0, segment.kv_slots.shape), seen).flatten(0, 1))
    return torch.cat(outputs)


def attend_whole(how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For a whole sequence, with no cache. All are [1, heads, T, d]; the queries may be of only its last tokens."""
    rows, num_heads, count, _ = queries.shape
    length = keys.shape[2]
    indices = torch.arange(length, device=queries.device)
    first = length - count
    if how.pattern.temperature:
        queries = tempered_queries(queries.transpose(1, 2), indices[first:], how.pattern).transpose(1, 2)
    is_narrowed = min(how.pattern.window or length, how.pattern.chunk or length) < length
    is_plain = not is_narrowed and how.sinks is None and how.softcap is None
    if is_plain and queries.shape[2:] == values.shape[2:] and has_grouped_kernel(queries, keys, values):
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=how.scale, enable_gqa=True
        )
    group = num_heads // keys.shape[1]
    outputs = []
    at_once = _QUERIES_AT_ONCE // 2 if queries.is_cpu else _QUERIES_AT_ONCE
    for start in range(first, length, at_once):
        stop = min(start + at_once, length)
        earliest = max(0, start - (how.pattern.window or how.pattern.chunk or length))
        mask = queries.new_full((group, stop - start, stop - earliest), -math.inf).triu_(start - earliest + 1)
        if is_narrowed:
            places = {"queries": indices[start:stop, None], "keys": indices[None, earliest:stop]}
            mask.masked_fill_(~within_pattern(mask[0] == 0, how.pattern, **places), -math.inf)
        folded = queries[:, :, start - first : stop - first].reshape(rows, keys.shape[1], -1, queries.shape[-1])
        mixed = _mix(folded, [keys[:, :, earliest:stop], values[:, :, earliest:stop]], mask.flatten(0, 1), how)
        outputs.append(mixed.reshape(rows, num_heads, stop - start, -1))
    return torch.cat(outputs, dim=2)


def attend_shared(
    spans: Sequence[tuple[Tensor, slice]], how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Over a row of `prefixes.py`. Each span gives a sequence's places in the row, and those that it added."""
    outputs = [
        attend_whole(
            how,
            queries=queries[:, :, own],
            keys=keys[:, :, places.to(keys.device)],
            values=values[:, :, places.to(keys.device)],
        ).transpose(1, 2)
        for places, own in spans
    ]
    return torch.cat(outputs, dim=1)
