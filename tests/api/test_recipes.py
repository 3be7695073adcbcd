"""Recipes: read strictly, run whole, and every shipped one tried on stand-ins."""

import os
import shutil

import jsonschema
import pytest
import yaml

import eaglekit
from eaglekit import EaglekitError
from eaglekit.recipe import read_recipe
from tests.support.drafters import random_drafter, save
from tests.support.layouts import contents
from tests.support.paths import ROOT
from tests.support.quantize import quantize
from tests.support.recipes import write_recipe

SHIPPED = sorted(set((ROOT / "recipes").glob("*.yaml")) - {ROOT / "recipes" / "graft-mtp-head.yaml"})  # see test_heads
# The family, drafter and quantization that stand in for each shipped job.
STAND_INS = {
    "smollm2-eagle3": ("llama", "eagle3", None),
    "qwen2-eagle": ("qwen2", "eagle1-qwen2", None),
    "qwen2-eagle3-gptq": ("qwen2", "eagle3", "gptq"),
    "llama4-eagle": ("llama4-vision", "llama4", None),
    "llama3.1-w8a8": ("llama", "eagle3", "W8A8"),
    "llama3.1-eagle": ("llama", "eagle1", None),
    "llama3.1-eagle3": ("llama", "eagle3", None),
    "llama3.1-speculator": ("llama", "norm-before-residual", None),
    "qwen3-speculator": ("qwen3", "eagle3", None),
    "gpt-oss-speculator": ("gpt-oss", "eagle3", None),
}


@pytest.fixture
def common(zoo, pair):
    quick = {"prompts": {"file": zoo.prompts}, "decoding": {"max_new_tokens": 16}, "runtime": {"device": "cpu"}}
    return {"version": 1, "target": pair.target, "draft": pair.draft, **quick}


@pytest.mark.quick(2)
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_recipes_on_stand_ins(zoo, common, tmp_path, path):
    recipe = yaml.safe_load(path.read_text())
    jsonschema.validate(recipe, eaglekit.schema("recipe"))
    assert recipe["status"].startswith(("Run", "Not run"))
    for job in recipe.get("drafters", [recipe]):
        family, variant, method = STAND_INS[job["name"]]
        pair = zoo.pair(family, variant)
        if method:
            quantize(pair.target, tmp_path / "quantized", method)
        job |= {
            "draft": pair.draft,
            "target": tmp_path / "quantized" if method else pair.target,
            "gates": {"min_acceptance_length": 1.1},
        }
        job.get("overrides", {}).update(taps=[2, 4, 5])
    report = eaglekit.run(
        write_recipe(tmp_path / "recipes" / path.name, **recipe | {key: common[key] for key in ("prompts", "decoding")})
    )
    assert report.passed, report.findings
    for job in read_recipe(tmp_path / "recipes" / path.name):
        served = job.convert.target_out or job.target
        assert eaglekit.check(job.output, served, engines=job.convert.engines, serving=job.serving).passed


def test_the_output_is_put_in_place_only_if_all_pass(cli, common, tmp_path):
    failing = write_recipe(tmp_path / "failing.yaml", **common, output="out", gates={"min_acceptance_length": 3.9})
    assert (cli("run", failing).code, os.listdir(tmp_path)) == (1, ["failing.yaml"])
    result = cli("run", write_recipe(tmp_path / "passing.yaml", **common, output="out"), "--format", "json")
    assert (result.code, result.json["conversion"]["written"]) == (0, True)
    assert result.json["acceptance"]["acceptance_length"] > 1.1
    before = contents(tmp_path / "out")
    assert (cli("run", failing).code, contents(tmp_path / "out")) == (1, before)


def test_one_failure_in_a_fleet_hides_nothing(cli, common, tmp_path):
    useless = save(tmp_path / "useless", *random_drafter(seed=3))
    fleet = [
        {"name": "absent", "draft": "./absent", "output": "a"},
        {"name": "useless", "draft": useless, "output": "b"},
        {"name": "good", "output": "c", "decoding": {"k": 2}},
    ]
    result = cli(
        "run",
        write_recipe(tmp_path / "fleet.yaml", **common, drafters=fleet),
        "--format",
        "json",
        "--report",
        tmp_path / "r.html",
    )
    assert result.code == 1
    assert [(report["name"], report["passed"]) for report in result.json["reports"]] == [
        ("absent", False),
        ("useless", False),
        ("good", True),
    ]
    assert [result.json["reports"][2]["settings"][key] for key in ("k", "max_new_tokens")] == [2, 16]
    assert [(tmp_path / name).exists() for name in "abc"] == [False, False, True]
    jsonschema.validate(result.json, eaglekit.schema("report"))


def test_paths_are_relative_to_the_recipe_however_it_is_saved(common, zoo, pair, tmp_path, monkeypatch):
    home = tmp_path / "mes modèles"
    shutil.copytree(pair.draft, home / "brouillon")
    shutil.copy(zoo.prompts, home / "les invites.jsonl")
    path = write_recipe(
        home / "r.yaml",
        **common | {"draft": "brouillon", "prompts": {"file": "les invites.jsonl"}},
        output="sortie",
        gates=None,
    )
    path.write_bytes(("\n" + path.read_text()).replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    assert eaglekit.run("mes modèles/r.yaml").passed
    assert (home / "sortie" / "config.json").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "gates: {min_acceptence_length: 2}",
            "unknown key gates.min_acceptence_length. Did you mean min_acceptance_length",
        ),
        ("engines: [vllm]", "Did you mean convert.engines"),
        ("drafters: [{ouput: x}]", "Did you mean output"),
        ("decoding: {k: many}", "decoding.k: Input should be a valid integer"),
        ("decoding: {k: 0}", "k must be from 1"),
        ("version: 2", "newer version"),
        ("draft: a\ndraft: b", "appears twice"),
        ("draft: [", "not valid YAML"),
        ("draft: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("runtime: {trust_remote_code: true}", "may not grant"),
        ("drafters: [{output: x}, {output: x}]", "same output"),
        ("", "does not hold a recipe"),
    ],
)
def test_bad_recipes(tmp_path, text, said):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(EaglekitError, match=said):
        eaglekit.run(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("gates:\n  min_acceptance_length:\n", "gates.min_acceptance_length"),
        ("gates:\n  baseline:  # to come\n", "gates.baseline"),
        ("gates: {baseline: ''}\n", "gates.baseline"),
        ("gates: {require_engine: }\n", "gates.require_engine"),
        (
            "gates: {min_acceptance_length: 3.9}\ndrafters: [{gates: {min_acceptance_length: }}]",
            "drafters.0.gates.min_",
        ),
    ],
)
def test_a_blank_gate_is_an_error(cli, common, tmp_path, text, key):
    recipe = write_recipe(tmp_path / "r.yaml", **common, output="out")
    recipe.write_text(recipe.read_text() + text)
    result = cli("run", recipe)
    assert (result.code, key in result.err, os.listdir(tmp_path)) == (2, True, ["r.yaml"])


def test_null_switches_a_gate_off(common, tmp_path):
    gates = {"min_acceptance_length": 3.9, "min_position_rates": [0.99], "baseline": "absent.json"}
    fleet = [{"gates": dict.fromkeys(gates)}, {"gates": {"baseline": None}}]
    report = eaglekit.run(write_recipe(tmp_path / "r.yaml", **common, gates=gates, drafters=fleet))
    assert [child.exit_code for child in report.reports] == [0, 1]
