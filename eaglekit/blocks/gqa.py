"""Grouped-query attention, as in Llama and Qwen."""

from dataclasses import dataclass, replace
from typing import Any

from eaglekit.files.text import Json
from eaglekit.findings import Code, EaglekitError
from eaglekit.spec.attention import AttentionPattern, full_attention
from eaglekit.spec.method import Method
from eaglekit.spec.rope import Rope, read_rope, rope_fields
from eaglekit.spec.stored import FROM_DEFAULT, Stored
from eaglekit.spec.weights import Weight, linear, norm

QKV_MODULES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUTPUT_MODULE = "self_attn.o_proj"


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


def _read_head_dim(stored: Stored, num_heads: int) -> int:
    query_size = stored.axis("layers.0.self_attn.q_proj.weight", 0)
    seen = None
    if query_size and query_size == stored.axis("layers.0.self_attn.o_proj.weight", 1) and not query_size % num_heads:
        seen = query_size // num_heads
    return stored.size("head_dim", "head_dim", seen=seen, default=stored.hidden_size // num_heads or 1)


def _read_kv_heads(stored: Stored, num_heads: int, head_dim: int) -> int:
    seen = (stored.axis("layers.0.self_attn.k_proj.weight", 0) or 0) // head_dim
    num_kv_heads = stored.size("kv_heads", "num_key_value_heads", seen=seen or None, default=num_heads)
    if num_heads % num_kv_heads:
        message = f"{num_kv_heads} kv heads do not divide {num_heads} heads."
        raise EaglekitError(Code.BAD_FILE, message, "Correct num_key_value_heads.")
    return num_kv_heads


def read_trained_rope(stored: Stored, context_length: int) -> Rope:
    nested_theta = stored.config.section("rope_parameters").positive("rope_theta")
    rope, is_stated = read_rope(stored.config, context_length, nested_theta or stored.conventions.rope_theta)
    stored.sources["rope"] = "config fields rope_*" if is_stated or nested_theta else FROM_DEFAULT
    if rope.kind in stored.conventions.default_theta_under:
        stored.sources["rope"] = f"config fields rope_*, whose base the trainer ignores under {rope.kind} scaling"
        return replace(rope, theta=stored.conventions.rope_theta)
    return rope


def _read_patterns(stored: Stored, method: Method) -> tuple[AttentionPattern, ...]:
    full = full_attention(stored.num_layers)
    is_read = stored.conventions.applies_windows or method.drafts_blocks
    patterns = method.read_patterns(stored.config, stored.num_layers) if is_read else full
    stored.sources["attention"] = FROM_DEFAULT if patterns == full else "config field layer_types"
    return patterns


def read_attention(stored: Stored, method: Method, context_length: int) -> GroupedQueryAttention:
    num_heads = stored.size("heads", "num_attention_heads")
    head_dim = _read_head_dim(stored, num_heads)
    promises_qkv_bias = method.states_qkv_bias and bool(stored.config.flag("qkv_bias"))
    return GroupedQueryAttention(
        num_heads=num_heads,
        num_kv_heads=_read_kv_heads(stored, num_heads, head_dim),
        head_dim=head_dim,
        rope=read_trained_rope(stored, context_length),
        patterns=_read_patterns(stored, method),
        qk_norm=method.drafts_blocks or "layers.0.self_attn.q_norm.weight" in stored.tensors,
        qkv_bias=promises_qkv_bias or stored.has_bias(*QKV_MODULES),
        o_bias=stored.has_bias(OUTPUT_MODULE),
    )
