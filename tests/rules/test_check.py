"""Each static fault trips its rule, in the engines that it concerns and no others."""

import shlex

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, Overrides, Serving
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.layouts import renamed, target_config, without
from tests.support.zoo import codes

FINE, LOSS, CRASH, STOP = "fine", "will run with silent loss", "will crash on a request", "will not start"
PORTABLE = {"architectures": ["LlamaForCausalLMEagle3"]}
V_PROJ = "layers.0.self_attn.v_proj.weight"


def broken(folder, variant="eagle3", fields=None, drop=(), change=lambda weights: {}):
    config, weights = random_drafter(variant)
    config |= {} if variant.startswith(("eagle1", "qk-norm")) else PORTABLE
    config = {key: value for key, value in (config | (fields or {})).items() if value is not ...}
    return save(folder, config, without(weights, *drop) | change(weights))


def verdicts(report):
    return {engine.engine.replace("@1.0", "").replace("@1.4", ""): engine.verdict for engine in report.engines}


def absolute(weights):
    return {"d2t": weights["t2d"].nonzero()[:, 0]}


GENERAL = {
    Code.TENSOR_MISSING: {"drop": [V_PROJ]},
    Code.TENSOR_UNKNOWN: {"change": lambda w: {"mystery.weight": torch.ones(3)}},
    Code.TENSOR_SHAPE: {"change": lambda w: {V_PROJ: w[V_PROJ][:-1]}},
    Code.NOT_FINITE: {"change": lambda w: {V_PROJ: w[V_PROJ] / 0}},
    Code.NORM_MISSING: {"fields": {"norm_before_fc": True}},
    Code.HEAD_MISSING: {"drop": ["lm_head.weight"]},
    Code.MAP_MISSING: {"drop": ["d2t"]},
    Code.MAP_ABSOLUTE: {"change": absolute},
    Code.MAP_INVALID: {"change": lambda w: {"d2t": w["d2t"] + 40}},
    Code.EMBEDDING_MISSING: {"variant": "narrow", "drop": ["embed_tokens.weight"]},
    Code.TAPS_INVALID: {"fields": {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}},
}
WARNINGS = {
    Code.CONFIG_CONTRADICTED: {"variant": "norm-before-fc", "fields": {"norm_before_fc": False}},
    Code.LAYER_COUNT: {"fields": {"num_hidden_layers": 8}},
    Code.VALUE_ASSUMED: {"fields": {"rope_theta": ...}},
    Code.UNTRAINED: {"change": lambda w: {V_PROJ: 0 * w[V_PROJ]}},
    Code.TIED_HEAD: {"fields": {"tie_word_embeddings": True}},
    Code.OWN_EMBEDDING: {"variant": "own-embedding"},
}


def test_a_sound_drafter_passes(cli, target, tmp_path):
    result = cli("check", broken(tmp_path), "--target", target, "--format", "json")
    assert result.code == 0
    assert [engine["verdict"] for engine in result.json["engines"]] == [FINE] * 6 + [STOP]  # llama.cpp needs GGUF


@pytest.mark.parametrize("code", GENERAL, ids=lambda code: code.name)
def test_errors_that_no_engine_escapes(target, tmp_path, code):
    report = eaglekit.check(broken(tmp_path, **GENERAL[code]), target)
    finding = next(finding for finding in report.findings if finding.code is code and not finding.engine)
    assert (report.exit_code, finding.severity) == (1, "error")
    assert finding.fix and finding.consequence and finding.found
    assert verdicts(report)["vllm@0.35"] != FINE


@pytest.mark.parametrize("code", WARNINGS, ids=lambda code: code.name)
def test_warnings(target, tmp_path, code):
    report = eaglekit.check(broken(tmp_path, **WARNINGS[code]), target)
    assert code in codes(report, "warning")


@pytest.mark.parametrize("draw", [lambda t: t.normal_(0, 0.02), lambda t: t.uniform_(-0.1, 0.1)])
def test_a_fresh_initialisation_is_noticed(tmp_path, draw):
    config, weights = random_drafter(intermediate_size=4096)
    assert Code.UNTRAINED not in codes(eaglekit.inspect(save(tmp_path / "a", config, weights)), "warning")
    torch.manual_seed(0)
    draw(weights["layers.0.mlp.up_proj.weight"])
    assert Code.UNTRAINED in codes(eaglekit.inspect(save(tmp_path / "b", config, weights)), "warning")


