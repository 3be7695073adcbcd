"""What a KV cache in FP8 does to the keys and values that it holds. They are rounded, and kept in their own dtype."""

import torch
from torch import Tensor

_TILE = 128  # channels that share a scale, in DeepSeek's format


def rounded(values: Tensor, cache_dtype: str | None, scale: Tensor | float = 1.0) -> Tensor:
    """Values beyond the type's range saturate, as in the engines' kernels."""
    if cache_dtype is None:
        return values
    dtype = torch.float8_e5m2 if cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    most = torch.finfo(dtype).max
    return ((values.float() / scale).clamp(-most, most).to(dtype).float() * scale).to(values.dtype)


def rounded_by_tile(latents: Tensor) -> Tensor:
    """fp8_ds_mla scales each tile of each token's latent by its own largest value."""
    most = torch.finfo(torch.float8_e4m3fn).max
    scales = [tile.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / most for tile in latents.split(_TILE, -1)]
    tiles = zip(latents.split(_TILE, -1), scales, strict=True)
    return torch.cat([rounded(tile, "fp8", scale) for tile, scale in tiles], dim=-1)
