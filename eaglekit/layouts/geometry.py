"""Build the canonical description from a flat config and canonically named tensors, noting each value's source."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from eaglekit.drafter import EMBEDDING, HEAD, MAP, PROJECTIONS, Attention, Drafter, Kind
from eaglekit.files import limits
from eaglekit.files.fields import Fields
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.layouts.names import Named
from eaglekit.layouts.table import Layout
from eaglekit.rope import Rope, read_rope
from eaglekit.target import Target

T = TypeVar("T")

DEFAULT, TENSORS = "the format's default", "tensor shapes"
# Each field that can hold tap ids: its section, and what turns its ids into boundaries.
_TAP_FIELDS = (
    (None, "eagle_aux_hidden_state_layer_ids", 0),
    (None, "target_layer_ids", 1),
    (None, "aux_hidden_states_layer_ids", 1),
    ("eagle_config", "layer_ids", 0),
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),
)


def sliding_layers(config: Fields, layers: int) -> tuple[Attention, ...]:
    types, window = config.texts("layer_types"), config.integer("sliding_window")
    sliding = [types[layer : layer + 1] == ("sliding_attention",) for layer in range(layers)]
    return tuple(Attention(window if slides and window and window > 0 else None) for slides in sliding)


def llama4_layers(config: Fields, layers: int) -> tuple[Attention, ...]:
    """With transformers' defaults. Despite its name, a 1 in `no_rope_layers` marks a layer that rotates."""
    interval = config.size("no_rope_layer_interval") or 4
    marks = (*config.integers("no_rope_layers"), *((layer + 1) % interval for layer in range(layers)))
    chunk = config.size("attention_chunk_size") if "attention_chunk_size" in config else 8192
    rate = config.number("attn_scale")
    tuning = (config.positive("floor_scale") or 8192.0, 0.1 if rate is None else rate)
    rotating = Attention(chunk=chunk, unit_qk=config.flag("use_qk_norm") is not False)
    plain = Attention(rotates=False, temperature=tuning if config.values.get("attn_temperature_tuning", 1) else None)
    return tuple(rotating if mark else plain for mark in marks[:layers])


