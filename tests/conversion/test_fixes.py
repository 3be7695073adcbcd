"""A fix that we print must work: doing as it says clears its finding."""

import re
import shlex

import pytest

import eaglekit
from eaglekit import Code, Conversion
from eaglekit.findings import Remedy
from tests.support import quantize
from tests.support.drafters import VARIANTS, random_drafter, save
from tests.support.faults import BY_ENGINE, GENERAL, WARNINGS, broken
from tests.support.layouts import target_config
from tests.support.zoo import codes

ENGINES = ("vllm@0.11", "vllm@0.24", "vllm@0.32+cpu", "vllm", "sglang@0.5.8", "sglang", "trtllm", "llamacpp")
RELEASE = r"(?:vllm|sglang|trtllm)@[\w.+]*\w|llamacpp"
FAULTS = {name: fault for name, (fault, _, _) in BY_ENGINE.items()} | {
    name: {"variant": name} for name in VARIANTS if name not in ("llama4", "hass-norms")
}


def converts(draft, target, engine, out, **options):
    """And the engine is then fine with it."""
    conversion = Conversion(engines=(engine,), **options)
    if not eaglekit.convert(draft, out, target, options=conversion, overwrite=True).passed:
        return False
    return eaglekit.check(out, options.get("target_out", target), engines=[engine]).passed


def assert_advice_holds(draft, target, engine, folder):
    findings = [each for each in eaglekit.check(draft, target, engines=[engine]).findings if each.engine]
    for found in findings:
        if found.gone_from:
            assert found.code not in codes(eaglekit.check(draft, target, engines=[found.gone_from])), found
    advice = {(each.remedy, each.fix.partition(" This is gone")[0]) for each in findings if each.severity == "error"}
    out = folder / re.sub(r"\W", "", engine)
    for remedy, fix in advice:
        assert (remedy is not None) == fix.startswith("Convert it for this engine"), fix
        if remedy is Remedy.CONVERT_WITH_OVERLAY:
            assert converts(draft, target, engine, out, target_out=folder / "overlay")
        elif remedy is Remedy.CONVERT:
            assert converts(draft, target, engine, out), (engine, fix)
        elif fix.startswith("No exact conversion exists"):
            assert not converts(draft, target, engine, out), (engine, fix)
            for other in re.findall(RELEASE, fix.partition("can write it for")[2]):
                assert (folder / other).exists() or converts(draft, target, other, folder / other), (other, fix)
    return {fix for _, fix in advice}


@pytest.mark.quick(14)
@pytest.mark.parametrize("name", FAULTS)
def test_advice_on_an_engines_error(target, tmp_path, name):
    draft = broken(tmp_path / "draft", **FAULTS[name])
    fixes = [assert_advice_holds(draft, target, engine, tmp_path) for engine in ENGINES]
    assert any(fixes)  # llama.cpp, at least, needs another file


def test_advice_that_needs_an_overlay(target, tmp_path):
    quantize.quantize(target, tmp_path / "quantized", "W8A8")
    fixes = assert_advice_holds(broken(tmp_path / "draft"), tmp_path / "quantized", "vllm@0.11", tmp_path)
    assert any("--target-out DIR" in fix for fix in fixes)


def test_the_next_step_has_the_overlay_that_it_needs(cli, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantize.quantize(target, tmp_path / "quantized", "W8A8")
    (step,) = eaglekit.check(broken(tmp_path / "draft"), "quantized", engines=["vllm@0.11"]).next_steps
    assert cli(*shlex.split(step.command)[1:]).code == 0
    assert eaglekit.check("draft-converted", "draft-target", engines=["vllm@0.11"]).passed


def printed(result, code):
    return next((found for found in result.json["findings"] if found["code"] == code and not found["engine"]), None)


# The fault, its code, the option that its fix must name, and that option as a user would complete it.
OPTIONS = {
    "taps": ({}, Code.VALUE_ASSUMED, "--taps", "--taps 2,4,5"),
    "rope": (
        {"variant": "other-taps", "fields": {"rope_theta": ...}},
        Code.VALUE_ASSUMED,
        "--rope-theta",
        "--rope-theta 500",
    ),
    "invalid taps": (GENERAL[Code.TAPS_INVALID], Code.TAPS_INVALID, "--taps 1,4,7", None),
    "head": (GENERAL[Code.HEAD_MISSING], Code.HEAD_MISSING, "--set head=target", None),
    "norm": (GENERAL[Code.NORM_MISSING], Code.NORM_MISSING, "--set norm_before_fc=false", None),
    "zeros": (
        {"drop": ["t2d"], "change": lambda weights: {"d2t": 0 * weights["d2t"]}},
        Code.MAP_INVALID,
        "--set token_map=offsets",
        None,
    ),
    "lost map": ({"drop": ["d2t", "t2d"]}, Code.TENSOR_MISSING, "--set token_map=FILE", "--set token_map=ids.txt"),
    "embedding": (WARNINGS[Code.OWN_EMBEDDING], Code.OWN_EMBEDDING, "--set embedding=target", None),
    "trainer": (
        {"variant": "other-taps", "fields": {"architectures": ["NovelDraftModel"]}},
        Code.VALUE_ASSUMED,
        "--from original",
        None,
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_in_a_fix(cli, target, tmp_path, monkeypatch, name):
    fault, code, named, completed = OPTIONS[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(4, 60))))
    command = ["check", broken(tmp_path / "draft", **fault), "--target", target, "--format", "json"]
    assert named in printed(cli(*command), code)["fix"]
    mended = cli(*command, *shlex.split(completed or named))
    assert mended.code != 2
    assert printed(mended, code) is None


@pytest.mark.parametrize("code", [Code.MAP_MISSING, Code.MAP_ABSOLUTE, Code.LAYER_COUNT, Code.TIED_HEAD])
def test_a_fault_of_the_files_that_convert_mends(cli, target, tmp_path, code):
    draft = broken(tmp_path / "draft", **(GENERAL | WARNINGS)[code])
    assert printed(cli("check", draft, "--target", target, "--format", "json"), code)["fix"].startswith("Convert it")
    assert cli("convert", draft, tmp_path / "out", "--target", target).code == 0
    assert printed(cli("check", tmp_path / "out", "--target", target, "--format", "json"), code) is None


def test_serving_with_the_release_that_a_fix_names(target, tmp_path):
    gemma = target_config(tmp_path / "gemma", target, model_type="gemma3_text", architectures=["Gemma3ForCausalLM"])
    draft = broken(tmp_path / "draft")
    (found,) = (each for each in eaglekit.check(draft, gemma, engines=["vllm"]).findings if each.engine)
    assert (found.code, found.fix) == (Code.UNTAPPABLE, "Serve it with sglang@1.0.")
    assert eaglekit.check(draft, gemma, engines=["sglang@1.0"]).passed


def test_training_as_a_fix_says(target, tmp_path):
    config, weights = random_drafter("norm-before-residual")
    (found, *_) = (
        f
        for f in eaglekit.check(save(tmp_path / "a", config, weights), target, engines=["sglang"]).findings
        if f.engine
    )
    assert "train it without norm_before_residual" in found.fix
    retrained = save(tmp_path / "b", config | {"norm_before_residual": False}, weights)
    assert converts(retrained, target, "sglang", tmp_path / "out")
