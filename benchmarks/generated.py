"""Checkpoints of real dimensions with generated weights, written without holding them in memory."""

import json
from pathlib import Path

import numpy as np

from eaglekit.files.dtypes import cast
from eaglekit.files.safetensors import write_safetensors
from eaglekit.files.tensors import Tensor, filled, from_array

_POOL = cast(np.random.default_rng(0).laplace(0, 0.01, 1_000_003).astype(np.float32), "BF16")


def llama_config(width: int, intermediate: int, layers: int, vocabulary: int = 128256) -> dict:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": min(8, width // 128),
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    }


def noise(*shape: int) -> Tensor:
    return Tensor("BF16", shape, lambda start, stop: np.resize(_POOL, (stop - start, *shape[1:])))


def write_eagle3(folder: Path, target: dict, *, embedding: bool) -> Path:
    width, inner, vocabulary = target["hidden_size"], target["intermediate_size"], target["vocab_size"]
    rows, kv = min(32000, vocabulary // 2), 128 * target["num_key_value_heads"]
    shapes = {"self_attn.q": (width, 2 * width), "self_attn.k": (kv, 2 * width), "self_attn.v": (kv, 2 * width)}
    shapes |= {
        "self_attn.o": (width, width),
        "mlp.gate": (inner, width),
        "mlp.up": (inner, width),
        "mlp.down": (width, inner),
    }
    norms = ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm")
    tensors = {
        **{f"midlayer.{name}_proj.weight": noise(*shape) for name, shape in shapes.items()},
        **{f"{name}.weight": filled((width,), "BF16", 1) for name in norms},
        **({"embed_tokens.weight": noise(vocabulary, width)} if embedding else {}),
        "fc.weight": noise(width, 3 * width),
        "lm_head.weight": noise(rows, width),
        "d2t": from_array(np.zeros(rows, np.int64)),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(target | {"num_hidden_layers": 1, "draft_vocab_size": rows}))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
