"""Each static fault trips its rule, in the engines that it concerns and no others."""

import shlex
import shutil

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, Overrides, Serving
from tests.support import layouts
from tests.support.drafters import random_drafter, save
from tests.support.faults import BY_ENGINE, GENERAL, PORTABLE, WARNINGS, broken
from tests.support.layouts import renamed, target_config
from tests.support.zoo import FINE, STOP, codes


def verdicts(report):
    return {engine.engine.replace("@1.0", "").replace("@1.4.0rc1", ""): engine.verdict for engine in report.engines}


def test_a_sound_drafter_passes(cli, target, tmp_path):
    config, weights = random_drafter()
    result = cli(
        "check",
        save(tmp_path, config | PORTABLE, renamed(weights, ("layers.0", "midlayer"))),
        "--target",
        target,
        "--format",
        "json",
    )
    assert result.code == 0
    assert [engine["engine"] for engine in result.json["engines"] if engine["verdict"] != FINE] == ["llamacpp"]  # GGUF


@pytest.mark.parametrize("code", GENERAL, ids=lambda code: code.name)
def test_errors_that_no_engine_escapes(target, tmp_path, code):
    report = eaglekit.check(broken(tmp_path, **GENERAL[code]), target)
    finding = next(finding for finding in report.findings if finding.code is code and not finding.engine)
    assert (report.exit_code, finding.severity) == (1, "error")
    assert finding.fix and finding.consequence and finding.found
    assert verdicts(report)["vllm@0.36"] != FINE


@pytest.mark.parametrize("code", WARNINGS, ids=lambda code: code.name)
def test_warnings(target, tmp_path, code):
    report = eaglekit.check(broken(tmp_path, **WARNINGS[code]), target)
    assert code in codes(report, "warning")


@pytest.mark.parametrize("draw", [lambda t: t.normal_(0, 0.02), lambda t: t.uniform_(-0.1, 0.1)])
def test_a_fresh_initialisation_is_noticed(tmp_path, draw):
    config, weights = random_drafter(intermediate_size=4096)
    assert Code.UNTRAINED not in codes(eaglekit.inspect(save(tmp_path / "a", config, weights)))
    torch.manual_seed(0)
    draw(weights["layers.0.mlp.up_proj.weight"])
    report = eaglekit.inspect(save(tmp_path / "b", config, weights))
    assert (report.exit_code, codes(report)) == (2, {Code.UNTRAINED})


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
    assert (verdicts(report)["vllm@0.36"], verdicts(report)["sglang"]) == (STOP, FINE)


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


def test_pipeline_parallelism_needs_the_embedding_where_the_last_stage_lacks_it(target, tmp_path):
    theirs = target_config(tmp_path / "target", target, architectures=["GraniteForCausalLM"], model_type="granite")
    draft, serving = broken(tmp_path / "a", "eagle1"), Serving(pipeline_parallel=True)
    assert eaglekit.check(draft, target, engines=["vllm"], serving=serving).passed
    assert eaglekit.check(draft, theirs, engines=["vllm@0.36"], serving=serving).passed  # its loader builds one
    assert codes(eaglekit.check(draft, theirs, engines=["vllm@0.35"], serving=serving)) == {Code.EMBEDDING_MISSING}
    shutil.copy(target / "model.safetensors", theirs)
    assert eaglekit.convert(
        draft, tmp_path / "b", theirs, options=eaglekit.Conversion(engines=("vllm@0.35",)), serving=serving
    ).passed
    assert eaglekit.check(tmp_path / "b", theirs, engines=["vllm@0.35"], serving=serving).passed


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
