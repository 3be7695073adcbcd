"""The parts of a drafter's layer, with their config fields and weights: grouped-query attention and a gated MLP."""

import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from eaglekit.drafters.spec.stored import FROM_DEFAULT, Stored
from eaglekit.drafters.spec.weights import Weight, linear, norm
from eaglekit.io.tensors import Tensor, take_rows
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.nn.rope import Rope, read_rope, rope_fields

QKV_MODULES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUTPUT_MODULE = "self_attn.o_proj"
_BY_ROTATED_CHANNEL = re.compile(r"\.self_attn\.[qk]_(proj|norm)\.(weight|bias)$")


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupedQueryAttention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    patterns: tuple[AttentionPattern, ...]  # one for each layer
    qk_norm: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    rope_interleave: bool = False  # RoPE turns neighbouring channels together

    usual_interleave: ClassVar[bool] = False  # what every engine takes

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def windows(self) -> list[int | None]:
        return [pattern.window for pattern in self.patterns]

    def weights(self, *, inputs: int, hidden_size: int) -> list[Weight]:
        query_size = self.num_heads * self.head_dim
        qkv_bias = "qkv_bias" if self.qkv_bias else None
        o_bias = "o_bias" if self.o_bias else None
        weights = []
        for module, outputs in zip(QKV_MODULES, (query_size, self.kv_size, self.kv_size), strict=True):
            weights += linear(module, inputs=inputs, outputs=outputs, bias=qkv_bias)
        weights += linear(OUTPUT_MODULE, inputs=query_size, outputs=hidden_size, bias=o_bias)
        if self.qk_norm:
            weights += [norm("self_attn.q_norm", self.head_dim), norm("self_attn.k_norm", self.head_dim)]
        return weights

    def with_usual_pairs(self, name: str, tensor: Tensor) -> Tensor:
        """One of its weights, reordered from adjacent pairs. The rows that rotate are the first of each head."""
        if not _BY_ROTATED_CHANNEL.search(name):
            return tensor
        rotated = int(self.head_dim * self.rope.partial)
        rows = np.arange(tensor.rows).reshape(-1, self.head_dim)
        rows[:, :rotated] = np.concatenate([rows[:, :rotated:2], rows[:, 1:rotated:2]], axis=1)
        return take_rows(tensor, rows.reshape(-1))

    def values(self) -> dict[str, Any]:
        """Under the names that reports use."""
        return {
            "heads": self.num_heads,
            "kv_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "qk_norm": self.qk_norm,
        }

    def model_type(self, hidden_size: int) -> str:
        """transformers' Llama config refuses a size that the heads do not divide. Mistral's is otherwise the same."""
        if self.qk_norm:
            return "qwen3"
        return "mistral" if hidden_size % self.num_heads else "llama"

    def config_fields(self, hidden_size: int) -> Json:
        fields: Json = {
            "model_type": self.model_type(hidden_size),
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "attention_bias": self.qkv_bias and self.o_bias,
            **rope_fields(self.rope),
        }
        if fields["model_type"] == "mistral":
            fields["sliding_window"] = None  # its default is a window
        if any(self.windows):
            fields["sliding_window"] = next(filter(None, self.windows))
            fields["use_sliding_window"] = True
            fields["layer_types"] = ["sliding_attention" if window else "full_attention" for window in self.windows]
        return fields


def read_trained_rope(stored: Stored, context_length: int) -> Rope:
    nested_theta = stored.config.section("rope_parameters").positive("rope_theta")
    rope, is_stated = read_rope(stored.config, context_length, nested_theta or stored.conventions.rope_theta)
    stored.sources["rope"] = "config fields rope_*" if is_stated or nested_theta else FROM_DEFAULT
    if rope.kind in stored.conventions.default_theta_under:
        stored.sources["rope"] = f"config fields rope_*, whose base the trainer ignores under {rope.kind} scaling"
        return replace(rope, theta=stored.conventions.rope_theta)
    return rope


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    intermediate_size: int
    activation: str = "silu"
    mlp_bias: bool = False

    def weights(self, hidden_size: int) -> list[Weight]:
        bias = "mlp_bias" if self.mlp_bias else None
        return [
            *linear("mlp.gate_proj", inputs=hidden_size, outputs=self.intermediate_size, bias=bias),
            *linear("mlp.up_proj", inputs=hidden_size, outputs=self.intermediate_size, bias=bias),
            *linear("mlp.down_proj", inputs=self.intermediate_size, outputs=hidden_size, bias=bias),
        ]

    def values(self) -> dict[str, Any]:
        """Under the names that reports use."""
        return {"intermediate": self.intermediate_size, "activation": self.activation}

    def config_fields(self) -> Json:
        return {"intermediate_size": self.intermediate_size, "hidden_act": self.activation, "mlp_bias": self.mlp_bias}


def read_mlp(stored: Stored) -> Mlp:
    config = stored.config
    size_key = "intermediate_size_mlp" if "intermediate_size_mlp" in config else "intermediate_size"
    return Mlp(
        intermediate_size=stored.size("intermediate", size_key, seen=stored.axis("layers.0.mlp.up_proj.weight", 0)),
        activation=stored.choose("activation", key="hidden_act", stated=config.text("hidden_act"), default="silu"),
        mlp_bias=stored.has_bias("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    )
