"""DFlash: one pass drafts a whole block. Its rows are the anchor, which is the newest token, and then mask tokens.

They attend to each other, and to keys and values that every layer makes from the target's hidden states.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from eaglekit.drafters.spec.aux_layers import read_aux_layers, read_fc_inputs, spread_by_layer
from eaglekit.drafters.spec.drafter import Drafter, Method, Sizes, Spelling
from eaglekit.drafters.spec.stored import FROM_DEFAULT, Stored
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import MASK_EMBEDDING, Role, Weight, linear, norm
from eaglekit.findings import Code, Finding
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern, causality_of, read_windows, with_causality

NESTED = "dflash_config"
_ANCHOR_FIELDS = ("sample_from_anchor", "shift_label")
_PAIRING_FIELDS = ("rope_is_neox_style", "is_neox_style")


def own_fields(config: Fields) -> Fields:
    """Trainers put them at the top or under `dflash_config`, which wins."""
    return config.with_values({key: value for key, value in config.section(NESTED).values.items() if value is not None})


def block_windows(config: Fields, num_layers: int, *, takes_use_swa: bool = True) -> tuple[AttentionPattern, ...]:
    """With `use_swa` and no layer marked as sliding, every layer is."""
    nested = config.section(NESTED)
    window = nested.integer("swa_window_size") or config.integer("sliding_window")
    kinds = config.texts("layer_types")
    if takes_use_swa and nested.flag("use_swa") and "sliding_attention" not in kinds:
        kinds = ("sliding_attention",) * num_layers
    return read_windows(Fields({"sliding_window": window, "layer_types": kinds}), num_layers)


def _note_window_edge(stored: Stored) -> None:
    if stored.conventions.windows_start_at_anchor and "sliding_attention" in stored.config.texts("layer_types"):
        message = (
            "In training, every row's window began where the anchor's does. Engines slide it with each row, and so "
            "does eaglekit: past the window's length, a row sees a few of the oldest tokens less."
        )
        stored.findings.append(Finding(Code.WINDOW_EDGE, message, "info"))


@dataclass(frozen=True, kw_only=True)
class DFlash(Method):
    name = "dflash"
    kind = "dflash"
    title = "DFlash"
    default_aux_rule = "spread from 2 to N-2"
    drafts_in_one_pass = True
    class_name: ClassVar[str] = "DFlashDraftModel"

    num_aux_layers: int = 5
    sample_from_anchor: bool = False  # the anchor's row drafts the next token; otherwise each row drafts its own
    adjacent_pairs: bool = False  # RoPE turns neighbouring channels together, not the two halves
    mask_token_id: int | None = None
    block_size: int | None = None  # rows, in training
    target_layers: int | None = None  # of the target that it was trained on

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        has_its_norm = "hidden_norm.weight" in stored.tensors and "layers.0.hidden_norm.weight" not in stored.tensors
        return has_its_norm or NESTED in stored.config

    @classmethod
    def _read_anchor(cls, stored: Stored) -> bool:
        home, key = own_fields(stored.config).first_stated(_ANCHOR_FIELDS)
        default = cls.sample_from_anchor and not stored.conventions.anchor_is_in_doubt
        value = stored.choose("sample_from_anchor", key=key, stated=home.flag(key), default=default)
        is_unstated = stored.sources["sample_from_anchor"] == FROM_DEFAULT
        if is_unstated and cls.sample_from_anchor:  # DSpark is trained both ways
            stored.doubts.add("sample_from_anchor")
        return value

    @classmethod
    def read_options(cls, stored: Stored) -> dict[str, Any]:
        own = own_fields(stored.config)
        pairing, pairing_key = own.first_stated(_PAIRING_FIELDS)
        stored.sources |= {name: f"config field {name}" for name in ("mask_token_id", "block_size")}
        stored.sources["adjacent_pairs"] = f"config field {pairing_key}" if pairing_key else FROM_DEFAULT
        _note_window_edge(stored)
        return {
            "aux_layers": read_aux_layers(stored, of_blocks=True),
            "num_aux_layers": read_fc_inputs(stored, of_blocks=True).count,
            "sample_from_anchor": cls._read_anchor(stored),
            "adjacent_pairs": pairing.flag(pairing_key) is False,
            "mask_token_id": own.integer("mask_token_id"),
            "block_size": own.size("block_size", limits.LAYERS),
            "target_layers": own.size(stored.conventions.target_depth_field),
        }

    @classmethod
    def read(cls, stored: Stored) -> Self:
        return cls(**cls.read_options(stored))

    @classmethod
    def read_target_hidden_size(cls, stored: Stored) -> int:
        return read_fc_inputs(stored, of_blocks=True).size

    @classmethod
    def read_patterns(cls, config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
        home, key = config.first_stated(("is_causal", f"{NESTED}.causal"))
        patterns = block_windows(config, num_layers)
        return with_causality(patterns, bool(home.flag(key)) if key else "sliding")

    def weights(self, sizes: Sizes) -> list[Weight]:
        size = sizes.hidden_size
        return [
            *linear(
                "fc",
                inputs=self.num_aux_layers * sizes.target_hidden_size,
                outputs=size,
                aliases=("context_proj", "encoder.fc"),
            ),
            norm("hidden_norm", size, aliases=("context_norm", "encoder.output_norm_enc")),
            norm("norm", size, aliases=("final_norm",)),
            Weight(MASK_EMBEDDING, (size,), Role.PER_TOKEN, optional=True),
            *(norm(f"layers.{layer}.input_layernorm", size) for layer in range(sizes.num_layers)),
        ]

    @property
    def settings(self) -> dict[str, object]:
        return {"mask_token_id": self.mask_token_id}

    def rows_for(self, k: int) -> int:
        return k + (not self.sample_from_anchor)

    @property
    def trained_k(self) -> int | None:
        return self.block_size and max(1, self.block_size - (not self.sample_from_anchor))

    def default_aux_layers(self, target: Target) -> tuple[int, ...]:
        return spread_by_layer(self.num_aux_layers, target.num_layers)

    def searched_flags(self) -> tuple[str, ...]:
        return ("sample_from_anchor",)

    def architecture(self, drafter: Drafter) -> str:
        return self.class_name

    def stated_fields(self) -> Json:
        """Those that every layout has, in one place or another."""
        fields = {
            "mask_token_id": self.mask_token_id,
            "block_size": self.block_size,
            "sample_from_anchor": self.sample_from_anchor,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def layer_fields(self, drafter: Drafter) -> Json:
        patterns = drafter.attention.patterns
        kinds = ["sliding_attention" if pattern.window else "full_attention" for pattern in patterns]
        fields: Json = {"layer_types": kinds}
        if (causal := causality_of(patterns)) != "sliding":  # which is every reader's default
            fields["is_causal"] = causal
        if self.adjacent_pairs:
            fields |= dict.fromkeys(_PAIRING_FIELDS, False)
        return fields

    def config_fields(self, drafter: Drafter, spelling: Spelling) -> Json:
        fields = self.stated_fields() | {"draft_vocab_size": drafter.draft_vocab_size}
        if drafter.target_hidden_size != drafter.hidden_size:
            fields["target_hidden_size"] = drafter.target_hidden_size
        if spelling.layout == "speculators":
            is_non_causal = causality_of(drafter.attention.patterns) is False
            return fields | {
                "aux_hidden_state_layer_ids": list(self.aux_layers),
                "sliding_window_non_causal": is_non_causal,
            }
        # Some readers look only at the top, and others only under `dflash_config`.
        ids = {"target_layer_ids": [aux_layer - 1 for aux_layer in self.aux_layers]}
        nested = self.stated_fields() | ids
        if (causal := self.layer_fields(drafter).get("is_causal")) is not None:
            nested["causal"] = causal
        if self.target_layers:
            fields["num_target_layers"] = self.target_layers
        if spelling.states_input_ids:
            fields["eagle_aux_hidden_state_layer_ids"] = list(self.aux_layers)
        if spelling.own_head_field:
            fields[spelling.own_head_field] = True
        return fields | ids | {NESTED: nested}

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        if layout != "speculators":
            return super().obstacles(drafter, layout)
        patterns = drafter.attention.patterns
        return {
            "a causal layer without a window": any(not (each.window or each.bidirectional) for each in patterns),
            "RoPE on adjacent pairs": self.adjacent_pairs,
            "a drafter whose block_size is not stated": not self.block_size,
        }
