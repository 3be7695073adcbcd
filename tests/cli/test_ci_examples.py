"""The GitHub Action and the GitLab job: their own shell steps, run on a tiny target."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from eaglekit.recording.local import LocalTarget
from eaglekit.trace.format import read_trace
from tests.support import processes
from tests.support.drafters import save
from tests.support.layouts import without
from tests.support.mock_hub import COMMIT, TOKEN, mock_hub
from tests.support.paths import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def shell(script, folder, **variables):
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env=processes.environment(PATH=path, **variables),
        check=False,
    ).returncode


def step_variables(step, given):
    assert "${{" not in step["run"]  # inputs reach the shell only as variables
    inputs = {name: given.get(name.replace("-", "_"), each.get("default")) for name, each in ACTION["inputs"].items()}
    return {
        name: str(inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]]) for name, value in step["env"].items()
    }


def run_action(folder, **given):
    files = {
        "RUNNER_TEMP": str(folder),
        "GITHUB_OUTPUT": str(folder / "outputs"),
        "GITHUB_STEP_SUMMARY": str(folder / "summary"),
    }
    for step in (step for step in ACTION["runs"]["steps"] if "run" in step and "if" not in step):
        if code := shell(step["run"], folder, **step_variables(step, given), **files):
            break
    return code, outputs(folder)


def test_the_action(zoo, pair, tmp_path):
    draft = shutil.copytree(pair.draft, tmp_path / "my $(touch hacked) drafter")
    inputs = {"target": pair.target, "draft": draft, "prompts": zoo.prompts, "max_new_tokens": 24, "engine": "vllm"}
    code, outputs = run_action(tmp_path, **inputs, min_acceptance_length=1.1)
    assert (code, outputs["reused"], float(outputs["acceptance-length"]) > 1.1) == (0, "False", True)
    assert len(os.listdir(tmp_path / "eaglekit-reports")) == 5
    code, outputs = run_action(tmp_path, **inputs, min_acceptance_length=3.9)
    assert (code, outputs["reused"], (tmp_path / "hacked").exists()) == (1, "True", False)
    assert "EK602" in (tmp_path / "summary").read_text()


@pytest.fixture
def action(cli, zoo, pair, tmp_path, monkeypatch):
    """The Action's step in this process, which spares its imports. Gives the exit code, report and summary."""
    monkeypatch.chdir(tmp_path)
    (step,) = (step for step in ACTION["runs"]["steps"] if "env" in step)

    def run(**given):
        given = {"target": pair.target, "draft": pair.draft, "prompts": zoo.prompts, "max_new_tokens": 24} | given
        for name, value in step_variables(step, given).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
        monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
        monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
        monkeypatch.setenv("EAGLEKIT_CACHE", "")  # the Action sets it, and this restores it afterwards
        (tmp_path / "summary").write_text("")
        (tmp_path / "outputs").write_text("")
        code = cli(*shlex.split(os.path.expandvars(step["run"]))[1:]).code
        return code, (tmp_path / "eaglekit-reports" / "report.xml").read_text(), (tmp_path / "summary").read_text()

    return run


def test_the_action_is_red_when_no_engine_would_serve(action, unservable):
    for draft in unservable.values():
        code, report, summary = action(draft=draft, min_acceptance_length=1.1)
        assert (code, "EK417" in report, "EK417" in summary) == (1, True, True)


def test_the_action_always_gives_this_runs_report(action, pair, tmp_path):
    broken = save(tmp_path / "broken", pair.config, without(pair.weights, "norm.weight"))
    for inputs, expected, said in [
        ({"draft": broken}, 1, "EK101"),
        ({"draft": "./absent"}, 2, "EK002"),
        ({"target": ""}, 2, "EK001"),
        ({"k": "many"}, 2, "EK001"),
        ({"min_acceptance_length": "high"}, 2, "EK001"),
        ({"engine": "tgi"}, 2, "EK001"),
        ({"baseline": "eaglekit-reports/report.json"}, 2, "EK004"),
    ]:
        assert action()[0] == 0
        code, report, summary = action(**inputs)
        assert (code, said in report, said in summary, ": passed" in summary) == (expected, True, True, False), inputs
    assert json.loads((tmp_path / "eaglekit-reports" / "report.json").read_text())["passed"]  # the baseline is kept


def outputs(folder):
    return dict(line.split("=") for line in (folder / "outputs").read_text().splitlines())


def reported(folder):
    return json.loads((folder / "eaglekit-reports" / "report.json").read_text())


def cached(folder):
    """What the cache steps restore and save."""
    (path,) = {step["with"]["path"] for step in ACTION["runs"]["steps"] if "uses" in step}
    return list(Path(path.replace("${{ runner.temp }}", str(folder))).glob("*.safetensors"))


def test_the_action_replays_a_trace_without_its_target(action, zoo, tmp_path, monkeypatch):
    trace = zoo.trace()
    monkeypatch.delattr(LocalTarget, "load")
    assert action(trace=trace, target="", prompts="", args="--min-position-rates 0.99")[0] == 1
    assert (list(outputs(tmp_path)), cached(tmp_path)) == (["acceptance-length"], [])
    assert action(trace=trace)[0] == 0
    assert action(trace=trace, args="--temperature 0.5")[0] == 2


