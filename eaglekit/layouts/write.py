"""Spell a drafter in the flat layout that engines load, or in the speculators or original layout."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from eaglekit.drafter import HEAD, MAP, Drafter
from eaglekit.files.dtypes import NAMES
from eaglekit.files.quantized import unfold_quantized
from eaglekit.files.tensors import Tensor, from_array
from eaglekit.files.text import Json
from eaglekit.layouts.names import reorder_pairs
from eaglekit.rope import rope_fields
from eaglekit.target import Target


@dataclass(frozen=True, slots=True)
class Spelling:
    """Where readers of the flat layout disagree."""

    architectures: tuple[str, ...]
    later_norms: frozenset[str] = frozenset({"input_layernorm"})  # names for the norm of EAGLE-3's later layers
    midlayer: bool = True


def _llama4_fields(drafter: Drafter) -> Json:
    rotating = next((layer for layer in drafter.attention if layer.rotates), None)
    tuning = next((layer.temperature for layer in drafter.attention if layer.temperature), None)
    return {
        "model_type": "llama4_text",
        "intermediate_size_mlp": drafter.intermediate,
        "draft_vocab_size": drafter.draft_vocabulary,
        "no_rope_layers": [int(layer.rotates) for layer in drafter.attention],
        "moe_layers": [],
        "interleave_moe_layer_step": 0,
        "yoco_global_kv_layer": None,
        "yoco_local_kv_layer": None,
        "attention_chunk_size": rotating.chunk if rotating else None,
        "use_qk_norm": bool(rotating and rotating.unit_qk),
        "attn_temperature_tuning": bool(tuning),
        **({"floor_scale": int(tuning[0]), "attn_scale": tuning[1]} if tuning else {}),
    }


def _decoder_fields(drafter: Drafter) -> Json:
    # transformers' Llama config refuses a width that the heads do not divide; Mistral's is the same without that.
    model_type = "qwen3" if drafter.qk_norm else "mistral" if drafter.width % drafter.heads else "llama"
    fields: Json = {
        "model_type": model_type,
        "hidden_size": drafter.width,
        "intermediate_size": drafter.intermediate,
        "num_hidden_layers": drafter.layers,
        "num_attention_heads": drafter.heads,
        "num_key_value_heads": drafter.kv_heads,
        "head_dim": drafter.head_dim,
        "hidden_act": drafter.activation,
        "rms_norm_eps": drafter.eps,
        "vocab_size": drafter.vocabulary,
        "max_position_embeddings": drafter.context,
        "attention_bias": {"qkv", "o"} <= drafter.biases,
        "mlp_bias": "mlp" in drafter.biases,
        "tie_word_embeddings": False,
        **rope_fields(drafter.rope),
        **({"sliding_window": None} if model_type == "mistral" else {}),
        **({"logit_scale": drafter.logit_scale} if drafter.logit_scale != 1 else {}),
    }
    if window := next((layer.window for layer in drafter.attention if layer.window), None):
        types = [f"{'sliding' if layer.window else 'full'}_attention" for layer in drafter.attention]
        fields |= {"sliding_window": window, "use_sliding_window": True, "layer_types": types}
    return fields | (_llama4_fields(drafter) if drafter.llama4 else {})


def _eagle3_fields(drafter: Drafter) -> Json:
    names = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    fields: Json = {name: getattr(drafter, name) for name in names}
    fields |= {"eagle_aux_hidden_state_layer_ids": list(drafter.taps)} if drafter.tap_count else {}
    return fields | ({"target_hidden_size": drafter.target_width} if drafter.target_width != drafter.width else {})


def _dtype_fields(drafter: Drafter) -> Json:
    return dict.fromkeys(("dtype", "torch_dtype"), NAMES[drafter.dtype])


def flat_config(drafter: Drafter, spelling: Spelling) -> Json:
    config = {"architectures": list(spelling.architectures), **_decoder_fields(drafter), **_dtype_fields(drafter)}
    if drafter.kind == "eagle":
        # `bias` is left out: the original code reads it as fc's, the engines as the attention's.
        qwen2 = {"model_type": "qwen2"} if spelling.architectures == ("Qwen2ForCausalLMEagle",) else {}
        return config | qwen2 | ({"qkv_bias": True} if "qkv" in drafter.biases else {})
    nested: Json = {"use_aux_hidden_state": bool(drafter.tap_count), "norm_before_fc": drafter.norm_before_fc}
    if drafter.tap_count:
        nested["eagle_aux_hidden_state_layer_ids"] = [tap - 1 for tap in drafter.taps]  # these count layer outputs
        config["num_aux_hidden_states"] = drafter.tap_count
    return config | {
        **_eagle3_fields(drafter),
        "eagle_config": nested,
        "draft_vocab_size": drafter.draft_vocabulary if HEAD in drafter.weights else None,  # SGLang shares on null
        **({"bias": True} if "fc" in drafter.biases else {}),
    }


def stored_names(drafter: Drafter, spelling: Spelling) -> dict[str, list[str]]:
    """The names that each canonical tensor gets in the file."""

    def names(name: str) -> list[str]:
        if drafter.llama4:
            return [name.replace(".mlp.", ".feed_forward.")]
        if drafter.kind == "eagle3" and drafter.layers == 1 and spelling.midlayer:
            return [name.replace("layers.0.", "midlayer.")]
        if drafter.kind == "eagle3" and ".input_layernorm." in name and not name.startswith("layers.0."):
            return [name.replace("input_layernorm", norm) for norm in sorted(spelling.later_norms)]
        return [name]

    return {name: names(name) for name in drafter.weights}


def stored_tensors(drafter: Drafter, spelling: Spelling) -> dict[str, Tensor]:
    weights: Mapping[str, Tensor] = drafter.weights
    if drafter.llama4:
        weights = reorder_pairs(weights, drafter.head_dim, interleave=True)
    tensors = {stored: weights[name] for name, names in stored_names(drafter, spelling).items() for stored in names}
    if MAP in weights:
        tensors["t2d"] = from_array(np.isin(np.arange(drafter.vocabulary), drafter.token_ids()))
    return unfold_quantized(tensors)


def speculators_config(drafter: Drafter, target: Target) -> Json:
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": target.name, "architectures": list(target.config.texts("architectures"))},
        },
        # vLLM sizes fc from the inner config alone.
        "transformer_layer_config": _decoder_fields(drafter) | {"num_aux_hidden_states": drafter.tap_count},
        "draft_vocab_size": drafter.draft_vocabulary,
        "tie_word_embeddings": False,
        **_eagle3_fields(drafter),
        **_dtype_fields(drafter),
    }


def original_config(drafter: Drafter) -> Json:
    config = {"architectures": ["LlamaForCausalLM"], **_decoder_fields(drafter), **_dtype_fields(drafter)}
    if scaling := drafter.rope.scaling:
        config["rope_scaling"] = {"type": drafter.rope.kind, "factor": float(scaling["factor"])}  # exactly these keys
    if drafter.kind == "eagle":
        return config | {"bias": "fc" in drafter.biases, "qkv_bias": "qkv" in drafter.biases}
    width = {"target_hidden_size": drafter.target_width} if drafter.target_width != drafter.width else {}
    return config | width | {"draft_vocab_size": drafter.draft_vocabulary}


def inexpressible(drafter: Drafter, layout: str | None, target: Target) -> list[str]:
    """The drafter's options that this layout's own code would not apply. None stands for the flat layout."""
    eagle3, biases = drafter.kind == "eagle3", drafter.biases
    obstacles = {
        "EAGLE-3 without a final norm": eagle3 and not drafter.final_norm,
        "EAGLE-1 with extra layernorms": not (eagle3 or drafter.llama4)
        and (drafter.embedding_norm or drafter.first_input_norm or drafter.final_norm),
    }
    if layout:
        obstacles |= {
            "logit_scale": drafter.logit_scale != 1,
            "use_aux_hidden_state: false": eagle3 and not drafter.tap_count,
            "multimodal positions (mrope_section)": bool(drafter.rope.sections),
            "Llama 4 layers": drafter.llama4,
        }
    if layout == "speculators":
        obstacles |= {
            "EAGLE-1 (speculators dropped its eagle type, and no engine loads it)": not eagle3,
            "norm_before_fc together with fc_norm": drafter.norm_before_fc and drafter.fc_norm,
            "an fc bias": eagle3 and "fc" in biases,
            "a width unlike the target's": drafter.width != drafter.target_width,
            "a width that the heads do not divide": bool(drafter.width % drafter.heads) and not drafter.qk_norm,
        }
    if layout == "original":
        options = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "qk_norm")
        obstacles |= {name: getattr(drafter, name) for name in options} | {
            "taps other than the default": bool(drafter.tap_count) and drafter.taps != target.default_taps,
            "several layers in EAGLE-3": eagle3 and drafter.layers > 1,
            "these biases": bool(biases - (set() if eagle3 else {"fc", "qkv"})),
            "a head_dim other than width / heads": drafter.heads * drafter.head_dim != drafter.width,
            f"RoPE scaling {drafter.rope.kind}": drafter.rope.kind not in ("default", "linear", "dynamic"),
            "partial_rotary_factor": drafter.rope.partial != 1,
            "sliding_window": any(layer.window for layer in drafter.attention),
            "a head of its own in EAGLE-1": not eagle3 and HEAD in drafter.weights,
        }
    return [name for name, applies in obstacles.items() if applies]
