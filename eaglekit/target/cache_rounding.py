"""A target with an FP8 KV cache: each layer's keys and values are rounded, at the scales that its checkpoint holds."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.torch import to_torch
from eaglekit.nn.cache_dtype import rounded, rounded_by_tile

_SCALE = re.compile(r"layers\.(?P<layer>\d+)\..*\b(?P<of>kv|k|v)(_scale|_proj\.output_scale)$")


def _stored_scales(target: Target) -> dict[int, dict[str, Tensor]]:
    """By layer, and by `k` or `v`. Each is [kv heads or 1, 1]. Engines read them only under a quantization config."""
    scales: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in target.tensors().items() if target.quantization else ():
        if (found := _SCALE.search(name)) and not re.search("vis(ion|ual)|mtp", name):
            scale = to_torch(tensor).float().reshape(-1, 1)
            if len(scale) not in (1, target.num_kv_heads) or not (scale > 0).all():
                message = f"The target's {name} is not one scale above 0, nor one for each kv head."
                raise EaglekitError(Code.UNSUPPORTED, message, "Measure it with --kv-cache-dtype bfloat16.")
            scales[int(found["layer"])] |= dict.fromkeys(found["of"], scale)
    return scales


@dataclass(frozen=True, slots=True)
class CacheRounding:
    """One layer's. Latent attention caches its latent, and of its keys only the channels that rotate."""

    dtype: str
    scales: dict[str, Tensor]
    rotated_channels: int | None  # for latent attention

    def _rounded(self, values: Tensor, of: str) -> Tensor:
        return rounded(values, self.dtype, self.scales[of].to(values.device) if of in self.scales else 1.0)

    def latent(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        """A hook on the projection that expands it."""
        return (rounded_by_tile(args[0]) if self.dtype == "fp8_ds_mla" else self._rounded(args[0], "k"),)

    def cached(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [..., kv heads, d]."""
        if self.rotated_channels is None:
            return self._rounded(keys, "k"), self._rounded(values, "v")
        if self.dtype == "fp8_ds_mla":
            return keys, values
        plain, rotated = keys.tensor_split([keys.shape[-1] - self.rotated_channels], dim=-1)
        return torch.cat([plain, self._rounded(rotated, "k")], dim=-1), values


def _rounding_attention(
    own: str, module: Any, queries: Tensor, keys: Tensor, values: Tensor, *others: Any, **options: Any
) -> Any:
    """Around transformers' own. Rounding what is read from a cache comes to the same as rounding what is stored."""
    from transformers import AttentionInterface

    if rounding := getattr(module, "eaglekit_rounding", None):
        keys, values = (part.transpose(1, 2) for part in rounding.cached(keys.transpose(1, 2), values.transpose(1, 2)))
    family = sys.modules[type(module).__module__]
    attend = family.eager_attention_forward if own == "eager" else AttentionInterface()[own]
    return attend(module, queries, keys, values, *others, **options)


def round_cache(language_model: Any, target: Target, dtype: str) -> None:
    """Give each attention module an `eaglekit_rounding`."""
    scales = _stored_scales(target)
    for index, layer in enumerate(language_model.layers):
        for module in (each for each in layer.children() if "Attention" in type(each).__name__):
            is_latent = hasattr(module, "kv_b_proj")
            rounding = CacheRounding(dtype, scales[index], module.qk_rope_head_dim if is_latent else None)
            module.eaglekit_rounding = rounding
            if is_latent:
                module.kv_b_proj.register_forward_pre_hook(rounding.latent, prepend=True)


def round_own_attention(language_model: Any, target: Target, dtype: str) -> None:
    """Make transformers' attention apply each module's rounding too."""
    from transformers import AttentionInterface, AttentionMaskInterface

    own = language_model.config._attn_implementation
    if own != "sdpa" and not (own == "eager" and getattr(language_model, "_supports_attention_backend", False)):
        message = f"eaglekit cannot give this {target.model_type} target a KV cache in {dtype}."
        raise EaglekitError(Code.UNSUPPORTED, message, "Pass --kv-cache-dtype bfloat16, or record through a server.")
    name = language_model.config._attn_implementation = f"eaglekit_rounding_{own}"
    AttentionInterface.register(name, partial(_rounding_attention, own))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[own])
