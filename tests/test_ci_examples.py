"""The GitHub Action and the GitLab job: their own shell steps, run on a tiny target."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.conftest import ROOT
from tests.support import processes

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def shell(script, folder, **variables):
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env=processes.environment(PATH=path, **variables),
        check=False,
    ).returncode


def run_action(folder, **given):
    inputs = {
        name: str(given.get(name.replace("-", "_"), each.get("default"))) for name, each in ACTION["inputs"].items()
    }
    files = {
        "RUNNER_TEMP": str(folder),
        "GITHUB_OUTPUT": str(folder / "outputs"),
        "GITHUB_STEP_SUMMARY": str(folder / "summary"),
    }
    for step in (step for step in ACTION["runs"]["steps"] if "run" in step and "if" not in step):
        assert "${{" not in step["run"]  # inputs reach the shell only as variables
        variables = {
            name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()
        }
        if code := shell(step["run"], folder, **variables, **files):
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


def test_the_gitlab_job(zoo, pair, tmp_path):
    job = yaml.safe_load((ROOT / "examples" / "ci" / "gitlab-ci.yml").read_text())["drafter"]
    record, validate = job["script"]
    script = f"{record} --prompts {zoo.prompts} --max-new-tokens 24\n{validate}"
    assert shell(script, tmp_path, TARGET=str(pair.target), DRAFT=str(pair.draft)) == 0
    assert all((tmp_path / name).exists() for name in (*job["cache"]["paths"], job["artifacts"]["reports"]["junit"]))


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
