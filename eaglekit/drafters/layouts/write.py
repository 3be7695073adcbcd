"""Spell a drafter in the flat layout that engines load, or in the speculators or original layout."""

import numpy as np

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.spec.drafter import Drafter, Spelling
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import TOKEN_MAP
from eaglekit.io.quantization.folding import unfold_quantized
from eaglekit.io.tensors import NAMES, Tensor, from_array
from eaglekit.io.text import Json


def stored_names(drafter: Drafter, spelling: Spelling) -> dict[str, list[str]]:
    """The names that each canonical tensor gets in the file."""
    return {name: drafter.method.stored_names(name, drafter, spelling) for name in drafter.weights}


def stored_tensors(drafter: Drafter, spelling: Spelling) -> dict[str, Tensor]:
    weights = drafter.weights
    if drafter.method.interleaves_rotation:
        weights = reorder_pairs(weights, drafter.attention.head_dim, interleave=True)
    tensors = {stored: weights[name] for name, names in stored_names(drafter, spelling).items() for stored in names}
    if TOKEN_MAP in weights:
        tensors["t2d"] = from_array(np.isin(np.arange(drafter.vocab_size), drafter.token_ids()))
    return unfold_quantized(tensors)


def _layer_fields(drafter: Drafter) -> Json:
    fields: Json = {
        "hidden_size": drafter.hidden_size,
        "num_hidden_layers": drafter.num_layers,
        "rms_norm_eps": drafter.rms_norm_eps,
        "vocab_size": drafter.vocab_size,
        "max_position_embeddings": drafter.context_length,
        "tie_word_embeddings": False,
        **drafter.attention.config_fields(drafter.hidden_size),
        **drafter.mlp.config_fields(),
        **drafter.method.layer_fields(drafter),
    }
    if drafter.logit_scale != 1:
        fields["logit_scale"] = drafter.logit_scale
    return fields


def _speculators_fields(drafter: Drafter, target: Target, verifier: str) -> Json:
    method = drafter.method
    kind = method.speculators_type
    return {
        "architectures": [
            method.architecture(drafter) if isinstance(method, DFlash) else f"{kind.capitalize()}DraftModel"
        ],
        "speculators_model_type": kind,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": method.trained_k or 3}],
            "verifier": {"name_or_path": verifier, "architectures": list(target.config.texts("architectures"))},
        },
        # vLLM sizes fc from the inner config alone.
        "transformer_layer_config": _layer_fields(drafter) | {"num_aux_hidden_states": drafter.method.num_aux_layers},
        "tie_word_embeddings": False,
    }


def _original_fields(drafter: Drafter) -> Json:
    fields = _layer_fields(drafter) | {"architectures": ["LlamaForCausalLM"]}
    rope = drafter.attention.rope
    if rope.scaling:
        fields["rope_scaling"] = {"type": rope.kind, "factor": float(rope.scaling["factor"])}  # exactly these keys
    return fields


def write_config(drafter: Drafter, spelling: Spelling, target: Target) -> Json:
    if spelling.layout == "speculators":
        config = _speculators_fields(drafter, target, spelling.target_name)
    elif spelling.layout == "original":
        config = _original_fields(drafter)
    else:
        config = _layer_fields(drafter) | {"architectures": list(spelling.architectures)}
    config["dtype"] = config["torch_dtype"] = NAMES[drafter.dtype]
    return config | drafter.method.config_fields(drafter, spelling)


def inexpressible(drafter: Drafter, layout: str | None, target: Target) -> list[str]:
    """The drafter's options that this layout's own code would not apply. None stands for the flat layout."""
    method, attention, rope = drafter.method, drafter.attention, drafter.attention.rope
    obstacles = method.obstacles(drafter, layout)
    if layout:
        obstacles["logit_scale"] = drafter.logit_scale != 1
        obstacles["multimodal positions (mrope_section)"] = bool(rope.sections)
    if layout == "speculators":
        obstacles["a width unlike the target's"] = drafter.hidden_size != drafter.target_hidden_size
        obstacles["a width that the heads do not divide"] = attention.model_type(drafter.hidden_size) == "mistral"
    if layout == "original":
        obstacles |= {
            "qk_norm": attention.qk_norm,
            "auxiliary layers other than the default": bool(method.num_aux_layers)
            and method.aux_layers != target.default_aux_layers,
            "a head_dim other than width / heads": attention.num_heads * attention.head_dim != drafter.hidden_size,
            f"RoPE scaling {rope.kind}": rope.kind not in ("default", "linear", "dynamic"),
            "partial_rotary_factor": rope.partial != 1,
            "sliding_window": any(attention.windows),
        }
    return [name for name, applies in obstacles.items() if applies]
