"""Attention over preallocated caches, or over whole sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.runner.caches import Segment, additive_mask, within_pattern
from eaglekit.spec.attention import AttentionPattern

_FEW_QUERIES = 8
_QUERIES_AT_ONCE = 128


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
    growth = 1 + rate * torch.log1p(torch.floor((indices.to(queries.device) + 1) / period))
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
        scores = (queries @ keys.transpose(2, 3)).float() * scale
        return _capped_or_sunk(scores, mask, how).to(values.dtype) @ values
    if queries.is_cpu and queries.dtype == torch.float32 and queries.shape[2] <= _FEW_QUERIES:
        # For so few queries, streaming the keys as the left operand is faster than the CPU's fused kernel.
        scores = torch.add(mask, (keys @ queries.transpose(2, 3)).transpose(2, 3), alpha=scale)
        return scores.softmax(-1) @ values
    return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def _attend_segment(segment: Segment, how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows, count = segment.cells.shape
    _, num_heads, head_dim = queries.shape
    num_kv_heads = keys.shape[1]
    group = num_heads // num_kv_heads

    cells = segment.cells.to(keys.device)[:, None, :, None]
    stores = [store[segment.rows] for store in segment.cache.layer(how.layer, keys, values)]
    for store, new in zip(stores, (keys, values), strict=True):
        by_row = new.unflatten(0, (rows, count)).transpose(1, 2)
        store.scatter_(2, cells.expand_as(by_row), by_row)

    # The heads that share a kv head become more queries of that one head, so no key is ever repeated.
    folded = queries.unflatten(0, (rows, count)).transpose(1, 2).reshape(rows, num_kv_heads, group * count, head_dim)
    seen = [store[:, :, : segment.visible.shape[2]] for store in stores]
    mixed = _mix(folded, seen, segment.mask(how.pattern, group, queries), how)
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
        tokens = slice(end, end + segment.cells.numel())
        end = tokens.stop
        outputs.append(_attend_segment(segment, how, queries=queries[tokens], keys=keys[tokens], values=values[tokens]))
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
    if not is_narrowed and how.sinks is None and how.softcap is None and queries.shape[2:] == values.shape[2:]:
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=how.scale, enable_gqa=True
        )
    group = num_heads // keys.shape[1]
    outputs = []
    for start in range(first, length, _QUERIES_AT_ONCE):
        asking = slice(start, start + _QUERIES_AT_ONCE)
        seen = slice(max(0, start - (how.pattern.window or how.pattern.chunk or length)), asking.stop)
        places = {"queries": indices[asking, None], "keys": indices[None, seen]}
        visible = within_pattern(places["keys"] <= places["queries"], how.pattern, **places)
        folded = queries[:, :, start - first : asking.stop - first].reshape(rows, keys.shape[1], -1, queries.shape[-1])
        mask = additive_mask(visible, queries.dtype).repeat(group, 1)
        mixed = _mix(folded, [keys[:, :, seen], values[:, :, seen]], mask, how)
        outputs.append(mixed.reshape(rows, num_heads, len(visible), -1))
    return torch.cat(outputs, dim=2)


def attend_shared(
    spans: Sequence[tuple[Tensor, slice]], how: LayerAttention, *, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Over a row of `sharing.py`. Each span gives a sequence's places in the row, and those that it added."""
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
