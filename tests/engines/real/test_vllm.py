"""What `convert` writes loads in real vLLM, and scores there what `validate` says of the source."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit import Conversion
from tests.engines.real.running import LIMIT, NEW_TOKENS, interpreter, ours
from tests.references import cases
from tests.references.vllm import RUNS, UNINITIALISED, run_case, stored_runs
from tests.support import drafters, quantize
from tests.support.paths import EXAMPLE
from tests.support.recipes import write_recipe

pytestmark = pytest.mark.engine


def assert_converted_scores_the_same(vllm, target, source, out, **options):
    report = eaglekit.convert(source, out, target, options=Conversion(**{"engines": ("vllm@0.32",)} | options))
    assert report.passed
    assert_scores_the_same(vllm(target, out, report.drafter.kind), ours(target, source))


def assert_scores_the_same(theirs, expected):
    print(
        "vLLM",
        theirs["length"],
        theirs["accepted_tokens_per_pos"],
        "eaglekit",
        expected.acceptance_length,
        expected.accepted_per_position,
    )
    assert expected.acceptance_length > 1.1
    assert theirs["length"] == pytest.approx(expected.acceptance_length, rel=0.005)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle3", {}),
        ("eagle1", {}),
        ("eagle1-qwen2", {}),
        ("eagle1-qwen2", {"engines": ("vllm@0.32", "sglang"), "embeddings": "copy"}),
        ("eagle3", {"layout": "speculators", "kv_heads": 9}),
    ],
    ids=str,
)
def test_trained_drafters(vllm, smollm2, tmp_path, name, options):
    assert_converted_scores_the_same(vllm, smollm2, cases.DRAFTERS[name], tmp_path / "out", **options)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_eagle3_options(vllm, smollm2, tmp_path, model_type):
    """The example with many options at once, their new weights chosen so that it is still often accepted."""
    config = json.loads((EXAMPLE / "config.json").read_text()) | {
        "eagle_aux_hidden_state_layer_ids": [3, 14, 26],
        "norm_output": True,
        "num_hidden_layers": 2,
        "head_dim": 64,
        "sliding_window": 24,
        "layer_types": ["sliding_attention"] * 2,
        "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
    }
    has = ["qk_norm"] if model_type == "qwen3" else ["qkv", "o", "mlp"]
    torch.manual_seed(0)
    weights = {
        n: 0.02 * torch.randn(shape) + ("norm" in n) for n, shape in drafters.shapes(config, "eagle3", has).items()
    }
    weights |= {n.replace("midlayer", "layers.0"): w for n, w in load_file(EXAMPLE / "model.safetensors").items()}
    source = drafters.save(tmp_path / "source", config | {"architectures": ["Eagle3LlamaForCausalLM"]}, weights)
    # Its second layer is noise, so it is converted only beside a measurement.
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        draft=source,
        target=smollm2,
        output=tmp_path / "out",
        convert={"engines": ["vllm@0.32"]},
        prompts={"limit": LIMIT},
        decoding={"max_new_tokens": NEW_TOKENS},
    )
    assert eaglekit.run(recipe).passed
    assert_scores_the_same(vllm(smollm2, tmp_path / "out", "eagle3"), ours(smollm2, source))


def test_a_target_overlay_with_repeated_kv_heads(vllm, smollm2, tmp_path):
    source = cases.DRAFTERS["eagle1"]
    options = Conversion(kv_heads="target", target_out=tmp_path / "target")
    assert eaglekit.convert(source, tmp_path / "out", smollm2, options=options).passed
    theirs = vllm(tmp_path / "target", tmp_path / "out", "eagle")
    assert theirs["length"] == pytest.approx(ours(smollm2, source).acceptance_length, rel=0.005)


@pytest.mark.parametrize(("method", "dtype"), [("W8A8", "float32"), ("gptq", "bfloat16"), ("awq", "bfloat16")])
def test_quantized_targets(vllm, smollm2, tmp_path, method, dtype):
    """Rounded activations and bfloat16 both let the answers part ways, so these agree statistically."""
    quantize.quantize(Path(smollm2), tmp_path / "target", method, group=64)
    options = Conversion(engines=("vllm@0.32",), ignore_list=method == "W8A8")
    assert eaglekit.convert(EXAMPLE, tmp_path / "out", tmp_path / "target", options=options).passed
    theirs = vllm(tmp_path / "target", tmp_path / "out", "eagle3", limit=48, dtype=dtype)
    expected = ours(tmp_path / "target", EXAMPLE, limit=48)
    print("vLLM", theirs["length"], "eaglekit", expected.acceptance_length, expected.interval)
    assert expected.interval[0] < theirs["length"] < expected.interval[1]


def test_a_quantized_drafter(vllm, smollm2, tmp_path):
    quantize.quantize(EXAMPLE, tmp_path / "source", "W8A8")
    assert_converted_scores_the_same(vllm, smollm2, tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(("name", "k"), RUNS)
def test_the_stored_outcome_of_each_case_is_still_vllms(name, k):
    theirs = run_case(interpreter("EAGLEKIT_VLLM_PYTHON"), name, k)
    stored = stored_runs()[name, k]
    assert theirs["outcome"] == stored["outcome"]
    if stored["outcome"] == "ran" and name not in UNINITIALISED:
        assert theirs["accepted_tokens"] == pytest.approx(stored["accepted_tokens"], abs=3)
