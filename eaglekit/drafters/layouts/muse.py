"""Muse Glimmer's assistant: DFlash under transformers' own names, and bidirectional in its windows too."""

from dataclasses import replace

from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.text import Json

MUSE_TYPE = "muse_glimmer_assistant"
MUSE_CLASS = "MuseGlimmerAssistantModel"
MUSE_TARGET = "muse_glimmer"
MUSE_THETA = 500000.0
MUSE_VOCAB_SIZE = 202048
_DEFAULTS: Json = {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "sliding_window": 2048,
    "block_size": 16,
    "mask_token_id": 201818,
    "target_layer_ids": [1, 13, 25, 37, 49],
}


def with_muse_defaults(config: Fields) -> Fields:
    """Those of transformers' class for it."""
    config = config.with_values({key: value for key, value in _DEFAULTS.items() if config.values.get(key) is None})
    sliding = ["sliding_attention"] * config.required_size("num_hidden_layers", limits.LAYERS)
    return config.with_values({"layer_types": list(config.texts("layer_types")) or sliding})


def flatten_muse(checkpoint: Checkpoint) -> Checkpoint:
    config = with_muse_defaults(checkpoint.config)
    return replace(checkpoint, config=config.with_values({"is_causal": bool(config.flag("is_causal"))}))
