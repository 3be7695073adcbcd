"""Verdicts that depend on the requests and on the KV cache, not on the drafter's files."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

import eaglekit
from eaglekit import Code, Conversion, Serving
from tests.support.layouts import edit_config
from tests.support.zoo import CRASH, FINE, LOSS, STOP, codes, counters, write_prompts

UNKNOWN = "unknown"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def for_both(pair, folder):
    eaglekit.convert(pair.draft, folder, pair.target, options=Conversion(engines=("vllm", "sglang")))
    return replace(pair, draft=folder)


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [
        ({"temperature": 1, "min_p": 0.1}, {"vllm@0.16": UNKNOWN, "vllm@0.34": CRASH, "vllm@0.35": FINE}),
        ({"min_p": 0.1}, {"vllm@0.34": FINE}),
        ({"presence_penalty": 1}, {"vllm@0.11": UNKNOWN, "vllm@0.12": FINE}),
        ({"presence_penalty": 1}, {"sglang@0.5.23": UNKNOWN, "sglang@1.0": FINE}),
        ({"presence_penalty": 1}, {"trtllm@1.4.0rc1": UNKNOWN}),
        ({"temperature": 1, "sample_drafts": True}, {"vllm@0.20": UNKNOWN, "vllm@0.21": FINE, "sglang@1.0": FINE}),
    ],
    ids=str,
)
def test_sampling(zoo, pair, tmp_path, decoding, expected):
    verdicts = {
        each.engine: each.verdict for each in zoo.validate(for_both(pair, tmp_path / "out"), **decoding).engines
    }
    assert expected.items() <= verdicts.items()


def test_a_least_length_is_kept_only_by_later_releases(zoo, pair, tmp_path):
    prompts = eaglekit.Prompts(file=write_prompts(tmp_path / "log.jsonl", [{"prompt": "a river", "min_tokens": 9}]))
    verdicts = {each.engine: each.verdict for each in zoo.validate(pair, prompts=prompts).engines}
    assert (verdicts["vllm@0.16"], verdicts["vllm@0.19"]) == (UNKNOWN, FINE)


def test_an_early_lookup_drafts_nothing_under_a_penalty(zoo, pair):
    report = zoo.validate(replace(pair, draft="ngram"), presence_penalty=1)
    assert {"vllm@0.13": LOSS, "vllm@0.14": FINE}.items() <= {
        each.engine: each.verdict for each in report.engines
    }.items()


@pytest.mark.parametrize("variant", ["dspark", "dflash"])
def test_sglang_samples_dsparks_drafts_unasked(zoo, tmp_path, variant):
    pair = for_both(zoo.pair("llama", variant), tmp_path / "out")

    def measured(engine, **more):
        return zoo.validate(pair, temperature=1, options={"engine": engine}, **more)

    theirs, likeliest, sampled = measured("sglang"), measured("vllm"), measured("vllm", sample_drafts=True)
    assert theirs.passed and counters(likeliest) != counters(sampled)
    assert counters(theirs) == counters(sampled if variant == "dspark" else likeliest)
    assert "rejection-sampling" not in theirs.engines[0].launch


def checked(pair, tmp_path, engine, dtype, **config):
    target = shutil.copytree(pair.target, tmp_path / "target", dirs_exist_ok=True)
    edit_config(target, **config)
    return eaglekit.check(pair.draft, target, engines=[engine], serving=Serving(kv_cache_dtype=dtype))


@pytest.mark.parametrize(
    ("engine", "dtype", "config", "verdict"),
    [
        ("vllm", "fp8_ds_mla", {}, STOP),
        ("vllm@0.22", "fp8_ds_mla", {"kv_lora_rank": 16}, STOP),
        ("trtllm", "fp8_e5m2", {}, STOP),
        ("vllm", "fp8_e5m2", {"quantization_config": FP8}, STOP),
        ("vllm", "nvfp4", {}, UNKNOWN),
    ],
)
def test_a_cache_that_cannot_be_had(pair, tmp_path, engine, dtype, config, verdict):
    report = checked(pair, tmp_path, engine, dtype, **config)
    assert (report.engines[0].verdict, codes(report)) == (
        verdict,
        {Code.ENGINE_CACHE if verdict == STOP else Code.NOT_COVERED},
    )


def test_a_dense_drafter_gets_a_cache_of_its_own_beside_a_latent_one(pair, tmp_path):
    words = shlex.split(checked(pair, tmp_path, "vllm", "fp8_ds_mla", kv_lora_rank=16).engines[0].launch)
    assert words[words.index("--kv-cache-dtype") + 1] == "fp8_ds_mla"
    assert json.loads(words[words.index("--speculative-config") + 1])["kv_cache_dtype"] == "auto"


def test_a_cache_type_that_no_engine_has():
    with pytest.raises(eaglekit.EaglekitError, match="fp8_e5m2"):
        Serving(kv_cache_dtype="float7")
