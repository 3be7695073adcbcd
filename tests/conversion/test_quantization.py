"""Quantized targets and drafters: ignore lists, conversion and measurement."""

import fnmatch
import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from compressed_tensors.entrypoints.convert import AutoAWQConverter
from compressed_tensors.utils import is_match
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, Conversion
from eaglekit.trace.format import read_trace
from tests.support import drafters
from tests.support.quantize import METHODS, quantize
from tests.support.zoo import assert_close, assert_mixed, codes, counters, runtime

LISTED = ("W8A8", "fp8", "awq", "gptq", "modelopt")
_LEAVES = ("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_LEAVES += ("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
TARGET_MODULES = [f"model.layers.{layer}.{leaf}" for layer in (*range(8), 18, 80) for leaf in _LEAVES]
DRAFT_MODULES = [f"model.layers.8.{leaf}" for leaf in _LEAVES]


def ignored(folder, name):
    """By each method's own rule, as vLLM applies it."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    match config["quant_method"]:
        case "compressed-tensors":
            return not is_match(name, torch.nn.Linear(1, 1), "Linear", config["ignore"])
        case "fp8":
            return name in (config.get("ignored_layers") or config["modules_to_not_convert"])
        case "awq":
            return any(entry in name for entry in config["modules_to_not_convert"])
        case "gptq":
            return next((rule for rule in config["dynamic"] if re.match(rule[2:], name)), "+").startswith("-:")
    side = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]
    assert side == config["ignore"]
    return any(entry in name or fnmatch.fnmatch(name, entry) for entry in side)


@pytest.mark.parametrize("variant", ["eagle3", "eagle1"])
@pytest.mark.parametrize("method", LISTED)
def test_old_vllm_needs_the_list_in_the_target(target, tmp_path, method, variant):
    draft, quantized = drafters.save(tmp_path / "draft", *drafters.random_drafter(variant)), tmp_path / "quantized"
    quantize(target, quantized, method)
    assert codes(eaglekit.check(draft, quantized, engines=["vllm@0.11"])) == {Code.QUANTIZATION_SCOPE}
    assert eaglekit.check(draft, quantized, engines=["vllm@0.32", "vllm"]).passed
    options = Conversion(engines=("vllm@0.11",))
    assert "--target-out" in eaglekit.convert(draft, tmp_path / "out", quantized, options=options).findings[0].fix

    options = replace(options, target_out=(overlay := tmp_path / "overlay"))
    report = eaglekit.convert(draft, tmp_path / "out", quantized, options=options)
    assert str(overlay) in report.engines[0].launch
    assert (overlay / "model.safetensors").resolve() == quantized / "model.safetensors"
    # This release names EAGLE-3's fused projection without its parent.
    names = [re.sub(r"self_attn\.(?!o_)", "", name) if variant == "eagle3" else name for name in DRAFT_MODULES]
    assert all(ignored(overlay, name) for name in names)
    assert not any(ignored(overlay, name) for name in TARGET_MODULES)
    assert ignored(overlay, "lm_head") or "+:.*down_proj" in (overlay / "config.json").read_text()
    assert eaglekit.check(tmp_path / "out", overlay, engines=["vllm@0.11"]).passed


@pytest.mark.parametrize("method", LISTED)
def test_later_vllm_reads_the_drafters_list(pair, tmp_path, method):
    quantize(pair.target, tmp_path / "quantized", method)
    assert eaglekit.convert(pair.draft, tmp_path / "plain", tmp_path / "quantized").passed
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    assert eaglekit.convert(
        pair.draft, tmp_path / "out", tmp_path / "quantized", options=Conversion(ignore_list=True)
    ).passed
    assert all(ignored(tmp_path / "out", name) for name in (*DRAFT_MODULES, "model.fc", "lm_head"))
    assert not any(ignored(tmp_path / "out", name) for name in TARGET_MODULES)
    launch = (
        eaglekit.convert(pair.draft, tmp_path / "sg", tmp_path / "quantized", options=Conversion(engines=("sglang",)))
        .engines[0]
        .launch
    )
    assert "--speculative-draft-model-quantization unquant" in launch


@pytest.mark.quick(2)
@pytest.mark.parametrize("method", METHODS)
def test_quantized_targets_are_measured(zoo, pair, tmp_path, method):
    rounded = quantize(pair.target, tmp_path / "quantized", method)
    quantized = replace(pair, target=tmp_path / "quantized")
    replayed, live = zoo.validate(quantized), zoo.validate(quantized, live=True)
    assert_mixed(replayed.acceptance)
    assert live.passed
    save_file(rounded, shutil.copytree(pair.target, tmp_path / "rounded") / "model.safetensors", {"format": "pt"})
    assert counters(replayed) == counters(live)
    hidden_states = []
    for name in ("quantized", "rounded"):
        options = {"prompts": eaglekit.Prompts(limit=1), "decoding": eaglekit.Decoding(max_new_tokens=1)}
        eaglekit.record(tmp_path / name, tmp_path / f"{name}.trace", runtime=runtime(), **options)
        hidden_states.append(
            torch.from_numpy(read_trace(tmp_path / f"{name}.trace").recordings[0].hidden_states.array())
        )
    # It computes what the rounded weights do, except that two of the methods round activations too.
    assert torch.allclose(*hidden_states, atol=1e-4) == (method not in ("W8A8", "FP8_DYNAMIC"))
    assert (hidden_states[0] - hidden_states[1]).abs().mean() < 0.1 * hidden_states[1].abs().mean()


@pytest.mark.quick(2)
@pytest.mark.parametrize("method", METHODS)
def test_quantized_drafters(zoo, pair, tmp_path, method):
    draft = tmp_path / "draft"
    expected = zoo.oracle_logits(pair.config, quantize(pair.draft, draft, method))
    logits = zoo.logits(draft)
    assert torch.allclose(logits, expected, atol=1e-3) == (method not in ("W8A8", "FP8_DYNAMIC"))
    assert (logits - expected).abs().mean() < 0.1 * expected.abs().mean()
    quantized = replace(pair, draft=draft)
    assert counters(zoo.validate(quantized)) == counters(zoo.validate(quantized, live=True))
    # Its list does not name fc as the engine does.
    assert codes(eaglekit.check(draft, pair.target, engines=["vllm"])) == {Code.QUANTIZATION_SCOPE}

    for engine, kept in (("vllm", True), ("sglang", True), ("vllm@0.11", False), ("llamacpp", False)):
        out = tmp_path / engine
        assert eaglekit.convert(draft, out, pair.target, options=Conversion(engines=(engine,))).passed
        assert (eaglekit.inspect(out).drafter.values["quantization"].value != "none") == kept
        assert_close(zoo.logits(out, engine), logits if kept else expected)
    assert eaglekit.convert(draft, tmp_path / "wider", pair.target, options=Conversion(kv_heads=4)).passed
    assert_close(zoo.logits(tmp_path / "wider", "vllm"), expected)


def test_our_awq_packing_is_the_one_that_compressed_tensors_reads(pair, tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    rounded = quantize(pair.draft, tmp_path / "awq", "awq")["layers.0.mlp.up_proj.weight"]
    parts = AutoAWQConverter(group_size=16).process(load_file(tmp_path / "awq" / "model.safetensors"))
    packed, zero, scale = (parts[f"layers.0.mlp.up_proj.weight_{part}"] for part in ("packed", "zero_point", "scale"))
    values, zeros = unpack_from_int32(packed, 4, rounded.shape), unpack_from_int32(zero, 4, scale.shape, packed_dim=0)
    assert_close(((values.unflatten(1, (-1, 16)) - zeros[..., None]) * scale[..., None].float()).flatten(1), rounded)
