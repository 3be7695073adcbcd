"""The modules that drafters are made of. They start without weights, on the meta device, and are filled by loading."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from eaglekit.drafters.proposer import DraftStep
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.layer import Mlp
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Array
from eaglekit.nn.rope import Rope, frequencies

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias=bias, device="meta")

    def reset_parameters(self) -> None:
        """There is nothing to initialise."""


class Embedding(nn.Embedding):
    def __init__(self, rows: int, hidden_size: int) -> None:
        super().__init__(rows, hidden_size, device="meta")

    def reset_parameters(self) -> None:
        """There is nothing to initialise."""


class RmsNorm(nn.RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps, device="meta")

    def reset_parameters(self) -> None:
        """There is nothing to initialise."""


def norm_if(is_on: bool, size: int, eps: float) -> nn.Module:
    return RmsNorm(size, eps) if is_on else nn.Identity()


@dataclass(frozen=True, slots=True)
class Rotation:
    """Each is [T, 1, pairs]."""

    cos: Tensor
    sin: Tensor

    def select(self, tokens: Tensor) -> "Rotation":
        return Rotation(self.cos[tokens], self.sin[tokens])

    def apply(self, heads: Tensor, *, adjacent_pairs: bool = False) -> Tensor:
        """The result is always in two halves. Queries and keys are reordered alike, so no score changes."""
        pairs = self.cos.shape[-1]
        rotated, unrotated = heads[..., : 2 * pairs], heads[..., 2 * pairs :]
        first, second = (rotated[..., ::2], rotated[..., 1::2]) if adjacent_pairs else rotated.chunk(2, dim=-1)
        return torch.cat(
            [first * self.cos - second * self.sin, second * self.cos + first * self.sin, unrotated], dim=-1
        )


def _position_axes(rope: Rope, pairs: int) -> Array:
    """Which axis of a multimodal position turns each pair."""
    pair = np.arange(pairs)
    axes = np.zeros_like(pair)
    for axis, count in list(enumerate(rope.sections))[1:3]:
        if rope.interleaved_sections:
            axes[(pair % 3 == axis) & (pair < 3 * count)] = axis
        else:
            start = sum(rope.sections[:axis])
            axes[(pair >= start) & (pair < start + count)] = axis
    return axes


class Rotary(nn.Module):
    frequencies: Tensor
    axes: Tensor

    def __init__(self, rope: Rope, head_dim: int) -> None:
        super().__init__()
        radians, self.amplitude = frequencies(rope, head_dim)
        self.register_buffer("frequencies", torch.from_numpy(radians).float(), persistent=False)
        self.register_buffer("axes", torch.from_numpy(_position_axes(rope, len(radians))), persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        by_pair = positions[:, None] if positions.dim() == 1 else positions[self.axes].T  # [T, 1 or pairs]
        angles = (by_pair * self.frequencies)[:, None]
        return Rotation((angles.cos() * self.amplitude).to(dtype), (angles.sin() * self.amplitude).to(dtype))


class SelfAttention(nn.Module):
    def __init__(self, drafter: Drafter, layer: int) -> None:
        super().__init__()
        block = drafter.attention
        inputs = drafter.method.attention_inputs(layer, drafter.hidden_size)
        query_size = block.num_heads * block.head_dim
        self.layer = layer
        self.head_dim = block.head_dim
        self.pattern = block.patterns[layer]
        self.adjacent_pairs = drafter.rotates_adjacent_pairs
        self.eps = drafter.rms_norm_eps
        self.q_proj = Linear(inputs, query_size, bias=block.qkv_bias)
        self.k_proj = Linear(inputs, block.kv_size, bias=block.qkv_bias)
        self.v_proj = Linear(inputs, block.kv_size, bias=block.qkv_bias)
        self.o_proj = Linear(query_size, drafter.hidden_size, bias=block.o_bias)
        self.q_norm = norm_if(block.qk_norm, block.head_dim, self.eps)
        self.k_norm = norm_if(block.qk_norm, block.head_dim, self.eps)

    def _heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, -1, (-1, self.head_dim))

    def _positioned(self, heads: Tensor, rotation: Rotation) -> Tensor:
        if self.pattern.rotates:
            heads = rotation.apply(heads, adjacent_pairs=self.adjacent_pairs)
        if self.pattern.unit_qk:
            heads = torch.rms_norm(heads, (self.head_dim,), eps=self.eps)
        return heads

    def keys_and_values(self, inputs: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        keys = self._positioned(self.k_norm(self._heads(self.k_proj(inputs))), rotation)
        return keys, self._heads(self.v_proj(inputs))

    def forward(self, inputs: Tensor, rotation: Rotation, step: DraftStep) -> Tensor:
        keys, values = self.keys_and_values(inputs, rotation)
        if step.wanted is not None:
            inputs = inputs[step.wanted]
            rotation = rotation.select(step.wanted)
        queries = self._positioned(self.q_norm(self._heads(self.q_proj(inputs))), rotation)
        mixed = step.attend(self.layer, queries, keys, values)
        outputs: Tensor = self.o_proj(mixed.flatten(1))
        return outputs


class GatedMlp(nn.Module):
    def __init__(self, block: Mlp, hidden_size: int) -> None:
        super().__init__()
        if block.activation not in _ACTIVATIONS:
            message = f"The activation {block.activation!r} is not supported."
            raise EaglekitError(Code.UNSUPPORTED, message, f"Known: {', '.join(_ACTIVATIONS)}.")
        self.activation = _ACTIVATIONS[block.activation]
        self.gate_proj = Linear(hidden_size, block.intermediate_size, bias=block.mlp_bias)
        self.up_proj = Linear(hidden_size, block.intermediate_size, bias=block.mlp_bias)
        self.down_proj = Linear(block.intermediate_size, hidden_size, bias=block.mlp_bias)

    def forward(self, inputs: Tensor) -> Tensor:
        gate = self.activation(self.gate_proj(inputs))
        up = self.up_proj(inputs)
        outputs: Tensor = self.down_proj(up.mul_(gate))
        return outputs


class DecoderLayer(nn.Module):
    def __init__(self, drafter: Drafter, layer: int) -> None:
        super().__init__()
        size, eps = drafter.hidden_size, drafter.rms_norm_eps
        self.input_layernorm = norm_if(f"layers.{layer}.input_layernorm.weight" in drafter.expected, size, eps)
        self.self_attn = self.make_attention(drafter, layer)
        self.post_attention_layernorm = RmsNorm(size, eps)
        self.mlp = GatedMlp(drafter.mlp, size)

    @staticmethod
    def make_attention(drafter: Drafter, layer: int) -> nn.Module:
        return SelfAttention(drafter, layer)

    def attention_inputs(self, _embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads, and what the residual carries."""
        return self.input_layernorm(hidden), hidden

    def forward(self, embeds: Tensor, hidden: Tensor, *, rotation: Rotation, step: DraftStep) -> Tensor:
        inputs, residual = self.attention_inputs(embeds, hidden)
        if step.wanted is not None:
            residual = residual[step.wanted]
        hidden = residual + self.self_attn(inputs, rotation, step)
        outputs: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return outputs
