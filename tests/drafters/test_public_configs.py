"""Published drafters' configs, with tensors of their shapes, are read and converted."""

import json

import numpy as np
import pytest

import eaglekit
from eaglekit import Code, Conversion, Overrides
from tests.support import drafters, layouts, sparse
from tests.support.zoo import ENGINES, codes

# Layers, width, heads, kv heads, vocabulary and model type of the target that each public config names.
PUBLIC_TARGETS = {
    "qwen3-4b": (36, 2560, 32, 8, 151936, "qwen3"),
    "qwen3-vl-4b": (36, 2560, 32, 8, 151936, "qwen3_vl"),
    "llama3": (32, 4096, 32, 8, 128256, "llama"),
    "llama2-7b": (32, 4096, 32, 32, 32000, "llama"),
    "mixtral": (32, 4096, 32, 8, 32000, "mixtral"),
    "vicuna-33b": (60, 6656, 52, 52, 32000, "llama"),
    "gemma3-1b": (26, 1152, 4, 1, 262144, "gemma3_text"),
    "gpt-oss": (24, 2880, 64, 8, 201088, "gpt_oss"),
    "phi4": (40, 5120, 40, 10, 100352, "phi3"),
    "qwen2.5-7b": (28, 3584, 28, 4, 152064, "qwen2"),
    "qwen2.5-vl-32b": (64, 5120, 40, 8, 152064, "qwen2_5_vl"),
    "qwen3-235b": (94, 4096, 64, 4, 151936, "qwen3_moe"),
    "qwen3-30b": (48, 2048, 32, 4, 151936, "qwen3_moe"),
    "qwen3-8b": (36, 4096, 32, 8, 151936, "qwen3"),
    "qwq": (64, 5120, 40, 8, 152064, "qwen2"),
    "gemma4-31b": (60, 5376, 32, 16, 262144, "gemma4_text"),
}


# Everything else converts.
PUBLIC_REFUSALS = {
    "eagle1-mixtral": {"sglang": Code.NO_SHARED_TABLES, "trtllm": Code.ARCHITECTURE, "llamacpp": Code.ARCHITECTURE},
    "eagle1": {"trtllm": Code.ARCHITECTURE, "llamacpp": Code.ARCHITECTURE},
    "hass": {"trtllm": Code.ARCHITECTURE, "llamacpp": Code.ARCHITECTURE},
    "-vl-": {"vllm@0.11": Code.UNTAPPABLE, "trtllm": Code.ENGINE_ROPE, "llamacpp": Code.ENGINE_ROPE},
    "gemma3": dict.fromkeys(ENGINES[:3], Code.UNTAPPABLE),
    "gpt-oss": {"vllm@0.11": Code.ENGINE_TAPS},
    "phi4": {"vllm@0.11": Code.UNTAPPABLE},
    "235b": {"vllm@0.11": Code.UNTAPPABLE},
    "eagle3.1": {"vllm@0.11": Code.UNTAPPABLE, "llamacpp": Code.ENGINE_OPTION},
    "speculators-gemma4": {"vllm@0.11": Code.UNTAPPABLE, "sglang": Code.ENGINE_OPTION, "trtllm": Code.ENGINE_OPTION},
    "speculators-qwen3": {"sglang": Code.ENGINE_OPTION, "trtllm": Code.ENGINE_OPTION},
}
# The source of these two engines takes no hidden states from such targets, as far as it was read.
UNCOVERED = dict.fromkeys(("gemma3_text", "phi3", "qwen2"), ("trtllm", "llamacpp"))


@pytest.mark.slow
def test_public_configs(shared, tmp_path):
    paths = sorted((shared / "public-configs").glob("*.json"))
    assert len(paths) >= 19
    for path in paths:
        name, config = path.stem.lower(), json.loads(path.read_text())
        flat = {k: v for k, v in (config | config.get("transformer_layer_config", {})).items() if v is not None}
        flat.setdefault("head_dim", flat["hidden_size"] // flat["num_attention_heads"])
        eagle3 = "eagle3" in name
        shapes = drafters.shapes(flat, "eagle3" if eagle3 else "eagle", [] if eagle3 else ["fc"])
        if eagle3 and flat["draft_vocab_size"] < flat["vocab_size"]:
            shapes["d2t"] = np.ones(flat["draft_vocab_size"], np.int64)
        midlayer = eagle3 and not name.startswith("speculators")
        draft = tmp_path / name
        sparse.put_json(draft / "config.json", config)
        stored = layouts.renamed(shapes, ("layers.0", "midlayer")) if midlayer else shapes
        sparse.put_tensors(draft / "model.safetensors", stored)
        keys = (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "vocab_size",
            "model_type",
        )
        described = dict(zip(keys, next(value for key, value in PUBLIC_TARGETS.items() if key in name), strict=True))
        (target := tmp_path / f"{name}.json").write_text(json.dumps(described | {"head_dim": flat["head_dim"]}))
        overrides = Overrides(layout="specforge" if "eagle3.1" in name else None)
        values = eaglekit.check(draft, target, overrides=overrides).drafter.values
        theta = flat.get("rope_theta") or flat.get("rope_parameters", {}).get("rope_theta", 10000)
        assert values["rope"].value.startswith(f"base {theta:.10g}"), name
        assert (values["kv_heads"].value, values["attention"].value) == (flat["num_key_value_heads"], "full"), name
        assert "gpt-oss" not in name or values["taps"].value == [2, 12, 22]
        refusals = next((value for key, value in PUBLIC_REFUSALS.items() if key in name), {})
        refusals = refusals | dict.fromkeys(UNCOVERED.get(described["model_type"], ()), Code.NOT_COVERED)
        for engine in ENGINES:
            options = Conversion(engines=(engine,))
            found = codes(
                eaglekit.convert(draft, tmp_path / "out", target, options=options, overrides=overrides, dry_run=True)
            )
            assert refusals[engine] in found if engine in refusals else not found, (name, engine, found)