def test_the_action_replays_a_private_trace_from_the_hub(action, zoo, tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    shutil.copy(zoo.trace(), tmp_path / "served" / "a.trace")
    with mock_hub({("org/traces", COMMIT): tmp_path / "served"}, tmp_path / "hub", monkeypatch) as hub:
        hub.is_private = True
        monkeypatch.setenv("HF_TOKEN", "")
        assert action(trace="hf://org/traces/a.trace", target="")[0] == 2
        code, report, summary = action(trace="hf://org/traces/a.trace", target="", hf_token=TOKEN)
    assert (code, TOKEN in report + summary, cached(tmp_path)) == (0, False, [])


def test_args_reach_the_recording_and_only_its_trace_stays_cached(action, tmp_path):
    args = """--temperature 0.25 \\
        --system "a $(touch hacked) b" --features int8 --report more.md --limit 2"""
    assert action(limit=2)[0] == 0
    (greedy,) = cached(tmp_path)
    for reused in ("False", "True"):
        assert (action(args=args)[0] < 2, outputs(tmp_path)["reused"]) == (True, reused)
        (sampled,) = cached(tmp_path)
    assert sampled != greedy
    assert action(trace=sampled, args=args)[0] < 2  # a trace refuses other settings than its own
    assert read_trace(sampled).identity.settings.temperature == 0.25
    assert ((tmp_path / "more.md").exists(), (tmp_path / "hacked").exists()) == (True, False)


def test_the_action_records_only_what_stopping_early_needs(action, zoo, tmp_path):
    for reused in ("False", "True"):
        assert action(prompts=zoo.many, min_acceptance_length=1.06, args="--stop-early")[0] == 0
        assert outputs(tmp_path)["reused"] == reused
    assert 0 < sum(len(read_trace(path).recordings) for path in cached(tmp_path)) < 80


def test_taps_keep_the_trace_for_a_later_drafter(action, zoo, tmp_path):
    for variant, reused in (("eagle3", "False"), ("eagle1", "True")):
        assert action(draft=zoo.pair("llama", variant).draft, taps="all", limit=2, args="--as-trained")[0] == 0
        assert (outputs(tmp_path)["reused"], len(cached(tmp_path))) == (reused, 1)


def test_the_action_runs_a_recipe_under_its_other_inputs(action, zoo, pair, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    values = {"draft": str(pair.draft), "target": str(pair.target), "output": "out", "prompts": {"limit": 2}}
    recipe.write_text(yaml.safe_dump(values | {"gates": {"min_acceptance_length": 3.9, "min_speedup": 0}}))
    inputs = {"recipe": recipe, "draft": "", "target": ""}
    code, report, _ = action(**inputs, trace=zoo.trace())
    assert (code, "EK602" in report, cached(tmp_path), (tmp_path / "out").exists()) == (1, True, [], False)
    assert action(**inputs, min_acceptance_length=1.1, engine="sglang", args="-k 2")[0] == 0
    acceptance = reported(tmp_path)["acceptance"]
    assert (len(acceptance["requests"]), len(acceptance["accepted_per_position"])) == (2, 2)
    assert {each["engine"] for each in reported(tmp_path)["engines"]} == {"sglang@1.0"}
    assert (outputs(tmp_path)["reused"], (tmp_path / "out" / "config.json").exists()) == ("False", True)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"args": "--help"}, "--help"),
        ({"args": "--system 'a"}, "No closing quotation"),
        ({"args": "-k 2", "k": 3}, "takes one value"),
        ({"args": "--stop-early", "taps": "all"}, "cannot stop early"),
        ({"args": "--live", "recipe": "recipe.yaml"}, "does not take --live"),
    ],
    ids=str,
)
def test_bad_args_are_refused_with_a_report(action, inputs, said):
    code, report, _ = action(**inputs)
    assert (code, said in report) == (2, True)


def test_bad_args_do_not_cost_the_baseline_that_they_name(action, zoo, tmp_path):
    assert action(trace=zoo.trace())[0] == 0
    assert action(args="--baseline=eaglekit-reports/report.json --absent")[0] == 2
    assert reported(tmp_path)["passed"]


GITLAB = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab-ci.yml").read_text())["drafter"]


@pytest.mark.slow
def test_the_gitlab_job(zoo, pair, tmp_path):
    record, validate = GITLAB["script"]
    script = f"{record} --prompts {zoo.prompts} --max-new-tokens 24\n{validate}"
    assert shell(script, tmp_path, TARGET=str(pair.target), DRAFT=str(pair.draft)) == 0
    kept = (*GITLAB["cache"]["paths"], GITLAB["artifacts"]["reports"]["junit"])
    assert all((tmp_path / name).exists() for name in kept)


def test_the_gitlab_job_is_red_with_a_report(cli, zoo, pair, unservable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TARGET", str(pair.target))
    for draft, said in (
        (unservable["no engine"], "EK417"),
        (unservable["only an old release"], "EK417"),
        ("./absent", "EK002"),
    ):
        monkeypatch.setenv("DRAFT", str(draft))
        record, validate = (shlex.split(os.path.expandvars(line))[1:] for line in GITLAB["script"])
        assert cli(*record, "--prompts", zoo.prompts, "--max-new-tokens", 24).code or cli(*validate).code
        assert f'type="{said}"' in (tmp_path / "report.xml").read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint(tmp_path):
    """It checks a local action's metadata through a workflow that uses it, and steps only inside a workflow."""
    workflows = tmp_path / ".github" / "workflows"
    for folder in (workflows, tmp_path / ".git", tmp_path / "eaglekit"):
        folder.mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "eaglekit")
    shutil.copy(ROOT / "examples" / "ci" / "github-workflow.yml", workflows)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    inlined = {
        "on": {"workflow_call": {"inputs": inputs}},
        "jobs": {"gate": {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}},
    }
    (workflows / "inlined.yml").write_text(yaml.safe_dump(inlined))
    assert shell("actionlint", tmp_path) == 0
