"""Checkpoints of real dimensions with generated weights, written without holding them in memory."""

import json
import math
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

from eaglekit.io.formats.safetensors import write_safetensors
from eaglekit.io.tensors import Tensor, cast, filled, from_array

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


def dimensions_of_8b(family: str, *, small: bool = False) -> dict:
    """Llama-3.1-8B's or Qwen3-8B's. A `small` one keeps only the count of layers."""
    intermediate, layers, vocabulary = {"llama": (14336, 32, 128256), "qwen3": (12288, 36, 151936)}[family]
    config = llama_config(128, 128, layers, 512) if small else llama_config(4096, intermediate, layers, vocabulary)
    return config | {"architectures": [f"{family.title()}ForCausalLM"], "model_type": family}


def noise(*shape: int) -> Tensor:
    """A row is the same in whatever block it is read."""

    def read(start: int, stop: int) -> np.ndarray:
        return np.resize(np.roll(_POOL, -start * math.prod(shape[1:])), (stop - start, *shape[1:]))

    return Tensor("BF16", shape, read)


_WORDS = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 1_000_003, np.int32)
_GROUP = 128
_INTEGERS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP}
_QUANTIZATION = {
    "gptq": {"bits": 4, "group_size": _GROUP},
    "awq": {"bits": 4, "group_size": _GROUP},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INTEGERS}},
        "ignore": ["lm_head"],
    },
}


def _words(rows: int, columns: int) -> Tensor:
    return Tensor("I32", (rows, columns), lambda start, stop: np.resize(_WORDS, (stop - start, columns)))


def _four_bits(outputs: int, inputs: int, method: str) -> dict[str, Tensor]:
    groups = inputs // _GROUP
    if method == "compressed-tensors":
        parts = {"weight_packed": _words(outputs, inputs // 8), "weight_scale": filled((outputs, groups), "F16", 0.001)}
        return parts | {"weight_shape": from_array(np.array([outputs, inputs]))}
    weight = _words(inputs // 8, outputs) if method == "gptq" else _words(inputs, outputs // 8)
    return {
        "qweight": weight,
        "qzeros": _words(groups, outputs // 8),
        "scales": filled((groups, outputs), "F16", 0.001),
    }


def target_tensors(config: dict, method: str | None = None) -> dict[str, Tensor]:
    """In four bits, if a `method` is given."""
    width, inner, kv = config["hidden_size"], config["intermediate_size"], 128 * config["num_key_value_heads"]
    shapes = {"self_attn.q": (width, width), "self_attn.k": (kv, width), "self_attn.v": (kv, width)}
    shapes |= {"self_attn.o": (width, width), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    shapes |= {"mlp.down": (width, inner)}
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if config["model_type"] == "qwen3":
        norms |= {"self_attn.q_norm": 128, "self_attn.k_norm": 128}
    tensors = {f"{name}.weight": noise(config["vocab_size"], width) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = filled((width,), "BF16", 1)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        tensors |= {f"{layer}.{name}.weight": filled((size,), "BF16", 1) for name, size in norms.items()}
        for name, shape in shapes.items():
            parts = _four_bits(*shape, method) if method else {"weight": noise(*shape)}
            tensors |= {f"{layer}.{name}_proj.{part}": each for part, each in parts.items()}
    return tensors


def write_quantized_target(folder: Path, config: dict, method: str) -> None:
    quantization = _QUANTIZATION[method] | {"quant_method": method}
    write_target(folder, config | {"quantization_config": quantization}, target_tensors(config, method))


def write_target(folder: Path, config: dict, tensors: dict[str, Tensor]) -> None:
    """With a tokenizer of one token, which serves prompts that are given as ids."""
    folder.mkdir(parents=True)
    write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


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
        "d2t": from_array(np.ones(rows, np.int64)),
    }
    folder.mkdir()
    own = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(target | own | {"draft_vocab_size": rows}))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
