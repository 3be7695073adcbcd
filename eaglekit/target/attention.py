"""Our attention, called from inside the target's own layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.nn.attention import LayerAttention, attend, attend_shared
from eaglekit.nn.kv_cache import Segment
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.target.cache_rounding import CacheRounding

Attend = Callable[..., Tensor]  # takes `queries`, `keys` and `values`, each [T, heads, d]
AttendInCache = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes a layer's index before those

ATTENTION = "eaglekit"  # its name in transformers
# Passes that are paused each have their own.
WHOLE_PASS: ContextVar[Sequence[tuple[Tensor, slice]]] = ContextVar("spans")
_OTHER_CACHE: ContextVar[AttendInCache | None] = ContextVar("other_cache", default=None)


@contextmanager
def attending_by(attend_in_cache: AttendInCache) -> Iterator[None]:
    """Through a cache that has no segments: a drafter's, or a paged one."""
    earlier = _OTHER_CACHE.set(attend_in_cache)
    try:
        yield
    finally:
        _OTHER_CACHE.reset(earlier)


def has_latents(attention: Any) -> bool:
    expansion = getattr(attention, "kv_b_proj", None)
    return type(expansion) is nn.Linear and expansion.bias is None and hasattr(attention, "qk_nope_head_dim")


class LatentAttention:
    def __init__(self, attention: Any) -> None:
        self._attention = attention
        self._latents: list[Tensor] = []
        attention.kv_b_proj.register_forward_pre_hook(self._keep)

    def _keep(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._latents[:] = args[:1]

    @property
    def kv_slot_size(self) -> int:
        size: int = 2 * self._attention.kv_b_proj.in_features + self._attention.qk_rope_head_dim
        return size

    def attend(self, attend: Attend, queries: Tensor, expanded_keys: Tensor) -> Tensor:
        plain_size = self._attention.qk_nope_head_dim  # the rest of a query or key is rotated
        by_head = self._attention.kv_b_proj.weight.unflatten(0, (queries.shape[1], -1))
        to_keys, to_values = by_head[:, :plain_size], by_head[:, plain_size:]
        latents = self._latents.pop().reshape(len(queries), 1, -1)
        absorbed = torch.einsum("thd,hdl->thl", queries[..., :plain_size], to_keys)
        mixed = attend(
            queries=torch.cat([absorbed, queries[..., plain_size:]], dim=-1),
            keys=torch.cat([latents, expanded_keys[:, :1, plain_size:]], dim=-1),
            values=latents,
        )
        return torch.einsum("thl,hdl->thd", mixed, to_values)


@dataclass(frozen=True, slots=True)
class PatchedAttention:
    """What our attention needs to know of one of the target's layers."""

    segments: list[Segment]  # of the current pass; none for whole sequences
    layer: int
    pattern: AttentionPattern
    latent: LatentAttention | None
    rounding: CacheRounding | None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> Tensor:
        """All are [T, heads, d]. The options are those that the layer gives to transformers' attention."""
        how = LayerAttention(
            layer=self.layer,
            pattern=self.pattern,
            scale=options.get("scaling") or queries.shape[-1] ** -0.5,
            sinks=options.get("s_aux"),
            softcap=options.get("softcap"),
        )
        if self.rounding:
            keys, values = self.rounding.cached(keys, values)
        if attend_in_cache := _OTHER_CACHE.get():  # which scales by the size of a head
            gain = (how.scale or 1) * queries.shape[-1] ** 0.5
            return attend_in_cache(self.layer, queries * gain, keys, values)
        if not self.segments:
            queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, keys, values))
            return attend_shared(WHOLE_PASS.get(), how, queries=queries, keys=keys, values=values)[0]
        if self.latent:
            return self.latent.attend(partial(attend, self.segments, how), queries, keys)
        return attend(self.segments, how, queries=queries, keys=keys, values=values)


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface. A pass has one row, so the tensors are [1, heads, T, d]."""
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    return module.eaglekit_layer.attend(queries, keys, values, options)[None].contiguous(), None


def register_attention() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(ATTENTION, _attention)


def patch_attention(attentions: Sequence[Any], config: Any, segments: list[Segment]) -> None:
    """Give each layer's attention module an `eaglekit_layer`. It attends over whatever `segments` then holds."""
    register_attention()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(attentions)
    for layer, module in enumerate(attentions):
        tuned = getattr(module, "attn_temperature_tuning", False) and not module.use_rope
        pattern = AttentionPattern(
            window=window if kinds[layer] == "sliding_attention" else None,
            chunk=config.attention_chunk_size if kinds[layer] == "chunked_attention" else None,
            temperature=(module.floor_scale, module.attn_scale) if tuned else None,
        )
        if tuned:  # its own version counts positions along the pass, which here holds many requests
            module.attn_temperature_tuning = False
        latent = LatentAttention(module) if has_latents(module) else None
        module.eaglekit_layer = PatchedAttention(
            segments, layer, pattern, latent, getattr(module, "eaglekit_rounding", None)
        )


@contextmanager
def own_temperature(attentions: Sequence[Any]) -> Iterator[None]:
    """Give back what `patch_attention` took from Llama 4."""
    tuned = [module for module in attentions if module.eaglekit_layer.pattern.temperature]
    for module in tuned:
        module.attn_temperature_tuning = True
    try:
        yield
    finally:
        for module in tuned:
            module.attn_temperature_tuning = False
