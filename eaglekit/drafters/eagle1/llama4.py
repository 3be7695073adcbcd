"""EAGLE-1 as Meta trained it for Llama 4: whole Llama 4 layers, and the target's image embeddings."""

from dataclasses import dataclass
from typing import Self

from eaglekit.drafters.eagle1.config import Eagle1, read_fc_bias
from eaglekit.drafters.spec.drafter import Drafter, Spelling
from eaglekit.drafters.spec.stored import Stored
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern


def _temperature(config: Fields) -> tuple[float, float] | None:
    period = config.positive("floor_scale") or 8192.0
    rate = config.number("attn_scale")
    if not config.values.get("attn_temperature_tuning", True):
        return None
    return period, 0.1 if rate is None else rate


@dataclass(frozen=True, kw_only=True)
class Llama4Eagle(Eagle1):
    name = "llama4-eagle"
    title = "Llama 4 EAGLE"
    keeps_head = True
    interleaves_rotation = True
    takes_image_embeddings = True

    first_input_norm: bool = True
    final_norm: bool = True
    norm_output: bool = True

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        return stored.conventions.method == cls.name and super().fits(stored)

    @classmethod
    def read(cls, stored: Stored) -> Self:
        return cls(fc_bias=read_fc_bias(stored))

    @classmethod
    def read_patterns(cls, config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
        """With transformers' defaults. Despite its name, a 1 in `no_rope_layers` marks a layer that rotates."""
        interval = config.size("no_rope_layer_interval") or 4
        by_interval = [(layer + 1) % interval for layer in range(num_layers)]
        rotates = [*config.integers("no_rope_layers"), *by_interval][:num_layers]
        chunk = config.size("attention_chunk_size") if "attention_chunk_size" in config else 8192
        rotating = AttentionPattern(chunk=chunk, unit_qk=config.flag("use_qk_norm") is not False)
        plain = AttentionPattern(rotates=False, temperature=_temperature(config))
        return tuple(rotating if mark else plain for mark in rotates)

    def architecture(self, drafter: Drafter) -> str:
        return "EagleLlama4ForCausalLM"

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        patterns = drafter.attention.patterns
        rotating = next((pattern for pattern in patterns if pattern.rotates), AttentionPattern())
        temperature = next((pattern.temperature for pattern in patterns if pattern.temperature), None)
        fields = super().config_fields(drafter, spelling) | {
            "model_type": "llama4_text",
            "intermediate_size_mlp": drafter.mlp.intermediate_size,
            "draft_vocab_size": drafter.draft_vocab_size,
            "no_rope_layers": [int(pattern.rotates) for pattern in patterns],
            "moe_layers": [],
            "interleave_moe_layer_step": 0,
            "yoco_global_kv_layer": None,
            "yoco_local_kv_layer": None,
            "attention_chunk_size": rotating.chunk,
            "use_qk_norm": rotating.unit_qk,
            "attn_temperature_tuning": temperature is not None,
        }
        if temperature:
            fields["floor_scale"] = int(temperature[0])
            fields["attn_scale"] = temperature[1]
        return fields

    def stored_names(self, name: str, drafter: Drafter, spelling: Spelling) -> list[str]:
        return [name.replace(".mlp.", ".feed_forward.")]

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        return {"Llama 4 layers": layout is not None}
