"""What is known of a target from its config and tensor headers."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from eaglekit.drafters.spec.config_classes import config_class
from eaglekit.findings import Code, EaglekitError, naming
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import MODELOPT_FILE, optional_object, read_weights, weight_files, weights_entry
from eaglekit.io.quantization.config import Quantization, read_quantization
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.source import Source, open_source, subfolder_remedy
from eaglekit.io.tensors import Equality, Tensor, compare, computed, with_rows
from eaglekit.io.text import Json, read_object
from eaglekit.sampling import generation_defaults

ADAPTER_CONFIG = "adapter_config.json"
GENERATION = "generation_config.json"

VocabWeight = Literal["embedding", "head"]

_VOCAB_WEIGHTS: dict[VocabWeight, re.Pattern[str]] = {
    "embedding": re.compile(r"(^|\.)(embed(_tokens|_in)?|wte|(tok_|word_)?embeddings?)\.(weight|embedding)$"),
    "head": re.compile(r"(^|\.)(lm_head|head|embed_out|unembed)\.weight$|^output\.weight$"),
}
_IN_A_LAYER = re.compile(r"(^|\.)(\d+|mtp\w*)\.")  # as an MTP head's own tables are
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_REQUIRED = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("num_key_value_heads", "head_dim")
_OTHER_SIZES = ("intermediate_size", "max_position_embeddings", "num_experts", "num_experts_per_tok")


def weight_count(tensor: Tensor) -> int:
    """Packed integers are taken to hold 4-bit weights."""
    return math.prod(tensor.shape) * {"I32": 8, "U8": 2}.get(tensor.dtype, 1)


@dataclass(frozen=True, slots=True)
class Adapter:
    """A PEFT adapter. An engine is given its base model, and the adapter beside that."""

    base: str
    rank: int
    source: Source | None = None  # None in a trace


@dataclass(frozen=True, slots=True)
class Target:
    """Geometry is the language model's, also inside a multimodal target. With an adapter, all but the name is the base
    model's: engines share its embedding and LM head with a drafter."""

    name: str
    config: Fields
    text: Fields
    model_type: str
    num_layers: int
    hidden_size: int
    vocab_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int | None
    quantization: Quantization | None
    tensors: Callable[[], Mapping[str, Tensor]]  # headers are read on first use; empty for a bare config
    source: Source | None = None
    adapter: Adapter | None = None
    recorded_revision: str | None = None  # of one that is known only from a trace
    recorded_defaults: Json | None = None  # the same
    bare: bool = False  # only a config was given, whatever lies beside it
    idle_overrides: frozenset[str] = frozenset()  # the keys of those that only repeat what its files say
    _compared: dict[tuple[Tensor, VocabWeight, bool], Equality] = field(default_factory=dict, compare=False, repr=False)

    def weight_files(self) -> list[str]:
        """Those that the engines load. transformers is shown no others."""
        return weight_files(self.source) if self.source and not self.bare else []

    def weight_index(self) -> str | None:
        entry = weights_entry(self.source) if self.source else None
        return entry if entry and entry.endswith(".json") else None

    def parameter_count(self) -> int:
        return sum(map(weight_count, self.tensors().values()))

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def family(self) -> str:
        """The outer model's type, by which engines choose their class for it."""
        return self.config.text("model_type") or self.model_type

    @property
    def revision(self) -> str | None:
        source = self.adapter.source if self.adapter else self.source
        return source.revision if source else self.recorded_revision

    @property
    def pinned_name(self) -> str:
        """As a command takes it."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def multimodal(self) -> bool:
        return bool(self.config.values.get("vision_config") or self.config.values.get("vq_config"))

    @property
    def has_experts(self) -> bool:
        return any(self.text.values.get(key) for key in EXPERT_COUNTS)

    @property
    def dtype(self) -> str | None:
        stated = (fields.text(key) for fields in (self.config, self.text) for key in ("dtype", "torch_dtype"))
        return next(filter(None, stated), None)

    @property
    def cache_dtype(self) -> str | None:
        """The type of KV cache that its quantization config declares."""
        return self.quantization.cache_dtype if self.quantization else None

    def sampling_defaults(self) -> Json | None:
        """Those of its generation config. None if they are not at hand."""
        if not self.source or self.bare:
            return self.recorded_defaults
        return generation_defaults(Fields(optional_object(self.source, GENERATION) or {}, f"{self.name}/{GENERATION}"))

    def token_count(self) -> int | None:
        """The ids that its tokenizer uses; the rest of `vocab_size` is padding. None without a tokenizer.json."""
        if not self.source or "tokenizer.json" not in self.source.files:
            return None
        return _token_count(self.source.fetch("tokenizer.json"))

    @property
    def image_token(self) -> int | None:
        tokens = (self.config.integer(key) for key in ("image_token_index", "image_token_id"))
        return next((token for token in tokens if token is not None), None)

    @property
    def layer_types(self) -> frozenset[str]:
        if stated := self.text.texts("layer_types"):
            return frozenset(stated)
        implied = {"gemma2": "sliding", "gemma3_text": "sliding", "gpt_oss": "sliding", "llama4_text": "chunked"}
        return frozenset({"full_attention", f"{implied.get(self.model_type, 'full')}_attention"})

    @property
    def default_aux_layers(self) -> tuple[int, ...]:
        """Every reader's default. It is distinct and ascending only from 7 layers."""
        return (2, self.num_layers // 2, self.num_layers - 3)

    @property
    def ties_embeddings(self) -> bool:
        for fields in (self.config, self.text):
            if (stated := fields.flag("tie_word_embeddings")) is not None:
                return stated
        defaults = (config_class(each).defaults.get("tie_word_embeddings") for each in (self.family, self.model_type))
        return next((bool(default) for default in defaults if default is not None), False)

    def _whole_table(self, name: str) -> Tensor:
        """Molmo stores its embedding in two parts, which may reach beyond the vocabulary."""
        tensors = self.tensors()
        first, second = tensors[name], tensors.get(name.replace("wte.embedding", "wte.new_embedding"))
        if second is None or second is first or (first.dtype, first.shape[1:]) != (second.dtype, second.shape[1:]):
            return first
        both = (first.rows + second.rows, *first.shape[1:])
        if not first.rows < self.vocab_size <= both[0]:
            return with_rows(first, min(first.rows, self.vocab_size))
        return with_rows(
            computed(first.dtype, both, lambda: np.concatenate([first.array(), second.array()])), self.vocab_size
        )

    def _stored_vocab_weight(self, which: VocabWeight) -> Tensor | None:
        """By its name. Failing that, it is the only table that is not named as the other one."""
        shape = (self.vocab_size, self.hidden_size)
        stored = {name: self._whole_table(name) for name in sorted(self.tensors())}
        tables = {name: tensor for name, tensor in stored.items() if tensor.shape == shape}
        own = [name for name in tables if not _IN_A_LAYER.search(name)]
        if named := next((name for name in own if _VOCAB_WEIGHTS[which].search(name)), None):
            return tables[named]
        others = [name for name in own if not any(pattern.search(name) for pattern in _VOCAB_WEIGHTS.values())]
        return tables[others[0]] if len(others) == 1 else None

    def vocab_weight(self, which: VocabWeight) -> Tensor | None:
        """The embedding, unscaled as engines share it, or the head. None when the weights are not at hand."""
        if which == "embedding" or self.ties_embeddings:
            return self._stored_vocab_weight("embedding")
        is_stated = any("tie_word_embeddings" in fields for fields in (self.config, self.text))
        may_be_tied = not is_stated and not config_class(self.family).defaults  # by code of its own
        return self._stored_vocab_weight("head") or (self._stored_vocab_weight("embedding") if may_be_tied else None)

    def compare_vocab_weight(self, own: Tensor, which: VocabWeight, *, sample: bool) -> Equality | None:
        """Compare a drafter's embedding or head with this one's, padding aside. None when this one's is not at hand."""
        if own.shape[1:] != (self.hidden_size,):
            return "different"
        key = (own, which, sample)
        if key not in self._compared and (theirs := self.vocab_weight(which)):
            rows = min(own.rows, theirs.rows)
            self._compared[key] = compare(with_rows(own, rows), with_rows(theirs, rows), sample=sample)
        return self._compared.get(key)

    def require(self, which: VocabWeight) -> Tensor:
        tensor = self.vocab_weight(which)
        if tensor is None:
            if self.source:
                self.source.raise_if_unlisted()
            raise EaglekitError(
                Code.BAD_FILE,
                f"The target's {which} is needed, but {self.name} has no such tensor of "
                f"{self.vocab_size} x {self.hidden_size}.",
                "Give a target with its weights, not only its config.",
            )
        return tensor


def _text_section(config: Fields) -> Fields:
    """With its sizes under their usual names. A nested one is published without whatever equals its defaults."""
    nested = next((config.section(key) for key in ("text_config", "llm_config") if config.values.get(key)), config)
    is_nested = nested is not config
    implied_type = config_class(config.text("model_type") or "").text_type if is_nested else None
    model_type = nested.text("model_type") or implied_type
    known, values = config_class(model_type or ""), dict(nested.values)
    with_defaults = (*_REQUIRED, *_OPTIONAL, "max_position_embeddings") if is_nested else _OPTIONAL
    for name in (*_REQUIRED, *_OPTIONAL, *_OTHER_SIZES):
        words = (name, *known.words_for(name))
        is_absent = not any(word in nested for word in words)
        source = known.defaults if is_absent and name in with_defaults else nested.values
        if found := [source[word] for word in words if source.get(word) is not None]:
            values[name] = found[0]
    return replace(nested, values=values)


@lru_cache(maxsize=1)
def _token_count(path: Path) -> int:
    stored = Fields(read_object(path, limits.DATA_BYTES), str(path))
    lists = (stored.section("model").values.get("vocab"), stored.values.get("added_tokens"))
    vocabulary, added = (each if isinstance(each, dict | list) else [] for each in lists)
    added_ids = [Fields(token, str(path)).integer("id") or 0 for token in added if isinstance(token, dict)]
    return max(len(vocabulary), max(added_ids, default=-1) + 1)


def _context(text: Fields) -> int | None:
    context = text.size("max_position_embeddings") or text.size("max_sequence_length")
    rope = text.section("rope_scaling") if text.values.get("rope_scaling") else text.section("rope_parameters")
    if context and (rope.text("rope_type") or rope.text("type")) in ("yarn", "linear", "dynamic"):
        trained = rope.size("original_max_position_embeddings") or context
        return min(max(context, int(trained * (rope.positive("factor") or 1))), limits.DIMENSION - 1)
    return context


def _num_layers(text: Fields) -> int:
    """Nemotron-H states only the kind of each layer. LongCat's have two attentions each, which transformers counts."""
    if text.text("model_type") == "longcat_flash" and (count := text.size("num_layers", limits.LAYERS)):
        return count
    if not text.values.get("num_hidden_layers"):
        kinds = text.texts("layers_block_type") or text.texts("layer_types") or text.text("hybrid_override_pattern")
        if 0 < len(kinds or ()) <= limits.LAYERS:
            return len(kinds or ())
    return text.required_size("num_hidden_layers", limits.LAYERS)


def describe_target(
    name: str,
    config: Fields,
    tensors: Callable[[], Mapping[str, Tensor]] = dict,
    *,
    modelopt: Json | None = None,
    source: Source | None = None,
) -> Target:
    text = _text_section(config)
    hidden_size = text.required_size("hidden_size")
    num_heads = text.required_size("num_attention_heads")
    return Target(
        name=name,
        config=config,
        text=text,
        model_type=text.text("model_type") or "",
        num_layers=_num_layers(text),
        hidden_size=hidden_size,
        vocab_size=text.size("vocab_size") or config.required_size("vocab_size"),
        num_heads=num_heads,
        num_kv_heads=text.size("num_key_value_heads") or num_heads,
        head_dim=(text.integer("head_dim") and text.size("head_dim")) or hidden_size // num_heads,  # GLM-5.3 states 0
        context_length=_context(text),
        quantization=read_quantization(config, modelopt) or read_quantization(text, None),
        tensors=tensors,
        source=source,
    )


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Json:
    """Apply vLLM's `--hf-overrides`. RoPE settings reach the language model inside a multimodal target."""
    result = dict(config)
    for key, value in overrides.items():
        if key.startswith("rope_") and isinstance(result.get("text_config"), dict):
            result["text_config"] = overridden(result["text_config"], {key: value})
        elif key.endswith("_config") and isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = overridden(result[key], value)
        elif key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            result |= _rescaled(Fields(result), value)
        else:
            result[key] = value
    return result


def _rescaled(config: Fields, scaling: Json) -> Json:
    """New scaling in both spellings, keeping the base and whatever else is not scaling."""
    stated = {**config.section("rope_parameters").values, **config.section("rope_scaling").values}
    if "full_attention" in stated:  # one RoPE for each kind of layer; the local ones never reach far
        full = _rescaled(Fields({"rope_parameters": stated["full_attention"]}), scaling)["rope_parameters"]
        return {"rope_parameters": {**stated, "full_attention": full}}
    kept = {key: value for key, value in stated.items() if key.startswith(("rope_theta", "mrope_", "partial_"))}
    return {"rope_scaling": kept | scaling, "rope_parameters": kept | scaling}


def _open_adapter(source: Source, overrides: Mapping[str, Any] | None) -> Target:
    config = Fields(read_object(source.fetch(ADAPTER_CONFIG)), f"{source.name}/{ADAPTER_CONFIG}")
    name = config.text("base_model_name_or_path")
    if not name:
        raise EaglekitError(Code.BAD_FILE, f"{config.name} names no base model.", "Set base_model_name_or_path there.")
    if not source.revision and os.path.isdir(beside := os.path.join(source.name, name)):
        name = beside
    elif (revision := config.text("revision")) and not os.path.exists(name):
        name = f"{name}@{revision}"
    with naming(f"The base model of {source.name}"):
        base = open_model(*open_source(name), overrides)
    ranks = config.section("rank_pattern")
    rank = max(config.size("r") or 8, *(ranks.size(module) or 0 for module in ranks.values), 1)
    return replace(base, name=source.name, adapter=Adapter(base.name, rank, source))


def open_target(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Target:
    """Open a folder, a bare config file or a Hub id, reading only its config."""
    source, chosen = open_source(name)
    has_model = "config.json" in source.files and weights_entry(source)
    if ADAPTER_CONFIG in source.files and not has_model and chosen in (None, ADAPTER_CONFIG):
        return _open_adapter(source, overrides)
    return open_model(source, chosen, overrides)


def _is_of_a_table(name: str) -> bool:
    """Its weight, or one of the tensors that a quantized one is stored as."""
    weight = f"{name.rpartition('.')[0]}.weight"
    return any(pattern.search(weight) for pattern in _VOCAB_WEIGHTS.values())


def open_model(source: Source, chosen: str | None, overrides: Mapping[str, Any] | None) -> Target:
    file = chosen if chosen and chosen.endswith(".json") else "config.json"
    if file not in source.files:
        fix = subfolder_remedy(source) or "Give a model in transformers' format."
        raise EaglekitError(Code.BAD_FILE, f"The target {source.name} has no config.json.", fix)
    with naming(source.name):
        stated, overrides = read_object(source.fetch(file)), overrides or {}
        config = Fields(overridden(stated, overrides), f"{source.name}/{file}")
        idle = frozenset(key for key, value in overrides.items() if overridden(stated, {key: value}) == stated)

    @cache
    def tensors() -> Mapping[str, Tensor]:
        stored = read_weights(source, target.weight_files()).tensors
        vocab_weights = {key: value for key, value in stored.items() if _is_of_a_table(key)}
        rest = {key: value for key, value in stored.items() if key not in vocab_weights}
        return rest | fold_quantized(vocab_weights, target.quantization)

    modelopt = optional_object(source, MODELOPT_FILE)
    target = describe_target(source.name, config, tensors, modelopt=modelopt, source=source)
    target = replace(target, bare=file != "config.json", idle_overrides=idle)
    return target
