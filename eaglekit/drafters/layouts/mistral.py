"""Mistral's own format: params.json, and its own names for the tensors."""

import re
from dataclasses import replace

from eaglekit.drafters.eagle1.mistral import CLASS_NAMES
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.text import Json
from eaglekit.nn.rope import yarn_gain

_FIELDS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "tied_embeddings": "tie_word_embeddings",
}
_DEFAULTS = {"max_position_embeddings": 128_000, "hidden_act": "silu"}
_NAMES = {
    r"^eagle_linear\.": "fc.",
    r"^tok_embeddings\.": "embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.[kqv]+_fake_quantizer\.qscale_act$": ".self_attn.k_scale",
    r"\.qscale_weight$": ".weight_scale",
    r"\.qscale_act$": ".input_scale",
}


def canonical_name(name: str) -> str:
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _yarn(stated: Fields) -> Json:
    """A gain of 1 is stated in both ways, since each engine reads one of them."""
    factor = stated.positive("factor") or 1
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": stated.size("original_max_position_embeddings"),
        "beta_fast": stated.positive("beta"),
        "beta_slow": stated.positive("alpha"),
    }
    if stated.flag("apply_scale") is False:
        scaling |= {"attention_factor": 1.0, "attn_factor": 1 / yarn_gain(factor)}
    return scaling


def _windows(params: Fields) -> Json:
    """One size, or a list that repeats over the layers, with null for full attention."""
    stated = params.values["sliding_window"]
    sizes = [Fields({"sliding_window": each}, params.name).size("sliding_window") for each in _as_list(stated)]
    layers = range(params.required_size("n_layers", limits.LAYERS))
    kinds = ["sliding_attention" if sizes[layer % len(sizes)] else "full_attention" for layer in layers]
    return {"sliding_window": next(filter(None, sizes), None), "layer_types": kinds}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _quantization(stated: Fields) -> Json:
    if stated.text("qformat_weight") != "fp8_e4m3":
        message = f"{stated.name} states a quantization other than fp8_e4m3, which eaglekit cannot read."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give the unquantized drafter.")
    is_dynamic = stated.text("qscheme_act") in ("NO_SCALES", "BLOCK")
    config: Json = {"quant_method": "fp8", "activation_scheme": "dynamic" if is_dynamic else "static"}
    if stated.text("qscheme_weight") == "BLOCK":
        config["weight_block_size"] = [stated.required_size(f"block_size_{side}") for side in ("out", "in")]
    return config


def flat_config(params: Fields) -> Fields:
    values = {_FIELDS.get(key, key): value for key, value in params.values.items() if value is not None}
    values = _DEFAULTS | values | {"model_type": "mistral", "architectures": list(CLASS_NAMES)}
    if params.values.get("yarn"):
        values["rope_scaling"] = _yarn(params.section("yarn"))
    if params.values.get("sliding_window"):
        values |= _windows(params)
    if params.values.get("quantization"):
        values["quantization_config"] = _quantization(params.section("quantization"))
    return Fields(values, params.name)


def flatten_mistral(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {canonical_name(name): tensor for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, config=flat_config(checkpoint.config), tensors=tensors)