ALL_VLLM = ("vllm@0.11", "vllm@0.32+gpu", "vllm@0.32+cpu", "vllm@0.35")
NESTED = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}
SGLANG_EAGLE = {"architectures": ["LlamaForCausalLMEagle"]}
PARAMETERS = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
# The fault, its code, and the verdict of each engine that is not fine with it.
BY_ENGINE = {
    "tied flag": ({"fields": {"tie_word_embeddings": True}}, Code.TIED_HEAD, {"sglang": LOSS}),
    "trained table": (
        {"variant": "own-embedding"},
        Code.TABLE_REPLACED,
        {"vllm@0.11": LOSS, "sglang": LOSS, "trtllm": LOSS},
    ),
    "trained full head": ({"variant": "full-vocabulary"}, Code.TABLE_REPLACED, {"vllm@0.11": LOSS}),
    "top-level taps": ({"variant": "other-taps"}, Code.ENGINE_TAPS, {"vllm@0.11": LOSS, "sglang": LOSS}),
    "nested taps": ({"fields": NESTED}, Code.ENGINE_TAPS, dict.fromkeys(ALL_VLLM, LOSS)),
    "nested default": (
        {"fields": {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}},
        Code.ENGINE_TAPS,
        {"vllm@0.32+cpu": LOSS},
    ),
    "four taps": (
        {"variant": "four-taps"},
        Code.ENGINE_TENSOR,
        dict.fromkeys((*ALL_VLLM, "sglang"), STOP) | {"trtllm": CRASH},
    ),
    "target's name": (
        {"fields": {"architectures": ["Qwen2ForCausalLM"]}},
        Code.ARCHITECTURE,
        dict.fromkeys((*ALL_VLLM, "sglang"), STOP),
    ),
    "layer count": (
        {"fields": {"num_hidden_layers": 8}},
        Code.UNINITIALISED,
        dict.fromkeys((*ALL_VLLM[1:], "sglang", "trtllm"), LOSS),
    ),
    "rope_parameters": ({"fields": PARAMETERS}, Code.ENGINE_ROPE, {"vllm@0.11": LOSS}),
    "norm_before_residual": ({"variant": "norm-before-residual"}, Code.ENGINE_OPTION, {"sglang": LOSS, "trtllm": LOSS}),
    "norm_before_fc": ({"variant": "norm-before-fc"}, Code.ENGINE_OPTION, {"vllm@0.11": STOP, "trtllm": LOSS}),
    "norm_output": ({"variant": "norm-output"}, Code.ENGINE_OPTION, {"vllm@0.11": LOSS}),
    "context": ({"fields": {"max_position_embeddings": 512}}, Code.CONTEXT, {"sglang": STOP}),
    "null width": (
        {"fields": {"target_hidden_size": None}},
        Code.ENGINE_CONFIG,
        dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), STOP),
    ),
    "no map": ({"drop": ["d2t"]}, Code.ENGINE_MAP, dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), LOSS)),
    "absolute map": ({"change": absolute}, Code.ENGINE_MAP, dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), CRASH)),
    "needless map": (
        {"variant": "shared-head", "change": lambda w: {"d2t": torch.zeros(64, dtype=torch.long)}},
        Code.ENGINE_TENSOR,
        dict.fromkeys(ALL_VLLM[1:], STOP),
    ),
    "fc bias": (
        {"variant": "eagle1-fc-bias"},
        Code.ENGINE_BIAS,
        dict.fromkeys(ALL_VLLM, LOSS) | {"vllm@0.11": STOP, "sglang": STOP, "trtllm": STOP},
    ),
    "no fc bias": (
        {"variant": "eagle1", "fields": SGLANG_EAGLE},
        Code.UNINITIALISED,
        dict.fromkeys((*ALL_VLLM, "trtllm"), STOP) | {"sglang": LOSS},
    ),
    "layer_types": (
        {"variant": "eagle1", "fields": {"model_type": "qwen2"}},
        Code.ENGINE_CONFIG,
        dict.fromkeys((*ALL_VLLM, "sglang", "trtllm"), STOP),
    ),
}


@pytest.mark.parametrize("name", BY_ENGINE)
def test_each_engines_reading(target, tmp_path, name):
    fault, code, expected = BY_ENGINE[name]
    draft = broken(tmp_path, **fault)
    report = eaglekit.check(draft, target, engines=["vllm@0.11", "vllm@0.32", "vllm", "sglang", "trtllm"])
    assert {engine: verdict for engine, verdict in verdicts(report).items() if verdict != FINE} == expected
    assert code in codes(report)


def test_without_an_engine_an_error_that_one_escapes_is_a_warning(target, tmp_path):
    report = eaglekit.check(broken(tmp_path, "norm-before-residual"), target)
    assert report.passed
    assert Code.ENGINE_OPTION in codes(report, "warning")
    assert not eaglekit.check(broken(tmp_path, fields={"target_hidden_size": None}), target).passed


