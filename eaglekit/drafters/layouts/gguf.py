"""llama.cpp's `eagle3` GGUF architecture, in both directions."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.tensors import Tensor, floats, from_array, map_blocks
from eaglekit.io.text import Json, parse_json
from eaglekit.nn.rope import DEFAULT_THETA, LLAMA3_SCALING, Rope, frequencies, same_rotation

GGUF_KEY = "eaglekit.canonical"
_DIVISORS = "rope_freqs.weight"
TENSOR_NAMES = {
    EMBEDDING: "token_embd.weight",
    HEAD: "output.weight",
    TOKEN_MAP: "d2t",
    "fc.weight": "fc.weight",
    "norm.weight": "output_norm.weight",
    "input_norm.weight": "enc.output_norm.weight",
    **{
        f"layers.0.{ours}.weight": f"blk.0.{theirs}.weight"
        for ours, theirs in {
            "input_layernorm": "attn_norm",
            "hidden_norm": "attn_norm_2",
            "self_attn.q_proj": "attn_q",
            "self_attn.k_proj": "attn_k",
            "self_attn.v_proj": "attn_v",
            "self_attn.o_proj": "attn_output",
            "post_attention_layernorm": "ffn_norm",
            "mlp.gate_proj": "ffn_gate",
            "mlp.up_proj": "ffn_up",
            "mlp.down_proj": "ffn_down",
        }.items()
    },
}
# GGUF's key after "eagle3.", the flat config's field, and the name among the drafter's values.
_FIELDS = (
    ("block_count", "num_hidden_layers", "layers"),
    ("context_length", "max_position_embeddings", "context"),
    ("embedding_length", "hidden_size", "width"),
    ("feed_forward_length", "intermediate_size", "intermediate"),
    ("vocab_size", "vocab_size", "vocabulary"),
    ("attention.head_count", "num_attention_heads", "heads"),
    ("attention.head_count_kv", "num_key_value_heads", "kv_heads"),
    ("attention.key_length", "head_dim", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps", "eps"),
    ("target_hidden_size", "target_hidden_size", "target_width"),
    ("target_layers", "eagle_aux_hidden_state_layer_ids", "taps"),
    ("norm_before_residual", "norm_before_residual", "norm_before_residual"),
    ("norm_before_fc", "norm_before_fc", "norm_before_fc"),
)
_SCALING_FIELDS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def _scaling(stated: Mapping[str, Any], divisors: Tensor | None, theta: float, head_dim: int) -> Json | None:
    if divisors is None:
        scaling = {field: stated[key] for key, field in _SCALING_FIELDS.items() if key in stated}
        return scaling if scaling.get("rope_type") in ("linear", "yarn") else None
    # Only the result of Llama 3's scaling is stored. Name it where the usual parameters give that result.
    values = [float(value) for value in floats(divisors.array()).reshape(-1)]
    trained = {"original_max_position_embeddings": 8192}
    general: Json = {"rope_type": "longrope", "factor": 1.0, "short_factor": values, "long_factor": values, **trained}
    llama3: Json = {"rope_type": "llama3", "factor": max(values, default=1), **LLAMA3_SCALING}
    return llama3 if same_rotation(Rope(theta, general), Rope(theta, llama3), head_dim) else general


def flatten_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """The same drafter in the flat spelling: half-split rotation, and offsets in d2t."""
    architecture = checkpoint.metadata.get("general.architecture")
    if architecture != "eagle3":
        raise EaglekitError(
            Code.UNSUPPORTED, f"This GGUF file holds a {architecture!r:.40} model.", "Give an eagle3 drafter."
        )
    stated = {key.removeprefix("eagle3."): value for key, value in checkpoint.metadata.items()}
    values: Json = {field: stated[key] for key, field, _ in _FIELDS if key in stated}
    config = Fields(values | {"rope_theta": stated.get("rope.freq_base")}, "the GGUF metadata")
    head_dim = config.size("head_dim", 1 << 16) or min(
        1 << 16, max(1, config.required_size("hidden_size") // config.required_size("num_attention_heads"))
    )
    canonical = {theirs: ours for ours, theirs in TENSOR_NAMES.items()}
    tensors = {canonical.get(name, name): tensor for name, tensor in checkpoint.tensors.items()}
    theta = config.positive("rope_theta") or DEFAULT_THETA
    extra: Json = {"rope_scaling": _scaling(stated, tensors.pop(_DIVISORS, None), theta, head_dim)}
    if TOKEN_MAP in tensors and len(tensors[TOKEN_MAP].shape) == 1:
        tensors[TOKEN_MAP] = from_array(tensors[TOKEN_MAP].integers() - np.arange(tensors[TOKEN_MAP].rows))
    if isinstance(stated.get(GGUF_KEY), str):
        extra["eaglekit"] = parse_json(stated[GGUF_KEY], GGUF_KEY)
    return replace(
        checkpoint, config=config.with_values(extra), tensors=reorder_pairs(tensors, head_dim, interleave=False)
    )


def _stated_scaling(rope: Rope) -> Json:
    scaling = rope.scaling or {}
    stated = {key: scaling[field] for key, field in _SCALING_FIELDS.items() if field in scaling}
    for key in stated:
        if key.endswith(("factor", "beta_fast", "beta_slow")):
            stated[key] = float(stated[key])
    return stated


def _divisors(rope: Rope, head_dim: int) -> Tensor:
    """Any other scaling, as what it divides each frequency by."""
    plain, _ = frequencies(Rope(rope.theta), head_dim)
    scaled, _ = frequencies(rope, head_dim)
    return from_array((plain / scaled).astype(np.float32))


def _gguf_tensors(drafter: Drafter) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in reorder_pairs(drafter.weights, drafter.attention.head_dim, interleave=True).items():
        if name == TOKEN_MAP:
            tensors[TENSOR_NAMES[name]] = from_array(drafter.token_ids())  # ids, not offsets
        elif name in TENSOR_NAMES:
            is_matrix = len(tensor.shape) == 2
            tensors[TENSOR_NAMES[name]] = tensor if is_matrix else map_blocks(tensor, floats, "F32")
    return tensors


def spell_gguf(drafter: Drafter, canonical: Json, tokenizer: Json) -> Checkpoint:
    """What GGUF cannot say is left out, for reading it back to find."""
    rope, head_dim = drafter.attention.rope, drafter.attention.head_dim
    values = drafter.values() | {"taps": list(drafter.method.aux_layers)}
    stated: Json = {key: values[name] for key, _, name in _FIELDS}
    stated["attention.value_length"] = head_dim
    stated["rope.dimension_count"] = head_dim
    stated["rope.freq_base"] = rope.theta
    tensors = _gguf_tensors(drafter)
    if rope.kind in ("linear", "yarn"):
        stated |= _stated_scaling(rope)
    elif rope.scaling and rope.partial == 1:
        tensors[_DIVISORS] = _divisors(rope, head_dim)
    metadata = {f"eagle3.{key}": value for key, value in stated.items()}
    metadata |= {"general.architecture": "eagle3", GGUF_KEY: json.dumps(canonical, sort_keys=True), **tokenizer}
    return Checkpoint(Fields({}), tensors, container="gguf", metadata=metadata)
