"""What a newcomer sees: one screen, the result first, and a next step that works."""

import json
import math
import re
import shlex

import pytest
import typer.main

from eaglekit.cli.main import app
from tests.support import mtp
from tests.support.drafters import save
from tests.support.recipes import write_recipe

FEW = "--prompts {prompts} --max-new-tokens 24"
PASSING = [
    "inspect {draft}",
    "check {draft} --target {target}",
    "check {draft} --target {target} --engine vllm",
    "convert {draft} out --target {target} --engine vllm --engine sglang",
    "convert {draft} out --target {target} --dry-run",
    f"validate {{draft}} --target {{target}} {FEW}",
    f"validate {{draft}} --target {{target}} {FEW} --live",
    "validate {run} --trace {trace}",
    "validate {draft} --trace {trace} --tree 2,2,4 --tree 3,1,4 --tree 5,4,8",
    f"record {{draft}} --target {{target}} --out trace.safetensors {FEW}",
    "diagnose {draft} --trace {many} --rope-theta 1e8 --set norm_output=true",  # what it is best with
    "run {recipe} {draft}",
    "inspect {mtp}",
    "check {mtp}",
]


@pytest.fixture(scope="module")
def mtp_model(tmp_path_factory):
    return mtp.save_model(tmp_path_factory.mktemp("models") / "mtp")


