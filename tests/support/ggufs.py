"""GGUF files as others would write them."""

import json

from safetensors.numpy import load_file

from eaglekit.drafters.layouts.gguf import GGUF_KEY
from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.io.formats.checkpoint import open_checkpoint
from eaglekit.io.formats.gguf import write_gguf
from eaglekit.io.tensors import from_array


def edited(source, out, keys=None, tensors=None):
    """A copy without eaglekit's own keys. None removes a key or a tensor."""
    stored = open_checkpoint(source)
    keys = {**stored.metadata, GGUF_KEY: None, "eaglekit.checksum": None, **(keys or {})}
    tensors = {**stored.tensors, **(tensors or {})}
    write_gguf(out, *({name: each for name, each in both.items() if each is not None} for both in (keys, tensors)))
    return out


def tiny_llama(folder, out):
    """llama.cpp's converter refuses the tiny targets' tokenizer."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {name: from_array(array) for name, array in load_file(folder / "model.safetensors").items()}
    tensors = reorder_pairs(tensors, config["head_dim"], interleave=True)
    keys = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"t{index}" for index in range(config["vocab_size"])],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    write_gguf(out, keys, {names.get_name(name, [".weight"]): tensor for name, tensor in tensors.items()})
    return out