@dataclass(slots=True)
class Describer:
    layout: Layout
    config: Fields
    named: Named
    target: Target | None
    sources: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    taps_disagree: bool = False

    def _size(self, name: str, axis: int) -> int | None:
        tensor = self.named.tensors.get(name)
        return tensor.shape[axis] or None if tensor and len(tensor.shape) > axis else None

    def _choose(self, name: str, key: str, stated: T | None, seen: T | None = None, default: T | None = None) -> T:
        """The config's value, else the tensors', else the format's default."""
        for value, source in ((stated, f"config field {key}"), (seen, TENSORS), (default, DEFAULT)):
            if value is not None:
                self.sources[name] = source
                return value
        raise self.config.missing(key)

    def _count(self, name: str, key: str, seen: int | None = None, default: int | None = None) -> int:
        return self._choose(name, key, self.config.size(key), seen, default)

    def _switch(self, name: str, key: str, stated: bool | None, tensor: str) -> bool:
        """A trainer saves no tensor that it does not use, so a tensor outweighs a flag that is off."""
        present = tensor in self.named.tensors
        if present and stated is False:
            message = f"{key} is false, but the checkpoint holds {self.named.stored[tensor]}, so it is read as true."
            self.findings.append(Finding(Code.CONFIG_CONTRADICTED, message, "warning", "true", "false"))
        self.sources[name] = f"config field {key}" if stated == present or stated else TENSORS
        return present or bool(stated)

    def _kind(self, width: int) -> Kind:
        inputs = self._size("layers.0.self_attn.q_proj.weight", 1)
        self.sources["kind"] = TENSORS
        if "layers.0.hidden_norm.weight" in self.named.tensors or inputs == 2 * width:
            return "eagle3"
        if "fc.weight" in self.named.tensors or (inputs and self._layers() <= 2 and HEAD not in self.named.tensors):
            return "eagle"
        raise EaglekitError(
            Code.UNSUPPORTED,
            "This checkpoint is not an EAGLE drafter: it has neither EAGLE-3's hidden_norm nor EAGLE-1's fc.weight.",
            "Check that the drafter and the target are not swapped.",
        )

    def _layers(self) -> int:
        found = (re.match(r"layers\.(\d{1,4})\.", name, re.ASCII) for name in self.named.tensors)
        indices = {int(match[1]) for match in found if match}
        self.sources["layers"] = TENSORS
        return max(
            1, next(index for index in range(limits.LAYERS + 1) if index not in indices or index == limits.LAYERS)
        )

    def _heads(self, width: int) -> dict[str, Any]:
        heads = self._count("heads", "num_attention_heads")
        queries = self._size("layers.0.self_attn.q_proj.weight", 0)
        agreed = queries and queries == self._size("layers.0.self_attn.o_proj.weight", 1) and not queries % heads
        head_dim = self._count("head_dim", "head_dim", (queries or 0) // heads if agreed else None, width // heads or 1)
        keys = (self._size("layers.0.self_attn.k_proj.weight", 0) or 0) // head_dim
        kv_heads = self._count("kv_heads", "num_key_value_heads", keys or None, heads)
        if heads % kv_heads:
            raise EaglekitError(
                Code.BAD_FILE, f"{kv_heads} kv heads do not divide {heads} heads.", "Correct num_key_value_heads."
            )
        return {"heads": heads, "head_dim": head_dim, "kv_heads": kv_heads}

    def _stated_taps(self) -> tuple[int, ...]:
        found: dict[str, tuple[int, ...]] = {}
        for section, key, shift in _TAP_FIELDS[:: -1 if self.layout.nested_taps_first else 1]:
            home = self.config.section(section) if section else self.config
            if ids := home.integers(key):
                found[home.prefix + key] = tuple(sorted(index + shift for index in ids))
        if not found:
            return ()
        key, taps = next(iter(found.items()))
        self.sources["taps"] = f"config field {key}"
        if len(set(found.values())) > 1:
            self.taps_disagree = True
            readings = "; ".join(f"{name} means {list(ids)}" for name, ids in found.items())
            message = f"The config's tap ids disagree as boundaries: {readings}. The first is used."
            self.findings.append(Finding(Code.CONFIG_CONTRADICTED, message, "warning"))
        return taps

    def _features(self, width: int) -> dict[str, Any]:
        """What EAGLE-3 reads of the target."""
        if self.config.section("eagle_config").flag("use_aux_hidden_state") is False:
            self.sources["taps"] = "config field eagle_config.use_aux_hidden_state"
            self.named.drop("fc.weight", "unused, since use_aux_hidden_state is false")
            return {"target_width": width}
        taps, inputs = self._stated_taps(), self._size("fc.weight", 1)
        count = len(taps) or self.config.size("num_aux_hidden_states", limits.LAYERS) or 3
        seen = None
        if inputs and not inputs % count and (inputs % width or (self.target and inputs == count * self.target.width)):
            seen = inputs // count if self.target is None or inputs == count * self.target.width else None
        target_width = self._count("target_width", "target_hidden_size", seen, width)
        if inputs and not inputs % target_width and inputs // target_width <= limits.LAYERS:
            count = inputs // target_width
        self.sources["tap_count"] = TENSORS
        return {"target_width": target_width, "tap_count": count, "taps": taps}

    def _eagle3(self, width: int, layers: int) -> dict[str, Any]:
        config, nested = self.config, self.config.section("eagle_config")
        for layer in range(1, layers):
            names = [f"layers.{layer}.{norm}.weight" for norm in ("input_layernorm", "hidden_norm")]
            if names[1] in self.named.tensors:
                used = names[0] not in self.named.tensors or self.layout.later_input_norm == "hidden_norm"
                self.named.drop(names[not used], "a later layer applies only one norm before attention")
                if used:
                    self.named.rename(names[1], names[0])
        before_fc = nested.flag("norm_before_fc") if "norm_before_fc" in nested else config.flag("norm_before_fc")
        output = config.flag("norm_output") or nested.flag("return_hidden_post_norm") or config.flag("norm_output")
        final_norm = not (self.layout.specforge and output is False) and nested.flag("use_last_layernorm") is not False
        if not final_norm:
            self.named.drop("norm.weight", "unused, since the norm before the head is switched off")
        each = config.flag("use_aux_norm") or config.flag("fc_norm")
        key = "norm_before_residual"
        return self._features(width) | {
            "final_norm": final_norm,
            "norm_before_fc": self._switch("norm_before_fc", "norm_before_fc", before_fc, "input_norm.weight"),
            "fc_norm": self._switch("fc_norm", "fc_norm", each, "fc_norm.0.weight"),
            "norm_output": self._choose("norm_output", "norm_output", output, default=False)
            and not self.layout.specforge,
            key: self._choose(key, key, config.flag(key), default=False),
        }

    def _eagle1(self) -> dict[str, Any]:
        config, first = self.config, "layers.0.input_layernorm.weight"
        if self.layout.name == "llama4":
            return dict.fromkeys(("llama4", "first_input_norm", "final_norm", "norm_output"), True)
        if self.layout.name == "vllm-wrapper":
            kept = {
                first: config.flag("skip_prenorm") is False,
                "norm.weight": config.flag("skip_output_norm") is False,
            }
            for name in (name for name, used in kept.items() if not used):
                self.named.drop(name, "the wrapper skips this norm")
            return {
                "first_input_norm": kept[first],
                "final_norm": kept["norm.weight"],
                "norm_output": kept["norm.weight"],
            }
        norms = {"embedding_norm": "embedding_norm.weight", "first_input_norm": first, "final_norm": "norm.weight"}
        return {
            option: self._switch(option, "layernorms", config.flag("layernorms"), name)
            for option, name in norms.items()
            if self.layout.eagle1_norms
        }

    def _biases(self, kind: Kind) -> frozenset[str]:
        tensors = self.named.tensors
        found = {
            group
            for group, modules in PROJECTIONS.items()
            if any(f"layers.0.{module}.bias" in tensors for module in modules)
        }
        # Engines read `bias` as the attention's, so it promises fc.bias only where no o_proj.bias explains it.
        promised = kind == "eagle" and self.config.flag(self.layout.fc_bias_field) and "o" not in found
        found |= {"fc"} if promised or "fc.bias" in tensors else set()
        found |= {"qkv"} if kind == "eagle" and self.config.flag("qkv_bias") else set()
        self.sources["biases"] = TENSORS
        return frozenset(found)

    def _rope(self, context: int) -> Rope:
        # Trainers other than speculators assume 10000 whatever `model_type` says.
        default = 500000.0 if self.layout.name == "llama4" else 10000.0
        inner_theta = self.config.section("rope_parameters").positive("rope_theta")
        rope, stated = read_rope(self.config, context, inner_theta or default)
        self.sources["rope"] = "config fields rope_*" if stated or inner_theta else DEFAULT
        return rope

    def describe(self) -> Drafter:
        config = self.config
        width = self._count("width", "hidden_size", self._size("layers.0.post_attention_layernorm.weight", 0))
        kind, layers = self._kind(width), self._layers()
        options = self._eagle3(width, layers) if kind == "eagle3" else self._eagle1()
        options.setdefault("target_width", width)
        if options.get("llama4"):
            attention = llama4_layers(config, layers)
        else:
            attention = (Attention(),) * layers if self.layout.specforge else sliding_layers(config, layers)
        self.sources["attention"] = "config field layer_types" if set(attention) != {Attention()} else DEFAULT
        seen = self._size(EMBEDDING, 0) or self._size("t2d", 0)
        vocabulary = self._count("vocabulary", "vocab_size", seen, self.target.vocabulary if self.target else None)
        rows = self._size(HEAD, 0) or self._size(MAP, 0)
        inner = "intermediate_size_mlp" if "intermediate_size_mlp" in config else "intermediate_size"
        length = "max_sequence_length" if "max_position_embeddings" not in config else "max_position_embeddings"
        context = self._count("context", length, default=2048)
        return Drafter(
            kind=kind,
            width=width,
            **self._heads(width),
            intermediate=self._count("intermediate", inner, self._size("layers.0.mlp.up_proj.weight", 0)),
            attention=attention,
            vocabulary=vocabulary,
            draft_vocabulary=self._count("draft_vocabulary", "draft_vocab_size", rows, vocabulary)
            if kind == "eagle3" or rows
            else vocabulary,
            context=context,
            eps=self._choose("eps", "rms_norm_eps", config.positive("rms_norm_eps"), default=1e-6),
            rope=self._rope(context),
            activation=self._choose("activation", "hidden_act", config.text("hidden_act"), default="silu"),
            biases=self._biases(kind),
            qk_norm=self._switch("qk_norm", "", None, "layers.0.self_attn.q_norm.weight"),
            logit_scale=self._choose("logit_scale", "logit_scale", config.positive("logit_scale"), default=1.0),
            sources=self.sources,
            **options,
        )
