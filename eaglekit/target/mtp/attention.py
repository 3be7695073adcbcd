"""A head's attention, called from inside its transformers layer. It attends through the draft cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaglekit.drafters.proposer import DraftStep
from eaglekit.nn.kv_cache import within_pattern
from eaglekit.nn.mixing import Seen, earlier_values, softmax_mix
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.target.attention import LatentAttention, has_latents
from eaglekit.target.mtp.sparse import take_over_indexer


def recall(step: DraftStep, layer: int, values: Tensor, lag: int) -> Tensor:
    """Keep these values, [T, ...], in a layer of the cache. Gives each token those of the token `lag` before it."""
    flat = values.flatten(1)[:, None]
    return step.mix(layer, flat[..., :0], flat[..., :0], flat, earlier_values(lag)).view_as(values)


@dataclass(frozen=True, slots=True)
class Drafting:
    """One pass of a head."""

    step: DraftStep
    level: int  # how far its tokens lie past their slots


class HeadAttention:
    """Module `layer` of a head. Where each step has its own module, that one's first `layer` slots hold nothing."""

    drafting: Drafting

    def __init__(self, attention: Any, layer: int, *, shares_indices: bool) -> None:
        self._layer = layer
        self._rounding = getattr(attention, "eaglekit_rounding", None)
        self._shares_indices = shares_indices
        self._latent = LatentAttention(attention) if has_latents(attention) else None
        self._indexer = take_over_indexer(attention)
        is_sliding = "sliding_attention" in (getattr(attention.config, "layer_types", None) or ())
        self.pattern = AttentionPattern(attention.config.sliding_window if is_sliding else None)
        attention.eaglekit_layer = self

    def _chosen(self, queries: Tensor, seen: Seen, visible: Tensor) -> Tensor:
        """Shared indices are those of the slot's own query, which chose among the keys up to that slot."""
        assert self._indexer
        lag = self.drafting.level if self._shares_indices else 0
        return self._indexer.choose(
            queries.unflatten(2, self._indexer.queries.shape[1:]),
            seen.keys[:, 0, :, -self._indexer.keys.shape[-1] :],
            visible & (seen.distance >= lag),
            indices=seen.query_indices - lag - self._layer,
            key_indices=(seen.key_indices - self._layer).clamp(min=0),
        )

    def _mix(self, packed: Tensor, seen: Seen, *, shape: torch.Size, sinks: Tensor | None) -> Tensor:
        """Each token's packed queries are its own, of this shape, and then its indexer's."""
        queries, of_indexer = packed.tensor_split([shape.numel()], dim=-1)
        visible = seen.visible & (seen.key_indices >= seen.query_indices.clamp(max=self._layer))
        visible = within_pattern(visible, self.pattern, queries=seen.query_indices, keys=seen.key_indices)
        visible = self._chosen(of_indexer, seen, visible) if self._indexer else visible[:, None]
        return softmax_mix(queries.unflatten(2, shape), seen.keys[..., : shape[-1]], seen.values, visible, sinks)

    def _through_cache(self, *, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Any) -> Tensor:
        step, level = self.drafting.step, self.drafting.level
        if not (self._layer or self._indexer) and sinks is None:
            return step.attend(self._layer, queries * (scale * queries.shape[-1] ** 0.5), keys, values)
        packed = (queries.float() * scale).flatten(1)
        if indexer := self._indexer:
            asking = recall(step, -1, indexer.queries, level) if self._shares_indices else indexer.queries
            packed = torch.cat([packed, asking.flatten(1)], dim=-1)
            keys = torch.cat([keys, indexer.keys.expand(-1, keys.shape[1], -1)], dim=-1)
        return step.mix(self._layer, packed, keys, values, partial(self._mix, shape=queries.shape[1:], sinks=sinks))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> Tensor:
        """As `PatchedAttention.attend`."""
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        attend = partial(self._through_cache, scale=scale, sinks=options.get("s_aux"))
        if self._rounding:
            keys, values = self._rounding.cached(keys, values)
        if self._latent:
            return self._latent.attend(attend, queries, keys)
        return attend(queries=queries, keys=keys, values=values)
