"""Gemma 4's assistant: an MTP drafter in files of its own. It has only queries, and attends to the target's keys."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.drafters.spec.target import Target, open_model
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io.source import ModelName, open_source
from eaglekit.io.tensors import Tensor

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_PERIOD = 6  # where a config lists no kinds, one layer in so many has full attention, and so has the last
_MAKES_KEYS = re.compile(r"layers\.(?P<layer>\d+)\.(input_layernorm|self_attn\.(k_proj|v_proj|k_norm))\.")
_LAYER_PARTS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.down_proj", "input_layernorm")


def _layer_kinds(model: Target) -> tuple[str, ...]:
    is_full = [(layer + 1) % _PERIOD == 0 or layer + 1 == model.num_layers for layer in range(model.num_layers)]
    return model.text.texts("layer_types") or tuple("full_attention" if so else "sliding_attention" for so in is_full)


def lending_layers(target: Target) -> dict[str, int]:
    """By kind, the target's last layer that computes keys and values. Empty for any other family."""
    if not target.model_type.startswith("gemma4"):
        return {}
    own = target.num_layers - (target.text.integer("num_kv_shared_layers") or 0)
    return {kind: layer for layer, kind in enumerate(_layer_kinds(target)[:own])}


def lent_tensors(target: Target) -> dict[str, Tensor]:
    """Those that make the keys and values of these layers from their inputs."""
    layers = lending_layers(target).values()
    found = {name: _MAKES_KEYS.search(name) for name in (target.tensors() if layers else ())}
    names = [name for name, match in found.items() if match and int(match["layer"]) in layers]
    return {name: target.tensors()[name] for name in names if not re.search("vision|audio", name)}


def assistant_layer_ids(target: Target) -> tuple[int, ...]:
    return (FINAL, *lending_layers(target).values())


@dataclass(frozen=True, slots=True)
class Assistant:
    name: ClassVar[str] = "mtp-gemma4"
    title: ClassVar[str] = "Gemma 4 assistant"

    model: Target


def find_assistant(name: ModelName) -> Assistant | None:
    with suppress(EaglekitError):  # what is wrong with a drafter is said when it is read as one
        model = open_model(*open_source(name), None)
        return Assistant(model) if model.family in _MODEL_TYPES else None
    return None


def _key_shapes(model: Target) -> dict[str, object]:
    """As its config states them; both sides fall back to the same defaults."""
    fields = {key: model.text.values.get(key) for key in ("num_key_value_heads", "head_dim", "sliding_window")}
    return {key: value for key, value in fields.items() if value is not None}


def _misfit(model: Target, target: Target) -> str | None:
    if not lending_layers(target):
        return f"is for Gemma 4, not for a {target.model_type} model"
    if (width := model.config.size("backbone_hidden_size")) != target.hidden_size:
        return f"is for a model of width {width}, not {target.hidden_size}"
    if model.vocab_size != target.vocab_size:
        return f"has {model.vocab_size} tokens, and the target {target.vocab_size}"
    if lacking := set(_layer_kinds(model)) - lending_layers(target).keys():
        return f"reads keys of {listing(sorted(lacking))} layers, which the target lacks"
    ours, theirs = _key_shapes(model), _key_shapes(target)
    differing = [key for key in ours if ours[key] != theirs.get(key, ours[key])]
    return f"reads keys of another {listing(differing)} than the target's" if differing else None


def check_assistant(assistant: Assistant, target: Target | None) -> list[Finding]:
    model = assistant.model
    if target and (misfit := _misfit(model, target)):
        return [Finding(Code.WRONG_TARGET, f"{model.name} {misfit}.", fix="Take the assistant of this very model.")]
    needed = ["pre_projection", "post_projection", "model.embed_tokens", "model.norm"]
    needed += [f"model.layers.{layer}.{part}" for layer in range(model.num_layers) for part in _LAYER_PARTS]
    if model.config.flag("use_ordered_embeddings"):
        needed += ["masked_embedding.centroids", "masked_embedding.token_ordering"]
    absent = [part for part in needed if not any(name.startswith(part) for name in model.tensors())]
    return [Finding(Code.TENSOR_MISSING, f"{model.name} lacks {listing(absent)}.")] if absent else []
