"""DeepSeek's latent attention. Each head's key and value are expanded from one small vector for the token."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eaglekit.drafters.spec.layer import OUTPUT_MODULE, GroupedQueryAttention, read_trained_rope
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.weights import Weight, linear, norm
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import Tensor, take_rows
from eaglekit.io.text import Json
from eaglekit.nn.patterns import full_attention
from eaglekit.nn.rope import Rope, rope_fields, yarn_gain

LATENT_MODULE = "self_attn.kv_a_proj_with_mqa"
SIZE_FIELDS = ("qk_nope_head_dim", "v_head_dim", "kv_lora_rank")


def latent_scale(query_dim: int, scaling: Fields) -> float:
    """Of the scores. YaRN sharpens them all, beside what it does to the rotation."""
    gain = yarn_gain(scaling.positive("factor") or 1, scaling.number("mscale_all_dim") or 0)
    return float(query_dim**-0.5 * gain**2)


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention(GroupedQueryAttention):
    """Once expanded, it has a kv head for each head. `head_dim` is the part of a head that rotates."""

    qk_nope_head_dim: int  # the part that does not
    v_head_dim: int
    kv_lora_rank: int
    q_lora_rank: int | None
    rope_interleave: bool = True

    usual_interleave = True

    @property
    def query_dim(self) -> int:
        return self.qk_nope_head_dim + self.head_dim

    @property
    def scale(self) -> float:
        return latent_scale(self.query_dim, Fields(self.rope.scaling or {}, prefix="rope_scaling."))

    def _query_weights(self, inputs: int) -> list[Weight]:
        outputs = self.num_heads * self.query_dim
        if not self.q_lora_rank:
            return linear("self_attn.q_proj", inputs=inputs, outputs=outputs)
        return [
            *linear("self_attn.q_a_proj", inputs=inputs, outputs=self.q_lora_rank),
            norm("self_attn.q_a_layernorm", self.q_lora_rank),
            *linear("self_attn.q_b_proj", inputs=self.q_lora_rank, outputs=outputs),
        ]

    def weights(self, *, inputs: int, hidden_size: int) -> list[Weight]:
        expanded = self.num_heads * (self.qk_nope_head_dim + self.v_head_dim)
        return [
            *self._query_weights(inputs),
            *linear(LATENT_MODULE, inputs=inputs, outputs=self.kv_lora_rank + self.head_dim),
            norm("self_attn.kv_a_layernorm", self.kv_lora_rank),
            *linear("self_attn.kv_b_proj", inputs=self.kv_lora_rank, outputs=expanded),
            *linear(OUTPUT_MODULE, inputs=self.num_heads * self.v_head_dim, outputs=hidden_size),
        ]

    def _own_fields(self) -> Json:
        own = {key: getattr(self, key) for key in (*SIZE_FIELDS, "q_lora_rank", "rope_interleave")}
        return {"qk_rope_head_dim": self.head_dim, **own}

    def values(self) -> dict[str, Any]:
        return {"heads": self.num_heads, **self._own_fields(), "attention_scale": round(self.scale, 6)}

    def config_fields(self, hidden_size: int) -> Json:
        """vLLM takes a `deepseek_v3` drafter for an MTP head. `kimi_k2` is the same config under another name."""
        heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), self.num_heads)
        return {"model_type": "kimi_k2", **heads, **self._own_fields(), **rope_fields(self.rope)}

    def with_usual_pairs(self, name: str, tensor: Tensor) -> Tensor:
        """One of its weights, reordered from half-split pairs. The rows that rotate are the last of each head."""
        is_query = name.endswith((".q_proj.weight", ".q_b_proj.weight"))
        if not is_query and not name.endswith(f"{LATENT_MODULE}.weight"):
            return tensor
        rows = np.arange(tensor.rows).reshape(self.num_heads if is_query else 1, -1)
        halves = rows[:, -self.head_dim :].reshape(len(rows), 2, -1)
        rows[:, -self.head_dim :] = halves.transpose(0, 2, 1).reshape(len(rows), -1)
        return take_rows(tensor, rows.reshape(-1))


def _with_deepseeks_defaults(rope: Rope) -> Rope:
    """Its YaRN divides two gains even if only one rate is stated, where transformers' would ignore that one."""
    scaling = Fields(rope.scaling or {}, prefix="rope_scaling.")
    rate, overall = scaling.number("mscale"), scaling.number("mscale_all_dim")
    if rope.kind != "yarn" or bool(rate) == bool(overall):
        return rope
    gain = yarn_gain(scaling.positive("factor") or 1, rate or 1)
    return replace(rope, scaling={**scaling.values, **({"mscale": 1.0} if overall else {"attention_factor": gain})})


def latent_attention(config: Fields, rope: Rope, num_layers: int) -> LatentAttention:
    num_heads = config.required_size("num_attention_heads")
    return LatentAttention(
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=config.required_size("qk_rope_head_dim"),
        rope=_with_deepseeks_defaults(rope),
        patterns=full_attention(num_layers),
        qk_nope_head_dim=config.required_size("qk_nope_head_dim"),
        v_head_dim=config.required_size("v_head_dim"),
        kv_lora_rank=config.required_size("kv_lora_rank"),
        q_lora_rank=config.size("q_lora_rank"),
        rope_interleave=config.flag("rope_interleave") is not False,
    )


def read_latent_attention(stored: Stored, context_length: int) -> LatentAttention:
    config = stored.config
    if "q_lora_rank" not in config:
        config = config.with_values({"q_lora_rank": stored.axis("layers.0.self_attn.q_a_proj.weight", 0)})
    attention = latent_attention(config, read_trained_rope(stored, context_length), stored.num_layers)
    stored.sources |= {key: f"config field {key}" for key in attention.values() if key in stored.config}
    stored.sources["heads"] = "config field num_attention_heads"
    return attention
