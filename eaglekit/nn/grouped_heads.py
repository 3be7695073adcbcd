"""Attention with fewer KV heads than heads, in memory that grows with the length and not with its square.

Of CUDA's fused kernels, only flash attention takes `enable_gqa`, and it takes neither float32, heads over 256, nor a
card before Ampere. torch then computes all the scores at once, and says nothing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def has_grouped_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    """For causal attention over a whole sequence. All are [B, heads or kv heads, T, d]."""
    if not queries.is_cuda:
        return queries.is_cpu
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(queries, keys, values, None, 0.0, True, True))


class RepeatingKVHeads(TorchFunctionMode):
    """Around transformers' own attention. With as many KV heads as heads, the memory-efficient kernel takes it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_grouped = function is functional.scaled_dot_product_attention and kwargs.get("enable_gqa")
        if not is_grouped or len(args) < 3 or has_grouped_kernel(*args[:3]):
            return function(*args, **kwargs)
        queries, keys, values, *others = args
        keys, values = (each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values))
        return function(queries, keys, values, *others, **kwargs | {"enable_gqa": False})
