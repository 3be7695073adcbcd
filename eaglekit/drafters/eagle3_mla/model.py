"""EAGLE-3 with latent attention. Keys and values are expanded, so the caches hold them as they do any others."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaglekit.drafters.eagle3.model import Eagle3Model, JoiningLayer
from eaglekit.drafters.layers import DecoderLayer, Linear, RmsNorm, Rotation
from eaglekit.drafters.proposer import DraftStep
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.latent import LatentAttention


class LatentSelfAttention(nn.Module):
    def __init__(self, drafter: Drafter, layer: int) -> None:
        super().__init__()
        self.block = block = cast("LatentAttention", drafter.attention)
        self.layer = layer
        inputs, eps = drafter.method.attention_inputs(layer, drafter.hidden_size), drafter.rms_norm_eps
        if block.q_lora_rank:
            self.q_a_proj = Linear(inputs, block.q_lora_rank)
            self.q_a_layernorm = RmsNorm(block.q_lora_rank, eps)
            self.q_b_proj = Linear(block.q_lora_rank, block.num_heads * block.query_dim)
        else:
            self.q_proj = Linear(inputs, block.num_heads * block.query_dim)
        self.kv_a_proj_with_mqa = Linear(inputs, block.kv_lora_rank + block.head_dim)
        self.kv_a_layernorm = RmsNorm(block.kv_lora_rank, eps)
        self.kv_b_proj = Linear(block.kv_lora_rank, block.num_heads * (block.qk_nope_head_dim + block.v_head_dim))
        self.o_proj = Linear(block.num_heads * block.v_head_dim, drafter.hidden_size)

    def _queries(self, inputs: Tensor, rotation: Rotation) -> Tensor:
        block = self.block
        flat = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(inputs))) if block.q_lora_rank else self.q_proj(inputs)
        plain, turning = flat.unflatten(-1, (block.num_heads, -1)).split([block.qk_nope_head_dim, block.head_dim], -1)
        return torch.cat([plain, rotation.apply(turning, adjacent_pairs=block.rope_interleave)], dim=-1)

    def _keys_and_values(self, inputs: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        block = self.block
        latent, turning = self.kv_a_proj_with_mqa(inputs).split([block.kv_lora_rank, block.head_dim], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (block.num_heads, -1))
        plain, values = expanded.split([block.qk_nope_head_dim, block.v_head_dim], -1)
        shared = rotation.apply(turning[:, None], adjacent_pairs=block.rope_interleave)
        return torch.cat([plain, shared.expand(-1, block.num_heads, -1)], dim=-1), values

    def forward(self, inputs: Tensor, rotation: Rotation, step: DraftStep) -> Tensor:
        """A cache takes heads of one size, and scales by it. So they are padded, and the queries make up for that."""
        block = self.block
        size = max(block.query_dim, block.v_head_dim)
        keys, values = self._keys_and_values(inputs, rotation)
        if step.wanted is not None:
            inputs = inputs[step.wanted]
            rotation = rotation.select(step.wanted)
        queries = self._queries(inputs, rotation) * (block.scale * size**0.5)
        padded = (functional.pad(heads, (0, size - heads.shape[-1])) for heads in (queries, keys, values))
        outputs: Tensor = self.o_proj(step.attend(self.layer, *padded)[..., : block.v_head_dim].flatten(1))
        return outputs


class _LaterLayer(DecoderLayer):
    make_attention = staticmethod(LatentSelfAttention)


class _FirstLayer(JoiningLayer):
    make_attention = staticmethod(LatentSelfAttention)


class LatentEagle3Model(Eagle3Model):
    def make_layer(self, layer: int) -> nn.Module:
        return _LaterLayer(self.drafter, layer) if layer else _FirstLayer(self.drafter)
