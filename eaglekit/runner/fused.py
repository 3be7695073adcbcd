"""What the usual parts of a decoder layer compute, in fewer kernels. Each takes the place of a module's `forward`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def norm(module: Any, own_forward: Callable[..., Tensor], eps: float, *arguments: Any, **options: Any) -> Tensor:
    """An RMS norm that scales by its weight or, as Gemma's, by a `scale` in float32. A gated call stays its own."""
    if options or len(arguments) > 1:
        return own_forward(*arguments, **options)
    (inputs,) = arguments
    if module.scale is not None:
        return torch.rms_norm(inputs.float(), module.scale.shape, module.scale, eps).to(inputs.dtype)
    if inputs.dtype != module.weight.dtype:
        return own_forward(inputs)
    return torch.rms_norm(inputs, module.weight.shape, module.weight, eps)


def mlp(module: Any, inputs: Tensor) -> Tensor:
    gate, up = module.gate_up_proj(inputs).chunk(2, dim=-1)
    outputs: Tensor = module.down_proj(module.act_fn(gate).mul_(up))
    return outputs


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [T, heads, d], and the other two are [1, T, d]."""
    first, second = heads.chunk(2, dim=-1)
    first_sin, second_sin = sin.transpose(0, 1).chunk(2, dim=-1)
    rotated = heads * cos.transpose(0, 1)
    rotated_first, rotated_second = rotated.chunk(2, dim=-1)
    rotated_first.addcmul_(second, first_sin, value=-1)
    rotated_second.addcmul_(first, second_sin)
    return rotated


def attention(
    module: Any, options: Mapping[str, Any], hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> tuple[Tensor, None]:
    """`options` are those that its own forward gives to the attention function."""
    heads = module.qkv_proj(hidden_states).view(hidden_states.shape[1], -1, module.head_dim)
    num_kv_heads = module.k_proj.out_features // module.head_dim
    sizes = (heads.shape[1] - 2 * num_kv_heads, num_kv_heads)
    positioned, values = heads.split((sum(sizes), num_kv_heads), dim=1)
    if "q_norm" in module._modules:
        queries, keys = positioned.split(sizes, dim=1)
        positioned = torch.cat([module.q_norm(queries), module.k_norm(keys)], dim=1)
    queries, keys = _rotated(positioned, *position_embeddings).split(sizes, dim=1)
    mixed = module.eaglekit_layer.attend(queries, keys, values, options)
    return module.o_proj(mixed.reshape(1, len(mixed), -1)), None
