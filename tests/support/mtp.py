"""Tiny models with an MTP head inside, as their makers name it and as quantizers leave it."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import quantize

_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64, "dtype": "bfloat16"}
_PLAIN_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_LATENT_ATTENTION = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_QWEN_PARTS = ("mtp.fc", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
HEAD_SHARD, BODY_SHARD = "model-00002-of-00002.safetensors", "model-00001-of-00002.safetensors"
FAMILIES = ("qwen3_5", "qwen3_next", "deepseek_v3", "glm4_moe")


def _layer(prefix, family):
    attention = _LATENT_ATTENTION if family == "deepseek_v3" else _PLAIN_ATTENTION
    shared = "mlp.shared_expert" if family == "qwen3_next" else "mlp.shared_experts"
    homes = ["mlp"] if family == "qwen3_5" else ["mlp.experts.0", "mlp.experts.1", shared]
    names = [f"self_attn.{name}" for name in attention] + [f"{home}.{name}" for home in homes for name in _MLP]
    return [f"{prefix}.{name}" for name in (*names, "input_layernorm")]


def _head(family, depth):
    if family.startswith("qwen"):
        return [*_QWEN_PARTS, *_layer("mtp.layers.0", family)]
    own = [f"model.layers.{depth}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    return own + _layer(f"model.layers.{depth}", family)


def _config(family, depth):
    sizes = _SIZES | {"num_hidden_layers": depth}
    if family == "qwen3_5":
        return {"model_type": family, "text_config": sizes | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1}}
    return sizes | {"model_type": family} | ({} if family == "qwen3_next" else {"num_nextn_predict_layers": 1})


def _weights(modules, seed):
    torch.manual_seed(seed)
    return {f"{name}.weight": torch.randn([32] if "norm" in name else [32, 32]).bfloat16() for name in modules}


def _stored(weights, method):
    """As that method leaves them. No quantizer touches the head's first projection."""
    stored = {}
    for name, weight in weights.items():
        is_quantized = method and "proj" in name and "eh_proj" not in name
        parts = quantize.rounded_parts(weight, method)[0] if is_quantized else {"weight": weight}
        stored |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    return stored


def save_model(folder, family="qwen3_5", method=None, *, head="plain", depth=2, ignore=(), sharded=True):
    """`head` is plain, quantized or dropped."""
    folder.mkdir(parents=True)
    layers = [name for layer in (0, depth - 1) for name in _layer(f"model.layers.{layer}", family)]
    body = _stored(_weights(["model.embed_tokens", *layers], 0), method)
    own = {} if head == "dropped" else _stored(_weights(_head(family, depth), 1), head == "quantized" and method)
    shards = {BODY_SHARD: body, HEAD_SHARD: own} if sharded else {"model.safetensors": body | own}
    for file, tensors in shards.items():
        if tensors:
            save_file(tensors, folder / file)
    if sharded:
        index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index | {"metadata": {"total_size": 1}}))
    config = _config(family, depth)
    if method:
        config["quantization_config"] = quantization_config(method, ignore)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def quantization_config(method, ignore=()):
    config = quantize.quantization_config(method)
    if method == "gptq":
        return config | {"dynamic": {f"-:{entry}": {} for entry in ignore}}
    key = "ignore" if "ignore" in config else "modules_to_not_convert"
    return config | {key: [*config[key], *ignore]}


def indexed_tensors(folder):
    """What an engine would load."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(index.values())}
    return {name: shards[file][name] for name, file in index.items()}
