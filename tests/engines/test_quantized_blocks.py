"""Quantized block drafters: which modules each release builds quantized, and what `convert` does about the rest."""

import pytest
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code
from tests.support import blocks, drafters
from tests.support.layouts import edit_config
from tests.support.quantize import quantize
from tests.support.quantized_blocks import CASES, FC, LAYERS, MLP, PLAIN_ATTENTION, PLAIN_FC, Quantized
from tests.support.zoo import FINE, LOSS, STOP, assert_close, codes


def plain(folder, kind="dflash"):
    return drafters.save(folder, *blocks.random_drafter(kind))


def verdicts(draft, target, *engines):
    return {each.engine: each.verdict for each in eaglekit.check(draft, target, engines=list(engines)).engines}


@pytest.mark.parametrize("name", CASES)
def test_verdicts_and_conversions(zoo, target, tmp_path, name):
    case = CASES[name]
    draft = case.save(plain(tmp_path / "draft", case.kind), "W4A16")
    assert list(verdicts(draft, target, *case.verdicts).values()) == list(case.verdicts.values())
    for engine in ("vllm@0.30", "vllm", "sglang"):
        assert eaglekit.convert(draft, tmp_path / engine, target, options=eaglekit.Conversion(engines=(engine,))).passed
        assert_close(zoo.logits(tmp_path / engine, engine), zoo.logits(draft))


def test_a_packed_fc_is_lost_in_sglang_and_kept_for_vllm(cli, target, tmp_path):
    case = Quantized("dflash2", f"{LAYERS}|{FC}", ("re:.*kernel_projection$", "re:.*hidden_projection$"), {})
    draft = case.save(plain(tmp_path / "draft", "dflash2"), "W4A16")
    result = cli("check", draft, "--target", target, "--engine", "sglang", "--engine", "vllm@0.28", "--format", "json")
    assert (result.code, [each["verdict"] for each in result.json["engines"]]) == (1, [LOSS, STOP])
    assert verdicts(draft, target, "vllm@0.35") == {"vllm@0.35": FINE}
    for engine, stays_packed in (("vllm", True), ("vllm@0.30", False), ("sglang", False)):
        eaglekit.convert(draft, tmp_path / engine, target, options=eaglekit.Conversion(engines=(engine,)))
        assert ("fc.weight_packed" in load_file(tmp_path / engine / "model.safetensors")) == stays_packed


def test_early_releases_build_the_layers_plain(target, tmp_path):
    draft = Quantized("dflash", MLP, (PLAIN_FC, *PLAIN_ATTENTION), {}).save(plain(tmp_path / "draft"), "W4A16")
    edit_config(draft, eagle_aux_hidden_state_layer_ids=[1, 3, 6])
    expected = {"vllm@0.21": STOP, "vllm@0.22": FINE, "sglang@0.5.14": LOSS, "sglang@0.5.15": FINE}
    assert verdicts(draft, target, *expected) == expected


def test_modelopt_may_number_the_layers_from_zero(target, tmp_path):
    draft = Quantized("dflash", r"layers\.1\..*_proj", ("fc", "layers.0.*"), {}).save(plain(tmp_path / "d"), "modelopt")
    assert verdicts(draft, target, "vllm") == {"vllm@0.36": FINE}
    draft = Quantized("dflash", r"layers\.1\.mlp\..*", ("fc", "*self_attn*", "layers.0.*"), {}).save(
        plain(tmp_path / "e"), "modelopt"
    )
    assert verdicts(draft, target, "vllm@0.30", "vllm@0.31") == {"vllm@0.30": LOSS, "vllm@0.31": FINE}


@pytest.mark.parametrize(("method", "verdict"), [("W8A8", LOSS), ("modelopt", "unknown")])
def test_sglang_takes_the_codes_of_fc_without_their_scales(target, tmp_path, method, verdict):
    draft = Quantized("dflash", f"{LAYERS}|{FC}", (), {}).save(plain(tmp_path / "draft"), method)
    report = eaglekit.check(draft, target, engines=["sglang"])
    assert (report.engines[0].verdict, codes(report)) == (verdict, {Code.QUANTIZATION_SCOPE})


def test_a_quantized_drafter_that_claims_its_own_head_is_unknown(target, tmp_path):
    quantize(plain(tmp_path / "plain"), tmp_path / "draft", "W4A16")
    edit_config(tmp_path / "draft", has_own_lm_head=True)
    assert set(verdicts(tmp_path / "draft", target, "vllm", "sglang").values()) == {"unknown"}


def test_the_speculators_layout_keeps_its_quantization_config_in_vllm(target, tmp_path):
    draft = blocks.speculators(tmp_path / "draft", *blocks.random_drafter(is_causal=False))
    assert verdicts(CASES["layers"].save(draft, "W4A16"), target, "vllm") == {"vllm@0.36": FINE}
