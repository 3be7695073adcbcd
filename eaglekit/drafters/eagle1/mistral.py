"""EAGLE-1 as Mistral trains it: whole layers, a final norm, and the target's image embeddings."""

from dataclasses import dataclass, replace
from typing import Self

from eaglekit.drafters.eagle1.config import Eagle1, read_fc_bias
from eaglekit.drafters.spec.drafter import Drafter, Spelling
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern, read_windows

CLASS_NAMES = ("EagleMistralForCausalLM", "MistralForCausalLMEagle")
_SCALING = "llama_4_scaling"
_PERIOD = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class MistralEagle(Eagle1):
    name = "mistral-eagle"
    title = "Mistral EAGLE"
    takes_image_embeddings = True

    first_input_norm: bool = True
    final_norm: bool = True
    norm_output: bool = True

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        is_named = any(name in CLASS_NAMES for name in stored.config.texts("architectures"))
        is_marked = stored.conventions.method == cls.name or (is_named and "norm.weight" in stored.tensors)
        return is_marked and super().fits(stored)

    @classmethod
    def read(cls, stored: Stored) -> Self:
        return cls(fc_bias=read_fc_bias(stored))

    @classmethod
    def read_patterns(cls, config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
        patterns, scaling = read_windows(config, num_layers), config.section(_SCALING)
        if not scaling.number("beta"):
            return patterns
        temperature = (float(scaling.required_size(_PERIOD)), scaling.number("beta") or 0)
        return tuple(replace(pattern, temperature=temperature, counts_from=0) for pattern in patterns)

    def architecture(self, drafter: Drafter) -> str:
        return CLASS_NAMES[0]

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        fields = super().config_fields(drafter, spelling)
        if temperature := drafter.attention.patterns[0].temperature:
            fields[_SCALING] = {_PERIOD: int(temperature[0]), "beta": temperature[1]}
        return fields

    def stored_names(self, name: str, drafter: Drafter, spelling: Spelling) -> list[str]:
        """Beside Mistral's own names, the engines take only those with this prefix."""
        return [name if name == HEAD else f"model.{name}"]

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        return {"Mistral's EAGLE": layout is not None}