@pytest.fixture
def typed(cli, zoo, pair, run, mtp_model, tmp_path, monkeypatch):
    """Runs a command line, whose names in braces are filled in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    names = {"draft": pair.draft, "target": pair.target, "prompts": zoo.prompts, "trace": zoo.trace()}
    names |= {"mtp": mtp_model, "run": run, "many": zoo.trace(many=True)}
    names["recipe"] = write_recipe(tmp_path / "recipe.yaml", target=pair.target, output="out", trace=zoo.trace())
    return lambda line: cli(*(word.format(**names) for word in line.split()))


def rows(text):
    return sum(math.ceil(len(line) / 80) or 1 for line in text.splitlines())


@pytest.mark.parametrize("line", PASSING)
def test_a_command_that_passes_fits_one_screen(typed, line):
    result = typed(line)
    assert result.out.startswith(f"{line.split()[0]}: passed\n")
    assert rows(result.text) <= 24
    assert ("without --dry-run" if "--dry-run" in line else "\nNext, ") in result.out


@pytest.mark.parametrize("line", ["explain", "explain EK4", "explain EK701", "cache list"])
def test_so_do_the_lists(typed, line):
    result = typed(line)
    assert (result.code, 0 < rows(result.text) <= 24) == (0, True)


@pytest.mark.parametrize(
    "line", [line for line in PASSING if "{draft}" in line and line.startswith(("inspect", "check", "convert"))]
)
def test_verbose_gives_the_rest_without_clutter(typed, line):
    whole = typed(f"{line} --verbose").out
    assert "To reproduce" in whole
    assert "not needed" not in whole
    assert all("serve " in row for row in whole.splitlines() if '{"' in row)  # only launch commands hold JSON
    assert ("vllm serve" in whole) == (line.split()[0] != "inspect" and "--dry-run" not in line)


def test_a_warning_that_is_left_out_is_named(typed):
    line = "validate {run} --trace {trace}"
    warnings = {
        each["code"] for each in typed(f"{line} --format json").json["findings"] if each["severity"] == "warning"
    }
    pointer = re.search(r"with the warnings (.*)\.", typed(line).out)
    assert pointer and set(re.findall(r"EK\d{3}", pointer[1])) <= warnings
    assert warnings <= set(re.findall(r"EK\d{3}", typed(line).out))


def test_the_next_step_of_a_failure_mends_it(cli, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {f"model.{name}": weight for name, weight in pair.weights.items()}
    save(tmp_path / "it's broken", pair.config, weights)
    result = cli("check", "it's broken", "--target", pair.target, "--engine", "vllm")
    assert result.out.startswith("check: failed\nerror EK")
    assert cli(*shlex.split(result.out.splitlines()[-1])[1:]).code == 0
    assert cli("check", "it's broken-converted", "--target", pair.target, "--engine", "vllm").code == 0


@pytest.mark.parametrize("measured_on", ["--trace {trace}", f"--target {{target}} {FEW}"])
def test_a_failed_gate_is_diagnosed_on_the_same_text(cli, typed, measured_on):
    failed = typed(f"validate {{draft}} {measured_on} --min-acceptance-length 3.9 --format json").json
    diagnosed = cli(*shlex.split(failed["next_steps"][0]["command"])[1:], "--format", "json").json
    assert (diagnosed["command"], diagnosed["fingerprints"]["prompts"]) == (
        "diagnose",
        failed["fingerprints"]["prompts"],
    )


def test_a_misread_drafter_is_sent_to_convert_and_blames_only_the_engine_that_was_asked(cli, zoo, unservable):
    result = cli("validate", unservable["only an old release"], "--trace", zoo.trace(), "--engine", "vllm@0.36")
    assert "Misread or refused by: vllm@0.36\n" in result.out
    assert "error EK601" in result.out
    assert result.out.splitlines()[-1].startswith("eaglekit convert ")


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_shows_no_value_after_a_flag_that_takes_none(cli, name):
    text = cli(*name.split(), "--help").out
    assert "--help" in text
    assert not re.search(r"<bool>|BOOLEAN|<list", text)


@pytest.mark.parametrize("line", {line.split()[0]: line for line in PASSING if "{draft}" in line}.values())
def test_the_drafter_goes_by_position_or_by_flag(typed, line):
    by_position = typed(f"{line} --format json").json
    by_flag = typed(f"{line.replace('{draft}', '--draft {draft}')} --format json").json
    assert by_position["passed"]
    assert [by_flag.get(key) for key in ("drafter", "passed")] == [by_position.get("drafter"), True]


def test_two_drafters_where_one_is_taken(typed):
    result = typed("diagnose {draft} --draft {run}/1 --trace {trace}")
    assert (result.code, "takes one" in result.err) == (2, True)


@pytest.mark.parametrize("named_in", ["config", "card", "speculators"])
def test_the_target_is_the_one_that_the_drafter_names(cli, pair, tmp_path, named_in):
    draft = tmp_path / "draft"
    if named_in == "speculators":
        assert cli("convert", pair.draft, draft, "--target", pair.target, "--layout", "speculators").code == 0
    elif named_in == "card":
        (save(draft, pair.config, pair.weights) / "README.md").write_text(f"---\nbase_model: [{pair.target}]\n---\n")
    else:
        save(draft, pair.config | {"target_model_name_or_path": str(pair.target)}, pair.weights)
    assert cli("check", draft, "--format", "json").json["target"]["name"] == str(pair.target)

    trusting = cli("validate", draft, "--trust-remote-code")
    assert (trusting.code, "a target that you name" in trusting.err) == (2, True)


@pytest.mark.parametrize("fields", [{}, {"target_model_name_or_path": "/no/such/folder"}])
def test_a_target_that_is_not_named_or_not_here_is_asked_for(cli, pair, tmp_path, fields):
    result = cli("check", save(tmp_path, pair.config | fields, pair.weights))
    assert (result.code, "Pass --target" in result.err) == (2, True)


def test_the_page_of_a_failure_begins_with_its_reason(typed):
    page = typed("validate {draft} --trace {trace} --min-acceptance-length 3.9 --format html").out
    assert re.search(r'</h1>\s*<p class="finding error"><b>error EK6', page)


def test_the_page_of_a_run_plots_its_checkpoints_by_step(typed, tmp_path):
    page = typed("validate {run} --trace {trace} --format html --report run.json").out
    children = json.loads((tmp_path / "run.json").read_text())["reports"]
    points = [(float(x), float(y)) for x, y in re.findall(r'<circle class="\w+" cx="(\S+)" cy="(\S+)"', page)]

    def shares(values):
        return [(value - values[0]) / (values[-1] - values[0]) for value in values]

    assert shares([x for x, _ in points]) == pytest.approx(shares([100, 200, 300, 1100]), abs=0.01)
    lengths = [child["acceptance"]["acceptance_length"] for child in children]
    assert shares([y for _, y in points]) == pytest.approx(shares(lengths), abs=0.01)
