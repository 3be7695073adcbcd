"""EAGLE-3: fc joins several of the target's inner states, and the first layer reads the embedding beside them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from eaglekit.drafters.spec.aux_layers import read_aux_layers, read_fc_inputs
from eaglekit.drafters.spec.drafter import Drafter, Method, Sizes, Spelling, fc_columns
from eaglekit.drafters.spec.stored import FROM_DEFAULT, Stored
from eaglekit.drafters.spec.weights import HEAD, Weight, linear, norm
from eaglekit.io.tensors import Tensor, take_rows
from eaglekit.io.text import Json

_FC_NORM_ALIASES = {0: ("aux_norm_low",), 1: ("aux_norm_mid",), 2: ("aux_norm_high",)}


def _uses_aux_layers(stored: Stored) -> bool:
    return stored.config.section("eagle_config").flag("use_aux_hidden_state") is not False


def _choose_later_norms(stored: Stored) -> None:
    """A layer after the first may hold two norms under either name, and applies only one."""
    for layer in range(1, stored.num_layers):
        input_norm = f"layers.{layer}.input_layernorm.weight"
        hidden_norm = f"layers.{layer}.hidden_norm.weight"
        if hidden_norm not in stored.tensors:
            continue
        reason = "a later layer applies only one norm before attention"
        if input_norm not in stored.tensors or stored.conventions.later_input_norm == "hidden_norm":
            stored.drop(input_norm, reason)
            stored.rename(hidden_norm, input_norm)
        else:
            stored.drop(hidden_norm, reason)


def _read_last_norms(stored: Stored) -> tuple[bool, bool]:
    """`final_norm` and `norm_output`."""
    nested = stored.config.section("eagle_config")
    stated = nested.flag("return_hidden_post_norm") or stored.config.flag("norm_output")
    norm_output = stored.choose("norm_output", key="norm_output", stated=stated, default=False)
    final_norm = nested.flag("use_last_layernorm") is not False
    if stored.conventions.norm_output_is_final_norm:
        final_norm = final_norm and stated is not False
        norm_output = False
    if not final_norm:
        stored.drop("norm.weight", "unused, since the norm before the head is switched off")
    return final_norm, norm_output


def _read_norm_before_fc(stored: Stored) -> bool:
    key = "norm_before_fc"
    nested = stored.config.section("eagle_config")
    stated = nested.flag(key) if key in nested else stored.config.flag(key)
    return stored.switch(key, key=key, stated=stated, tensor="input_norm.weight")


def _read_fc_norm(stored: Stored) -> bool:
    stated = stored.config.flag("use_aux_norm") or stored.config.flag("fc_norm")
    return stored.switch("fc_norm", key="fc_norm", stated=stated, tensor="fc_norm.0.weight")


def _read_norm_before_residual(stored: Stored) -> bool:
    key = "norm_before_residual"
    value = stored.flag(key)
    if stored.conventions.varies_norm_before_residual and stored.sources[key] == FROM_DEFAULT:
        stored.doubts.add(key)
    return value


@dataclass(frozen=True, kw_only=True)
class Eagle3(Method):
    name = "eagle3"
    kind = "eagle3"
    title = "EAGLE-3"

    num_aux_layers: int = 3
    fc_bias: bool = False
    norm_before_residual: bool = False  # the first layer's residual carries the normed state
    norm_before_fc: bool = False  # one norm over all the auxiliary hidden states
    fc_norm: bool = False  # a norm for each of them
    final_norm: bool = True  # before the head
    norm_output: bool = False  # feed back the state after the final norm

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        takes_two_vectors = stored.axis("layers.0.self_attn.q_proj.weight", 1) == 2 * stored.hidden_size
        return takes_two_vectors or "layers.0.hidden_norm.weight" in stored.tensors

    @classmethod
    def read(cls, stored: Stored) -> Self:
        _choose_later_norms(stored)
        final_norm, norm_output = _read_last_norms(stored)
        if _uses_aux_layers(stored):
            aux_layers = read_aux_layers(stored)
            num_aux_layers = read_fc_inputs(stored).count
        else:
            aux_layers, num_aux_layers = (), 0
            stored.sources["taps"] = "config field eagle_config.use_aux_hidden_state"
            stored.drop("fc.weight", "unused, since use_aux_hidden_state is false")
        return cls(
            aux_layers=aux_layers,
            num_aux_layers=num_aux_layers,
            fc_bias="fc.bias" in stored.tensors,
            norm_before_residual=_read_norm_before_residual(stored),
            norm_before_fc=_read_norm_before_fc(stored),
            fc_norm=_read_fc_norm(stored),
            final_norm=final_norm,
            norm_output=norm_output,
        )

    @classmethod
    def read_target_hidden_size(cls, stored: Stored) -> int:
        return read_fc_inputs(stored).size if _uses_aux_layers(stored) else stored.hidden_size

    def _fc_weights(self, sizes: Sizes) -> list[Weight]:
        size = self.num_aux_layers * sizes.target_hidden_size
        weights = linear("fc", inputs=size, outputs=sizes.hidden_size, bias="fc_bias" if self.fc_bias else None)
        if self.norm_before_fc:
            weights.append(norm("input_norm", size, option="norm_before_fc"))
        if self.fc_norm:
            for aux_layer in range(self.num_aux_layers):
                aliases = _FC_NORM_ALIASES.get(aux_layer, ())
                weights.append(
                    norm(f"fc_norm.{aux_layer}", sizes.target_hidden_size, aliases=aliases, option="fc_norm")
                )
        return weights

    def weights(self, sizes: Sizes) -> list[Weight]:
        weights = self._fc_weights(sizes) if self.num_aux_layers else []
        if self.final_norm:
            weights.append(norm("norm", sizes.hidden_size))
        weights.append(norm("layers.0.hidden_norm", sizes.hidden_size))
        weights += [norm(f"layers.{layer}.input_layernorm", sizes.hidden_size) for layer in range(sizes.num_layers)]
        return weights

    def attention_inputs(self, layer: int, hidden_size: int) -> int:
        return hidden_size if layer else 2 * hidden_size

    def with_fc_order(self, weights: Mapping[str, Tensor], order: tuple[int, ...], size: int) -> dict[str, Tensor]:
        """The norms before fc move with its columns."""
        changed = super().with_fc_order(weights, order, size)
        columns = fc_columns(order, size)
        input_norm = weights.get("input_norm.weight")
        if input_norm and input_norm.shape == columns.shape:
            changed["input_norm.weight"] = take_rows(input_norm, columns)
        for aux_layer, block in enumerate(order):
            if its_norm := weights.get(f"fc_norm.{block}.weight"):
                changed[f"fc_norm.{aux_layer}.weight"] = its_norm
        return changed

    def searched_flags(self) -> tuple[str, ...]:
        return ("norm_before_residual", "norm_output") if self.final_norm else ("norm_before_residual",)

    def architecture(self, drafter: Drafter) -> str:
        return "Eagle3Qwen3ForCausalLM" if drafter.attention.qk_norm else "LlamaForCausalLMEagle3"

    @property
    def _stated_flags(self) -> dict[str, bool]:
        """No config has a field for leaving out the final norm."""
        return {name: value for name, value in self.flags.items() if name != "final_norm"}

    def _engine_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        nested: Json = {"use_aux_hidden_state": bool(self.num_aux_layers), "norm_before_fc": self.norm_before_fc}
        fields: Json = {"eagle_config": nested}
        if self.num_aux_layers:
            nested["eagle_aux_hidden_state_layer_ids"] = [*spelling.nested_ids] or [
                aux_layer - 1 for aux_layer in self.aux_layers
            ]
            fields["num_aux_hidden_states"] = self.num_aux_layers
        if HEAD not in drafter.weights:
            fields["draft_vocab_size"] = None  # SGLang shares the target's head on null
        if self.fc_bias:
            fields["bias"] = True
        return fields

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        fields: Json = {"draft_vocab_size": drafter.draft_vocab_size}
        if drafter.target_hidden_size != drafter.hidden_size:
            fields["target_hidden_size"] = drafter.target_hidden_size
        if spelling.layout == "original":
            return fields
        fields |= self._stated_flags
        if self.num_aux_layers:
            fields["eagle_aux_hidden_state_layer_ids"] = list(self.aux_layers)
        if spelling.layout is None:
            fields |= self._engine_fields(drafter, spelling)
        return fields

    def stored_names(self, name: str, drafter: Drafter, spelling: Spelling) -> list[str]:
        if drafter.num_layers == 1 and spelling.layout != "speculators":
            return [name.replace("layers.0.", "midlayer.")]
        if ".input_layernorm." in name and not name.startswith("layers.0."):
            return [name.replace("input_layernorm", later) for later in sorted(spelling.later_norms)]
        return [name]

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        obstacles = {"EAGLE-3 without a final norm": not self.final_norm}
        if layout:
            obstacles["use_aux_hidden_state: false"] = not self.num_aux_layers
        if layout == "speculators":
            obstacles["norm_before_fc together with fc_norm"] = self.norm_before_fc and self.fc_norm
            obstacles["an fc bias"] = self.fc_bias
        if layout == "original":
            obstacles |= self._stated_flags
            obstacles["several layers in EAGLE-3"] = drafter.num_layers > 1
            obstacles["these biases"] = bool(drafter.biases)
        return obstacles
