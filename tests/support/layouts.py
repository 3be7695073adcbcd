"""A drafter as each trainer saves it, written without the package's own writers."""

import argparse
import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.drafters import save


def renamed(weights, *pairs):
    for old, new in pairs:
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    return weights


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def _named(config, architecture, **fields):
    taps = config.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])
    fields = {key: value([tap - 1 for tap in taps]) if callable(value) else value for key, value in fields.items()}
    return without(config, "eagle_aux_hidden_state_layer_ids") | {"architectures": [architecture], **fields}


def _nested(**others):
    return lambda ids: {"eagle_aux_hidden_state_layer_ids": ids, **others}


def original(folder, config, weights):
    eagle3 = "layers.0.hidden_norm.weight" in weights
    save(folder, _named(config, "LlamaForCausalLM"), {})
    (folder / "model.safetensors").unlink()
    cached = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(renamed(weights, ("layers.0", "midlayer")) if eagle3 else weights | cached, folder / "pytorch_model.bin")


def sharded(folder, config, weights):
    save(folder, config, {})
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name, place in places.items() if place == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def specforge(folder, config, weights):
    save(
        folder,
        _named(config, "LlamaForCausalLMEagle3", eagle_config=_nested()),
        renamed(weights, ("layers.0", "midlayer")),
    )


def specforge_checkpoint(folder, config, weights):
    """One that records no provenance. tests/references/specforge has the real ones of SpecForge 0.2."""
    specforge(folder, config, weights)
    (folder / "model.safetensors").unlink()
    state = {"draft_state_dict": renamed(weights, ("layers.0", "midlayer")), "strategy": "eagle3", "global_step": 7}
    torch.save(state | {"args": argparse.Namespace(lr=0.1)}, folder / "training_state.pt")


def angelslim(folder, config, weights):
    fields = {"target_model_type": "llama", "tie_word_embeddings": True, "aux_hidden_states_layer_ids": lambda ids: ids}
    save(folder, _named(config, "Eagle3LlamaForCausalLM", **fields), renamed(weights, ("layers.0", "midlayer")))


def modelopt(folder, config, weights):
    nested = _nested(use_last_layernorm=True, next_layer_regular=True, parallel_draft_step=1)
    stored = renamed(without(weights, "t2d"), ("layers.1.input_layernorm", "layers.1.hidden_norm"))
    save(
        folder,
        _named(config, "LlamaForCausalLMEagle3", eagle_config=nested),
        {f"eagle_module.{n}": w for n, w in stored.items()},
    )


def nemo(folder, config, weights):
    """From before its map moved among the weights."""
    name = "LlamaEagle3DraftModel" if "d2t" in weights else "LlamaEagleDraftModel"
    stored = {key if key.startswith("lm_head") else f"model.{key}": weight for key, weight in weights.items()}
    save(folder, config | {"architectures": [name], "num_hidden_layers": 8}, without(stored, "model.d2t", "model.t2d"))
    if "d2t" in weights:
        torch.save({"epoch": 1, "selected_token_ids": weights["t2d"].nonzero()[:, 0]}, folder / "eagle_meta.pt")


def torchspec(folder, config, weights):
    fields = {"eagle_config": _nested(), "_torchspec_version": "0.1.0"}
    save(folder, _named(config, "LlamaForCausalLMEagle3", **fields), weights)


def deepspec(folder, config, weights):
    save(folder, _named(config, "Qwen3Eagle3Model", target_layer_ids=lambda ids: ids), weights)


def speculators(folder, config, weights):
    outer = (
        "draft_vocab_size",
        "eagle_aux_hidden_state_layer_ids",
        "norm_before_residual",
        "norm_before_fc",
        "norm_output",
    )
    inner = without(config, "architectures", "rope_theta", *outer) | {
        "rope_parameters": {"rope_theta": config["rope_theta"]}
    }
    top = {key: config.get(key) for key in outer} | {"target_hidden_size": None, "transformer_layer_config": inner}
    if "layers.0.hidden_norm.weight" in weights:
        top |= {"speculators_model_type": "eagle3", "architectures": ["Eagle3DraftModel"]}
        return save(folder, top, weights | {"verifier_norm.weight": torch.ones(32)})
    top |= {
        "speculators_model_type": "eagle",
        "fusion_bias": "fc.bias" in weights,
        "layernorms": "norm.weight" in weights,
    }
    names = {"norm.weight": "pre_lm_head_layernorm.weight", "embedding_norm.weight": "embedding_layernorm.weight"}
    stored = renamed(weights, ("fc.", "fusion_fc."), ("layers.0", "transformer"))
    return save(folder, top, {names.get(name, name): weight for name, weight in stored.items()})


def wrapper(folder, config, weights, head):
    top = {"model_type": "eagle", "model": _named(config, "LlamaForCausalLM"), "eagle_fc_bias": "fc.bias" in weights}
    unused = {"model.model.layers.0.input_layernorm.weight": torch.zeros(32), "lm_head.weight": head}
    save(folder, top, renamed(weights, ("layers.", "model.model.layers.")) | unused)


def gguf_file(folder, config, weights, quantized=False):
    """As llama.cpp's converter writes it."""
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "drafter.gguf", "eagle3")
    writer.add_block_count(1)
    writer.add_context_length(2048)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_vocab_size(64)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_array("eagle3.target_layers", config.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5]))
    writer.add_bool("eagle3.norm_before_residual", config.get("norm_before_residual", False))
    writer.add_token_list([str(token) for token in range(5000)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, weight in without(weights, "t2d").items():
        values = weight.numpy() + (np.arange(len(weight)) if name == "d2t" else 0)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, 4, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        known = names.get_name(name if name.startswith("lm_head") else f"model.{name}", [".weight"])
        stored = "blk.0.attn_norm_2.weight" if "hidden_norm" in name else known or name
        kind = gguf.GGMLQuantizationType.Q8_0 if quantized and values.ndim == 2 else None
        writer.add_tensor(stored, gguf.quantize(values, kind) if kind else values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def target_config(folder, base, **changes):
    """A target that is only a config."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(read_config(base) | changes))
    return folder


def contents(folder, *ignored):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in ignored}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))


_MISTRAL_NAMES = {
    "fc.": "eagle_linear.",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "embed_tokens": "tok_embeddings",
}
_MISTRAL_FIELDS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "rms_norm_eps": "norm_eps",
    **{key: key for key in ("head_dim", "vocab_size", "rope_theta", "max_position_embeddings", "llama_4_scaling")},
    **{key: key for key in ("sliding_window", "dtype")},
}


def mistral(folder, config, weights):
    """params.json, and q and k with adjacent pairs."""
    tensors = {}
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in _MISTRAL_NAMES.items():
            name = name.replace(ours, theirs)
        tensors[name] = weight.contiguous()
    params = {theirs: config[ours] for ours, theirs in _MISTRAL_FIELDS.items() if ours in config}
    if yarn := config.get("rope_scaling"):
        params["yarn"] = {key: yarn[key] for key in ("factor", "original_max_position_embeddings")}
        params["yarn"] |= {"alpha": 1, "beta": 32, "apply_scale": "attention_factor" not in yarn}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    save_file(tensors, folder / "consolidated.safetensors")
    return folder