def test_a_prefix_stops_vllm_but_not_sglang(target, tmp_path):
    config, weights = random_drafter()
    report = eaglekit.check(save(tmp_path, config | PORTABLE, renamed(weights, ("layers.", "model.layers."))), target)
    assert (verdicts(report)["vllm@0.35"], verdicts(report)["sglang"]) == (STOP, FINE)


def test_a_version_between_profiles_must_satisfy_both(target, tmp_path):
    report = eaglekit.check(broken(tmp_path, "norm-output"), target, engines=["vllm@0.20.1"])
    assert list(verdicts(report)) == list(ALL_VLLM[:3])
    assert not report.passed
    assert "both vllm@0.11 and vllm@0.32" in report.notes[0]


@pytest.mark.parametrize("change", [{"hidden_size": 64}, {"vocab_size": 1000}])
def test_a_wrong_target(target, tmp_path, change):
    report = eaglekit.check(broken(tmp_path / "a"), target_config(tmp_path / "other", target, **change))
    assert codes(report) == {Code.WRONG_TARGET}


def test_a_shallow_target_gets_valid_taps(zoo, tmp_path):
    _, shallow = zoo.target("shallow")
    (finding,) = (f for f in eaglekit.check(broken(tmp_path), shallow).findings if f.code is Code.TAPS_INVALID)
    assert "too shallow" in finding.message
    assert "--taps 1,2,3 " in finding.fix
    assert eaglekit.convert(
        tmp_path, tmp_path.with_name("shallow-out"), shallow, overrides=Overrides(taps=(1, 2, 3))
    ).passed


def test_an_untappable_target_names_the_engines_that_can(target, tmp_path):
    gemma = target_config(tmp_path / "gemma", target, model_type="gemma3_text")
    (finding,) = (f for f in eaglekit.check(broken(tmp_path / "a"), gemma, engines=["vllm"]).findings if f.engine)
    assert (finding.code, finding.fix) == (Code.UNTAPPABLE, "Serve it with sglang@1.0.")


def test_kv_geometry_matters_to_old_vllm_on_mixed_attention(target, tmp_path):
    mixed = target_config(tmp_path / "mixed", target, layer_types=["sliding_attention", "full_attention"] * 4)
    draft = broken(tmp_path / "a", "wide-heads")
    assert eaglekit.check(draft, target, engines=["vllm@0.11"]).passed
    assert eaglekit.check(draft, mixed, engines=["vllm@0.32"]).passed
    refused = eaglekit.convert(draft, tmp_path / "b", mixed, options=Conversion(engines=("vllm@0.11",)))
    assert codes(refused) == {Code.KV_GEOMETRY}
    assert "head_dim" in refused.findings[0].fix


def test_the_launch_command_names_the_method_and_keeps_paths_as_text(target, tmp_path):
    draft = broken(tmp_path / "eagle-3 it's $(x)")
    report = eaglekit.check(draft, target, engines=["vllm"])
    assert Code.METHOD_GUESSED in codes(report, "warning")
    assert (
        shlex.split(report.engines[0].launch)[4]
        == f'{{"method": "eagle3", "model": "{draft}", "num_speculative_tokens": 3}}'
    )


def test_pipeline_parallelism_needs_the_embedding(target, tmp_path):
    draft, serving, engines = broken(tmp_path / "a"), Serving(pipeline_parallel=True), ("vllm@0.11", "vllm@0.32")
    assert set(verdicts(eaglekit.check(draft, target, engines=engines, serving=serving)).values()) == {LOSS, STOP}
    assert eaglekit.convert(draft, tmp_path / "b", target, options=Conversion(engines=engines), serving=serving).passed
    assert eaglekit.check(tmp_path / "b", target, engines=engines, serving=serving).passed


@pytest.mark.parametrize("edit", [{"norm_before_residual": True}, {"rope_parameters": {"rope_theta": 7.0}}])
def test_an_edited_output_is_a_finding(target, tmp_path, edit):
    eaglekit.convert(broken(tmp_path / "a"), tmp_path / "b", target)
    layouts.edit_config(tmp_path / "b", **edit)
    assert Code.CONFIG_EDITED in codes(eaglekit.check(tmp_path / "b", target))
    assert eaglekit.convert(tmp_path / "b", tmp_path / "c", target).passed
    assert eaglekit.check(tmp_path / "c", target, engines=["vllm"]).passed


def test_validate_measures_an_engines_misreading(zoo):
    pair = zoo.pair("llama", "norm-before-residual")
    layouts.edit_config(pair.draft, **PORTABLE)
    trained, misread = zoo.validate(pair), zoo.validate(pair, options={"engine": "sglang"})
    assert trained.passed
    assert codes(misread) == {Code.ENGINE_OPTION}
    assert misread.acceptance.acceptance_length < trained.acceptance.acceptance_length
    assert zoo.validate(pair, options={"engine": "llamacpp"}).acceptance is None
