"""EAGLE-3 with latent attention, whose oracle is transformers' DeepSeek attention, and Mistral's own EAGLE."""

import json

import pytest

import eaglekit
from eaglekit import Code, Conversion
from tests.support import layouts
from tests.support.drafters import OTHER_VARIANTS, random_drafter, save
from tests.support.zoo import assert_close, assert_live_equals_replay, assert_mixed, codes, counters, oracle_counters


@pytest.mark.parametrize("variant", OTHER_VARIANTS)
def test_logits_are_the_oracles_and_survive_conversion(zoo, target, tmp_path, variant):
    config, weights = random_drafter(variant)
    source = (layouts.mistral if "mistral" in variant else save)(tmp_path / "source", config, weights)
    expected = zoo.oracle_logits(config, weights)
    assert_close(zoo.logits(source), expected)
    converted = eaglekit.convert(source, tmp_path / "out", target)
    assert converted.passed == (variant != "mla-plain-queries")  # no engine builds that
    if converted.passed:
        assert_close(zoo.logits(tmp_path / "out", "vllm"), expected)


@pytest.mark.parametrize("variant", ["mla", "mistral"])
def test_counters(zoo, variant):
    pair = zoo.pair("llama", variant)
    report = assert_live_equals_replay(zoo, pair)
    assert_mixed(report.acceptance)
    assert counters(report) == oracle_counters(pair)


def test_the_model_type_that_vllm_takes_for_mtp_is_replaced(target, tmp_path):
    config, weights = random_drafter("mla")
    source = save(tmp_path / "source", config | {"model_type": "deepseek_v3"}, weights)
    assert not eaglekit.check(source, target, engines=["vllm"]).passed
    assert eaglekit.convert(source, tmp_path / "out", target, options=Conversion(engines=("vllm", "sglang"))).passed
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "kimi_k2"


def test_a_scale_that_vllm_shares_with_the_target(target, tmp_path):
    config, weights = random_drafter("mla-yarn")
    source = save(tmp_path / "source", config, weights)
    latent = json.loads((target / "config.json").read_text()) | {"kv_lora_rank": config["kv_lora_rank"]}
    for scaling, verdict in ((None, "unknown"), (config["rope_scaling"], "fine")):
        (tmp_path / "target.json").write_text(json.dumps(latent | {"rope_scaling": scaling}))
        report = eaglekit.check(source, tmp_path / "target.json", engines=["vllm"])
        assert (report.engines[0].verdict, Code.NOT_COVERED in codes(report)) == (verdict, verdict == "unknown")


def test_eagle1_with_latent_attention_is_refused_by_name(tmp_path):
    config, weights = random_drafter("eagle1")
    with pytest.raises(eaglekit.EaglekitError, match="DeepSeek MLA"):
        eaglekit.inspect(save(tmp_path, config | {"kv_lora_rank": 512}, weights))
