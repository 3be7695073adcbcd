"""`check` of several drafters, and what it says of an engine's upgrade."""

import json
import shutil
from xml.etree import ElementTree

import jsonschema
import pytest

import eaglekit
from eaglekit import Code, EaglekitError
from eaglekit.drafters.spec import target as targets
from tests.support import processes
from tests.support.drafters import random_drafter, save
from tests.support.heads import save_model
from tests.support.zoo import FINE, LOSS, STOP

FORMATS = ("text", "json", "markdown", "junit", "sarif", "html")


@pytest.fixture(scope="module")
def fleet(pair, tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    config = pair.config | {"target_model_name_or_path": str(pair.target)}
    truncated = save(root / "truncated", config, pair.weights)
    (truncated / "model.safetensors").write_bytes((truncated / "model.safetensors").read_bytes()[:-9])
    return {
        "truncated": truncated,
        "sound": save(root / "sound", config, pair.weights),
        "misread": save(root / "misread", config | {"num_hidden_layers": 2}, pair.weights),
        "orphan": save(root / "orphan", pair.config | {"target_model_name_or_path": str(root / "gone")}, pair.weights),
    }


def upgrade(draft, target, *engines, **options):
    (found,) = eaglekit.check(draft, target, engines=engines, **options).upgrades
    return found


def test_each_drafter_gets_its_own_report(fleet, pair):
    report = eaglekit.check(list(fleet.values()), None)
    assert [child.exit_code for child in report.reports] == [2, 0, 1, 2]
    assert report.reports[1:3] == (eaglekit.check(fleet["sound"], None), eaglekit.check(fleet["misread"], None))
    assert [each.message.partition(": ")[0] for each in report.findings] == [
        str(fleet[name]) for name in ("truncated", "misread", "orphan")
    ]
    assert eaglekit.check([fleet["sound"]] * 2, None) == report.reports[1]
    assert "upgrades" not in report.reports[1].to_dict()
    assert eaglekit.check([fleet["orphan"], fleet["sound"]], pair.target, engines=["vllm"]).passed


@pytest.mark.parametrize(("other", "code"), [("sound", 0), ("truncated", 2), ("misread", 1)])
def test_the_exit_code_is_the_worst(cli, fleet, pair, other, code):
    assert cli("check", fleet[other], "--draft", pair.draft, "--target", pair.target, "--engine", "vllm").code == code


def test_what_concerns_all_is_refused_once(fleet, tmp_path):
    for options in ({"target": tmp_path}, {"engines": ["nothing"]}, {"k": 0}):
        with pytest.raises(EaglekitError):
            eaglekit.check(list(fleet.values()), **{"target": None} | options)


def test_a_shared_target_is_opened_once(fleet, pair, monkeypatch):
    opened, open_source = [], targets.open_source
    monkeypatch.setattr(targets, "open_source", lambda name: opened.append(name) or open_source(name))
    eaglekit.check([fleet["sound"], fleet["misread"]], None, engines=["vllm"])
    assert opened == [str(pair.target)]


def test_every_format_has_every_drafter_and_its_upgrade(fleet):
    report = eaglekit.check(list(fleet.values()), None, engines=["vllm@0.36", "vllm@0.11"])
    assert [child.upgrades[0].outcome for child in report.reports] == ["unknown", "no change", "breaks", "unknown"]
    for format in FORMATS:
        text = eaglekit.render(report, format)
        assert all(name in text for name in fleet), format
        assert "breaks" in text and "EK403" in text, format
    assert len(ElementTree.fromstring(eaglekit.render(report, "junit"))) == len(fleet)
    jsonschema.validate(json.loads(eaglekit.render(report, "json")), eaglekit.schema("report"))


def test_the_short_report_has_every_row_and_needs_no_torch(fleet, tmp_path):
    names = [shutil.copytree(fleet["sound"], tmp_path / f"d{index}").name for index in range(7)]
    arguments = ("check", *names, fleet["misread"], "--engine", "vllm@0.11", "--engine", "vllm@0.36")
    done = processes.run(*arguments, before="import sys; sys.modules['torch'] = None", cwd=tmp_path)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 1 and all([name, "passed", "no", "change"] in rows for name in names), done
    assert "Appears: error EK403" in done.stdout and "lower" not in done.stdout


def test_findings_appear_and_go(fleet, pair):
    found = upgrade(fleet["misread"], pair.target, "vllm@0.11", "vllm@0.36")
    assert (found.outcome, found.before.verdict, found.after.verdict) == ("breaks", FINE, LOSS)
    assert {each.code for each in found.appeared} == {Code.UNINITIALISED, Code.LAYER_COUNT}
    assert ("layers", 1, 2) in [(each.what, each.before, each.after) for each in found.changes]
    assert upgrade(fleet["misread"], pair.target, "vllm@0.35", "vllm@0.36").outcome == "no change"


def test_unknown_is_never_no_change(fleet, pair, tmp_path):
    for engines in (("vllm@0.36", "vllm@0.99"), ("vllm@0.98", "vllm@0.99"), ("vllm@0.36", "vllm@0.36.0rc1")):
        found = upgrade(fleet["misread"], pair.target, *engines)
        assert found.outcome == "unknown"
        assert Code.UNINITIALISED not in {each.code for each in found.gone}
    config = json.loads((pair.target / "config.json").read_text())
    (tmp_path / "new.json").write_text(json.dumps(config | {"model_type": "new", "architectures": ["NewForCausalLM"]}))
    assert upgrade(fleet["sound"], tmp_path / "new.json", "vllm@0.35", "vllm@0.36").outcome == "unknown"


def test_each_release_is_held_against_the_next_on_the_same_runner(fleet, pair):
    def pairs(*engines):
        found = eaglekit.check(fleet["sound"], pair.target, engines=engines).upgrades
        return [(each.before.engine, each.after.engine) for each in found or ()]

    assert pairs("vllm@0.36", "sglang", "vllm@0.27", "vllm@0.32") == [
        ("vllm@0.27", "vllm@0.32+gpu"),
        ("vllm@0.32+gpu", "vllm@0.36"),
    ]
    assert pairs("vllm@0.27+cpu", "vllm@0.32") == [("vllm@0.27+cpu", "vllm@0.32+cpu")]
    assert pairs("vllm@0.32", "sglang") == pairs("vllm@0.99") == []


def test_two_releases_that_both_pass_may_build_or_launch_it_otherwise(pair, tmp_path):
    def changes(found):
        assert (found.outcome, found.before.verdict, found.after.verdict) == ("changes", FINE, FINE)
        return {each.what: (each.before, each.after) for each in found.changes}

    head = save_model("glm", tmp_path / "glm")
    assert changes(upgrade(head, None, "vllm@0.27", "vllm@0.36")) == {"normed_feedback": (False, True)}
    assert changes(upgrade("ngram", pair.target, "vllm@0.27", "vllm@0.36")) == {"match": ("earliest", "latest")}
    before, after = changes(upgrade(save_model("qwen3_next", tmp_path / "next"), None, "sglang@0.5.10", "sglang"))[
        "launch"
    ]
    assert before != after


def test_a_release_that_gives_up_early_shows_nothing_gone(pair, tmp_path):
    mended = save(tmp_path / "mended", *random_drafter("norm-output"))
    found = upgrade(mended, pair.target, "vllm@0.21", "vllm@0.22")
    assert (found.outcome, [each.code for each in found.gone]) == ("mends", [Code.ENGINE_OPTION])
    config, weights = random_drafter("final-state")
    found = upgrade(save(tmp_path / "final", config, weights), pair.target, "vllm@0.11.2", "vllm@0.23")
    assert (found.outcome, found.before.verdict, found.after.verdict) == ("changes", LOSS, STOP)
    assert found.appeared and not found.gone
