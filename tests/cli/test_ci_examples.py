"""The GitHub Action and the GitLab job: their own shell steps, run on a tiny target."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support import processes
from tests.support.drafters import save
from tests.support.layouts import without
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
    return code, dict(line.split("=") for line in (folder / "outputs").read_text().splitlines())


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
        (tmp_path / "summary").write_text("")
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
