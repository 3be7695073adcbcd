"""A printed command means the run that printed it."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

import eaglekit
from eaglekit.trace.format import read_trace, write_trace
from tests.support import targets
from tests.support.recipes import write_recipe
from tests.support.zoo import recorded, runtime

SYSTEM = "be brief, it's $HOME"


def printed(result, start):
    return shlex.split(next(line for line in result.out.splitlines() if line.strip().startswith(start)))


@pytest.fixture
def shaping(zoo, tmp_path):
    (tmp_path / "own.jinja").write_text(f"{{{{ mood }}}}{targets.TEMPLATE}")
    return [
        *("--prompts", zoo.many, "--limit", 8, "--system", SYSTEM, "--chat-template", tmp_path / "own.jinja"),
        *("--template-option", "mood=glad", "--max-new-tokens", 12, "-k", 2, "--trust-remote-code", "--no-cache"),
    ]


def test_the_diagnose_that_is_suggested_measures_the_same(cli, pair, shaping, tmp_path):
    failing = ("validate", pair.draft, "--target", pair.target, *shaping, "--min-acceptance-length", 2.99)
    result = cli(*failing, "--report", tmp_path / "r.json")
    validated, words = json.loads((tmp_path / "r.json").read_text()), printed(result, "eaglekit diagnose")
    assert "--trust-remote-code" in words
    diagnosed = cli(*words[1:], "--format", "json").json
    assert all(diagnosed["acceptance"][key] == validated["acceptance"][key] for key in ("k", "drafts", "accepted"))
    assert diagnosed["fingerprints"] == validated["fingerprints"]

    script = f"printf '%s\\0' {validated['next_steps'][0]['command']}"
    variables = {"SYSTEM_PROMPT": SYSTEM, "TEMPLATE_MOOD": "glad"}
    filled = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True, check=True)
    assert filled.stdout.split("\0")[:-1] == words
    assert subprocess.run(["bash", "-c", script], env={}, capture_output=True, check=False).returncode


def test_the_server_is_given_the_template_and_the_trust(cli, pair, shaping, tmp_path):
    result = cli("validate", pair.draft, "--target", pair.target, *shaping, "--draft-cost", 0.01)
    words = printed(result, "vllm serve")
    assert words[words.index("--chat-template") + 1] == str(tmp_path / "own.jinja")
    assert "--trust-remote-code" in words


def test_a_launch_names_the_target_that_was_given_and_not_the_one_recorded(cli, zoo, pair, tmp_path):
    moved = shutil.copytree(pair.target, tmp_path / "moved")
    result = cli("validate", pair.draft, "--target", moved, "--trace", zoo.trace(), "--draft-cost", 0.01)
    assert printed(result, "vllm serve")[2] == str(moved)


def test_a_launch_keeps_the_revision_that_a_trace_was_recorded_at(cli, zoo, pair, tmp_path):
    trace, commit = read_trace(zoo.trace()), "c0ffee" + "0" * 34
    on_the_hub = replace(trace.target, name="acme/tiny")
    write_trace(tmp_path / "t", replace(trace, target=on_the_hub, details={**trace.details, "revision": commit}))
    words = printed(cli("validate", pair.draft, "--trace", tmp_path / "t", "--draft-cost", 0.01), "vllm serve")
    assert (words[2], words[words.index("--revision") + 1]) == ("acme/tiny", commit)


def test_a_block_drafter_has_its_trained_k_in_every_command(cli, zoo, tmp_path):
    block = zoo.pair("llama", "dflash")
    models, measuring = (block.draft, "--target", block.target), ("--prompts", zoo.prompts, "--max-new-tokens", 8)
    shared = {"decoding": {"temperature": 0.5, "max_new_tokens": 8}, "prompts": {"file": zoo.prompts}}
    recipe = write_recipe(
        tmp_path / "r.yaml", draft=block.draft, target=block.target, output=tmp_path / "rel", **shared
    )
    for arguments in [
        ("check", *models),
        ("convert", *models, "--out", tmp_path / "plain"),
        ("convert", *models, "--out", tmp_path / "by recipe", "--recipe", recipe),
        ("validate", *models, *measuring, "--temperature", 0.5),
        ("run", recipe),
    ]:
        report = cli(*arguments, "--format", "json").json
        launch = next(each["launch"] for each in report["engines"] if each["engine"] == "vllm@0.36")
        assert '"num_speculative_tokens": 4' in launch, arguments
        assert report.get("settings", {}).get("k", 4) == 4, arguments


def test_a_baseline_brings_its_k(zoo, pair, tmp_path):
    (tmp_path / "base.json").write_text(eaglekit.render(zoo.validate(pair, k=2), "json"))
    report = zoo.validate(pair, options={"gates": eaglekit.Gates(baseline=tmp_path / "base.json")})
    assert (report.settings["k"], report.baseline.change) == (2, 0)


def launches(report):
    return {each.engine: shlex.split(each.launch) for each in report.engines if each.launch}


def value_of(flag, words):
    return words[words.index(flag) + 1] if flag in words else None


@pytest.mark.parametrize(("dtype", "launched"), [("bfloat16", "bfloat16"), ("float32", None), ("auto", None)])
def test_a_launch_has_the_half_precision_that_was_measured(zoo, pair, tmp_path, dtype, launched):
    eaglekit.convert(pair.draft, tmp_path / "out", pair.target, options=eaglekit.Conversion(engines=("vllm", "sglang")))
    converted = replace(pair, draft=tmp_path / "out")
    commands = launches(zoo.validate(converted, options={"runtime": runtime(dtype=dtype)}, max_new_tokens=6))
    assert value_of("--dtype", commands["vllm@0.36"]) == launched
    assert value_of("--dtype", commands["sglang@1.0"]) == (launched or "float16")


def test_a_release_is_launched_as_its_trace_was_recorded(zoo, pair, tmp_path):
    overrides, sampling = {"max_position_embeddings": 1024}, {"temperature": 0.5, "top_p": 0.9, "top_k": 0}
    recorded(
        pair.target,
        tmp_path / "trace",
        eaglekit.Prompts(file=zoo.prompts),
        decoding=eaglekit.Decoding(max_new_tokens=12, **sampling),
        serving=eaglekit.Serving(hf_overrides=overrides),
    )
    models = {"draft": pair.draft, "target": pair.target, "trace": tmp_path / "trace"}
    released = eaglekit.run(write_recipe(tmp_path / "r.yaml", output=tmp_path / "out", **models))
    for report in (released, eaglekit.validate(None, pair.draft, trace=tmp_path / "trace")):
        words = launches(report)["vllm@0.36"]
        assert json.loads(value_of("--hf-overrides", words)) == overrides
        assert json.loads(value_of("--override-generation-config", words)) == sampling
    assert "--override-generation-config" in (tmp_path / "out" / "README.md").read_text()


def test_the_diagnose_after_a_recipes_gate_has_the_baselines_k(zoo, pair, tmp_path):
    measured = eaglekit.validate(None, pair.draft, trace=zoo.trace(), decoding=eaglekit.Decoding(k=2))
    (tmp_path / "base.json").write_text(eaglekit.render(measured, "json"))
    gates = {"baseline": tmp_path / "base.json", "min_acceptance_length": 2.99}
    recipe = write_recipe(tmp_path / "r.yaml", draft=pair.draft, target=pair.target, trace=zoo.trace(), gates=gates)
    (step,) = eaglekit.run(recipe).next_steps
    assert value_of("-k", shlex.split(step.command)) == "2"
