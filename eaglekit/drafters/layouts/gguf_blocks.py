"""What llama.cpp's `dflash` GGUF architecture has beside the layers. It holds DFlash, DFlash2 and DSpark."""

import re
from typing import cast

import numpy as np

from eaglekit.drafters.dflash.config import NESTED, DFlash
from eaglekit.drafters.dflash2.config import SIZE_FIELDS, DFlash2
from eaglekit.drafters.dspark.config import MARKOV_OUTPUT, MARKOV_TABLE, DSpark
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.tensors import Tensor, map_blocks
from eaglekit.io.text import Json
from eaglekit.nn.patterns import causality_of

ARCHITECTURE = "dflash"
MASK_KEY = "tokenizer.ggml.mask_token_id"
SECTIONS_KEY = "rope.dimension_sections"
DEFAULT_BLOCK_SIZE = 16
_CONFIDENCE = "confidence_head.proj.weight"
NAMES = {
    "hidden_norm.weight": "enc.output_norm.weight",
    MARKOV_TABLE: "markov_w1.weight",
    MARKOV_OUTPUT: "markov_w2.weight",
    _CONFIDENCE: "conf_proj.weight",
    "confidence_head.proj.bias": "conf_proj.bias",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
}
LAYER_NAMES = {
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}
# What llama.cpp would act on, and eaglekit does not follow: keys, with the values that leave each off, and tensors.
_OTHER_KEYS = {
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu",),
    "attention.scale": (0,),
    "attention.value_scale": (0, 1),
    "attention.rope_pattern": (),
    "attention.kv_lora_rank": (),
    "hyper_connection.count": (0,),
    "lilicorr.hidden_size": (),
}
_OTHER_TENSORS = re.compile(r"attn_sinks|post_attention_norm|post_ffw_norm|layer_output_scale|scale$")


def _refuse_other_drafters(checkpoint: Checkpoint, stated: Fields) -> None:
    others = [key for key, off in _OTHER_KEYS.items() if key in stated and stated.values[key] not in off]
    others += filter(_OTHER_TENSORS.search, checkpoint.tensors)
    if any(stated.integers(SECTIONS_KEY)[1:]):
        others.append(SECTIONS_KEY)
    if others:
        message = f"This is a DFlash (with {listing(others)}) checkpoint, which eaglekit does not support."
        raise EaglekitError(Code.UNSUPPORTED, message, "That says nothing against the file or llama.cpp.")


def _window_fields(stated: Fields) -> Json:
    window, is_sliding = (
        stated.integer("attention.sliding_window"),
        stated.values.get("attention.sliding_window_pattern"),
    )
    if not window:
        return {}
    if not isinstance(is_sliding, list):
        raise stated.missing("attention.sliding_window_pattern")
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
    }


def block_fields(checkpoint: Checkpoint, stated: Fields, ours: Fields, head_dim: int) -> Json:
    """The flat config's fields. As for llama.cpp, the tensors tell the method. `ours` is the eaglekit key."""
    _refuse_other_drafters(checkpoint, stated)
    fields = _window_fields(stated) | {
        "is_causal": bool(stated.flag("attention.causal")),
        "mask_token_id": stated.integer(MASK_KEY),
        "block_size": (ours if "block_size" in ours else stated).size("block_size"),
        "partial_rotary_factor": (stated.size("rope.dimension_count") or head_dim) / head_dim,
        NESTED: {key: stated.size(key) for key in SIZE_FIELDS},
    }
    table = checkpoint.tensors.get(NAMES[MARKOV_TABLE])
    if table is not None:
        fields["markov_rank"] = table.shape[-1]
        fields["sample_from_anchor"] = stated.flag("sample_from_anchor") is not False
    return fields


def _has_multimodal_positions(target: Target) -> bool:
    return any("mrope_section" in target.text.section(key) for key in ("rope_parameters", "rope_scaling"))


def block_keys(drafter: Drafter, target: Target, *, has_divisors: bool) -> Json:
    """Those after "dflash.". One key makes every layer causal or none, and only DSpark's anchor can draft."""
    method, attention = cast("DFlash", drafter.method), drafter.attention
    rotated = int(attention.head_dim * attention.rope.partial)
    keys: Json = {
        "block_size": method.block_size or DEFAULT_BLOCK_SIZE,
        "attention.causal": causality_of(attention.patterns) is True,
        "rope.dimension_count": rotated,
    }
    if _has_multimodal_positions(target) and not has_divisors:  # which llama.cpp would then leave out
        keys[SECTIONS_KEY] = [rotated // 2, 0, 0, 0]  # every frequency follows the first axis
    if window := next(filter(None, attention.windows), None):
        keys["attention.sliding_window"] = window
        keys["attention.sliding_window_pattern"] = [bool(each) for each in attention.windows]
    if isinstance(method, DSpark):
        keys["sample_from_anchor"] = method.sample_from_anchor
        keys["has_confidence_head"] = _CONFIDENCE in drafter.weights
    if isinstance(method, DFlash2):
        keys |= {key: getattr(method, key) for key in SIZE_FIELDS}
    return keys


def block_weights(drafter: Drafter) -> dict[str, Tensor]:
    """llama.cpp's confidence head always takes the Markov head's vector too. Columns of zeros leave that unused."""
    weights = dict(drafter.weights)
    if (head := weights.get(_CONFIDENCE)) is not None:
        inputs = max(head.shape[1], drafter.hidden_size + drafter.options["markov_rank"])
        padding = ((0, 0), (0, inputs - head.shape[1]))
        weights[_CONFIDENCE] = map_blocks(head, lambda rows: np.pad(rows, padding), shape=(1, inputs))
    return weights
