"""EAGLE-1, which EAGLE-2 also is: fc joins a token's embedding with the target's final state."""

from dataclasses import dataclass
from typing import Self

from eaglekit.drafters.spec.drafter import Drafter, Method, Sizes, Spelling
from eaglekit.drafters.spec.layer import OUTPUT_MODULE
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.weights import HEAD, Weight, linear, norm
from eaglekit.io.text import Json

_EXTRA_NORMS = {
    "embedding_norm": "embedding_norm.weight",
    "first_input_norm": "layers.0.input_layernorm.weight",
    "final_norm": "norm.weight",
}


def read_fc_bias(stored: Stored) -> bool:
    # Engines read `bias` as the attention's, so it promises fc.bias only where no o_proj.bias explains it.
    promised = stored.config.flag(stored.conventions.fc_bias_field) and not stored.has_bias(OUTPUT_MODULE)
    return bool(promised) or "fc.bias" in stored.tensors


def _read_skippable_norms(stored: Stored) -> dict[str, bool]:
    applied = {
        "first_input_norm": stored.config.flag("skip_prenorm") is False,
        "final_norm": stored.config.flag("skip_output_norm") is False,
    }
    for option, is_applied in applied.items():
        if not is_applied:
            stored.drop(_EXTRA_NORMS[option], "the wrapper skips this norm")
    return applied | {"norm_output": applied["final_norm"]}


def _read_extra_norms(stored: Stored) -> dict[str, bool]:
    stated = stored.config.flag("layernorms")
    norms = {
        option: stored.switch(option, key="layernorms", stated=stated, tensor=tensor)
        for option, tensor in _EXTRA_NORMS.items()
    }
    return norms | {"norm_output": norms["final_norm"] and stored.conventions.feeds_back_final_norm}


@dataclass(frozen=True, kw_only=True)
class Eagle1(Method):
    """The original has none of these norms; some trainers add them."""

    name = "eagle"
    kind = "eagle"
    title = "EAGLE-1/2"
    keeps_head = False
    has_draft_vocabulary = False
    states_qkv_bias = True

    fc_bias: bool = False
    embedding_norm: bool = False  # on the embedding, before fc
    first_input_norm: bool = False  # the first layer keeps its input norm
    final_norm: bool = False  # before the head
    norm_output: bool = False  # feed back the state after the final norm

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        if "fc.weight" in stored.tensors:
            return True
        # Without fc it is still worth naming what is missing, unless these are the layers of a whole model.
        has_layers = stored.axis("layers.0.self_attn.q_proj.weight", 1) is not None
        return has_layers and stored.num_layers <= 2 and HEAD not in stored.tensors

    @classmethod
    def read(cls, stored: Stored) -> Self:
        norms = {}
        if stored.conventions.skippable_norms:
            norms = _read_skippable_norms(stored)
        elif stored.conventions.extra_norms:
            norms = _read_extra_norms(stored)
        return cls(fc_bias=read_fc_bias(stored), **norms)  # type: ignore[arg-type]

    def weights(self, sizes: Sizes) -> list[Weight]:
        size = sizes.hidden_size
        bias = "fc_bias" if self.fc_bias else None
        weights = linear("fc", inputs=size + sizes.target_hidden_size, outputs=size, bias=bias, aliases=("fusion_fc",))
        if self.embedding_norm:
            weights.append(norm("embedding_norm", size, aliases=("embed_layernorm", "embedding_layernorm")))
        if self.final_norm:
            weights.append(norm("norm", size, aliases=("lm_head_layernorm", "pre_lm_head_layernorm")))
        if self.first_input_norm:
            weights.append(norm("layers.0.input_layernorm", size, aliases=("hidden_layernorm",)))
        weights += [norm(f"layers.{layer}.input_layernorm", size) for layer in range(1, sizes.num_layers)]
        return weights

    @property
    def fc_inputs(self) -> int:
        return 2

    def can_fold_fc_bias(self) -> bool:
        return not self.first_input_norm

    def searched_flags(self) -> tuple[str, ...]:
        return ("norm_output",) if self.final_norm else ()

    def architecture(self, drafter: Drafter) -> str:
        return "EagleLlamaForCausalLM"

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        if spelling.layout == "original":
            return {"bias": self.fc_bias, "qkv_bias": drafter.attention.qkv_bias}
        # `bias` is left out: the original code reads it as fc's, the engines as the attention's.
        fields: Json = {}
        if spelling.architectures == ("Qwen2ForCausalLMEagle",):
            fields["model_type"] = "qwen2"
        if drafter.attention.qkv_bias:
            fields["qkv_bias"] = True
        return fields

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        norms = [tensor for option, tensor in _EXTRA_NORMS.items() if getattr(self, option)]
        obstacles = {f"EAGLE-1 with trained norms ({', '.join(norms)}), which it does not apply": bool(norms)}
        if layout:
            obstacles["a token list"] = drafter.has_token_list
        if layout == "speculators":
            obstacles["EAGLE-1 (speculators dropped its eagle type, and no engine loads it)"] = True
        if layout == "original":
            obstacles["norm_output"] = self.norm_output
            obstacles["these biases"] = not drafter.biases <= {"fc_bias", "qkv_bias"}
            obstacles["a head of its own in EAGLE-1"] = HEAD in drafter.weights
        return obstacles
