"""llama.cpp's `eagle3` and `dflash` GGUF architectures, in both directions."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts import gguf_blocks
from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.tensors import Tensor, floats, from_array, map_blocks
from eaglekit.io.text import Json, parse_json
from eaglekit.nn.rope import DEFAULT_THETA, LLAMA3_SCALING, Rope, frequencies, same_rotation

GGUF_KEY = "eaglekit.canonical"
_DIVISORS = "rope_freqs.weight"
_NAMES = {
    EMBEDDING: "token_embd.weight",
    HEAD: "output.weight",
    TOKEN_MAP: "d2t",
    "fc.weight": "fc.weight",
    "norm.weight": "output_norm.weight",
}
_LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}
# For each architecture, the names outside the layers and those inside.
_TABLES = {
    "eagle3": (
        _NAMES | {"input_norm.weight": "enc.output_norm.weight"},
        _LAYER_NAMES | {"hidden_norm.weight": "attn_norm_2.weight"},
    ),
    gguf_blocks.ARCHITECTURE: (_NAMES | gguf_blocks.NAMES, _LAYER_NAMES | gguf_blocks.LAYER_NAMES),
}
_GGUF_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
# GGUF's key after the architecture's name, the flat config's field, and the name among the drafter's values.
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
    ("target_layers", "eagle_aux_hidden_state_layer_ids", "taps"),
)
_EAGLE3_FIELDS = (
    ("target_hidden_size", "target_hidden_size", "target_width"),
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


def _architecture(drafter: Drafter) -> str:
    return gguf_blocks.ARCHITECTURE if isinstance(drafter.method, DFlash) else "eagle3"


def _fields(architecture: str) -> tuple[tuple[str, str, str], ...]:
    return _FIELDS + _EAGLE3_FIELDS if architecture == "eagle3" else _FIELDS


def tensor_names(drafter: Drafter) -> dict[str, str]:
    """GGUF's name for each weight that it has one for. EAGLE-3 has one layer there."""
    architecture = _architecture(drafter)
    outside, inside = _TABLES[architecture]
    layers = range(1 if architecture == "eagle3" else drafter.num_layers)
    return outside | {f"layers.{i}.{ours}": f"blk.{i}.{theirs}" for i in layers for ours, theirs in inside.items()}


def _renamed(tensors: Mapping[str, Tensor], architecture: str) -> dict[str, Tensor]:
    outside, inside = ({theirs: ours for ours, theirs in table.items()} for table in _TABLES[architecture])

    def canonical(name: str) -> str:
        layer = _GGUF_LAYER.fullmatch(name)
        if layer and layer[2] in inside:
            return f"layers.{layer[1]}.{inside[layer[2]]}"
        return outside.get(name, name)

    return {canonical(name): tensor for name, tensor in tensors.items()}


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
    if architecture not in tuple(_TABLES):
        message = f"This GGUF file holds a {architecture!r:.40} model."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give an eagle3 or a dflash drafter.")
    stated = {key.removeprefix(f"{architecture}."): value for key, value in checkpoint.metadata.items()}
    values: Json = {field: stated[key] for key, field, _ in _fields(architecture) if key in stated}
    if isinstance(stated.get(GGUF_KEY), str):
        values["eaglekit"] = parse_json(stated[GGUF_KEY], GGUF_KEY)
    config = Fields(values | {"rope_theta": stated.get("rope.freq_base")}, "the GGUF metadata")
    head_dim = config.size("head_dim", 1 << 16) or min(
        1 << 16, max(1, config.required_size("hidden_size") // config.required_size("num_attention_heads"))
    )
    tensors = _renamed(checkpoint.tensors, architecture)
    divisors = tensors.pop(_DIVISORS, None)
    if architecture == "eagle3":
        tensors = reorder_pairs(tensors, head_dim, interleave=False)
    else:
        keys = Fields(stated, config.name)
        config = config.with_values(gguf_blocks.block_fields(checkpoint, keys, config.section("eaglekit"), head_dim))
        if any(keys.integers(gguf_blocks.SECTIONS_KEY)):
            divisors = None  # llama.cpp's multimodal rotation takes none
    if TOKEN_MAP in tensors and len(tensors[TOKEN_MAP].shape) == 1:
        tensors[TOKEN_MAP] = from_array(tensors[TOKEN_MAP].integers() - np.arange(tensors[TOKEN_MAP].rows))
    scaling = _scaling(stated, divisors, config.positive("rope_theta") or DEFAULT_THETA, head_dim)
    return replace(checkpoint, config=config.with_values({"rope_scaling": scaling}), tensors=tensors)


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
    """llama.cpp turns neighbouring rows together for EAGLE-3, and the two halves for a block drafter."""
    if isinstance(drafter.method, DFlash):
        weights = gguf_blocks.block_weights(drafter)
    else:
        weights = reorder_pairs(drafter.weights, drafter.attention.head_dim, interleave=True)
    names, tensors = tensor_names(drafter), {}
    for name, tensor in weights.items():
        if name == TOKEN_MAP:
            tensors[names[name]] = from_array(drafter.token_ids())  # ids, not offsets
        elif name in names:
            is_matrix = len(tensor.shape) == 2
            tensors[names[name]] = tensor if is_matrix else map_blocks(tensor, floats, "F32")
    return tensors


def spell_gguf(drafter: Drafter, target: Target, canonical: Json, tokenizer: Json) -> Checkpoint:
    """What GGUF cannot say is left out, for reading it back to find."""
    architecture, method = _architecture(drafter), drafter.method
    rope, head_dim = drafter.attention.rope, drafter.attention.head_dim
    values = drafter.values() | {"taps": list(method.aux_layers)}
    stated: Json = {key: values[name] for key, _, name in _fields(architecture)}
    stated["attention.value_length"] = head_dim
    stated["rope.dimension_count"] = head_dim
    stated["rope.freq_base"] = rope.theta
    tensors = _gguf_tensors(drafter)
    if rope.kind in ("linear", "yarn"):
        stated |= _stated_scaling(rope)
    elif rope.scaling and rope.partial == 1:
        tensors[_DIVISORS] = _divisors(rope, head_dim)
    if isinstance(method, DFlash):
        stated |= gguf_blocks.block_keys(drafter, target, has_divisors=_DIVISORS in tensors)
        canonical = canonical | {"block_size": method.block_size}  # llama.cpp needs one even where none is known
        tokenizer = tokenizer | {gguf_blocks.MASK_KEY: method.mask_token_id}
    metadata = {f"{architecture}.{key}": value for key, value in stated.items()}
    metadata |= {"general.architecture": architecture, GGUF_KEY: json.dumps(canonical, sort_keys=True), **tokenizer}
    return Checkpoint(Fields({}), tensors, container="gguf", metadata=metadata)
