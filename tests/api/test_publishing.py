"""`run` leaves a folder that is ready for the Hub."""

import json
import re
import shlex
import shutil

import jsonschema
import pytest
from huggingface_hub import ModelCard

import eaglekit
from eaglekit import Code
from tests.support.layouts import contents, read_config
from tests.support.recipes import write_recipe
from tests.support.zoo import NEW_TOKENS, codes

PUBLISH = {"repository": "acme/tiny-eagle3", "base_model": "acme/tiny"}
THEIRS = """---
# Approved by legal.
license: mit
tags:
- chat
extra_gated_prompt: Ask first
---

# Our drafter

It was trained on *our* data, {{ and }} <b>this</b> stays.
"""


@pytest.fixture
def release(zoo, pair, tmp_path):
    """Runs a recipe on a copy of the drafter, in `tmp_path / "source"`, whose output is `tmp_path / "out"`."""
    shutil.copytree(pair.draft, tmp_path / "source")

    def run(**changes):
        values = {"draft": tmp_path / "source", "target": pair.target, "output": tmp_path / "out"}
        values |= {"trace": zoo.trace(), "publish": PUBLISH, "convert": {"engines": ["vllm", "sglang"]}}
        return eaglekit.run(write_recipe(tmp_path / "recipe.yaml", **values | changes))

    return run


def test_the_card_states_what_was_measured_and_how_to_serve_it(release, tmp_path):
    report = release()
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.base_model == "acme/tiny"
    assert {"speculative-decoding", "eagle3", "vllm", "sglang"} <= set(card.data.tags)
    assert f"{report.acceptance.acceptance_length:.3f}" in card.text
    assert re.search(rf"max\\?_new\\?_tokens \| {NEW_TOKENS}", card.text)
    assert re.search(r"\| vllm \| 0\.\d+ to 0\.36 \|", card.text)
    for part in ("hf download acme/tiny-eagle3", "vllm serve acme/tiny ", "sglang.launch_server"):
        assert part in card.text

    stored = json.loads((tmp_path / "out" / "eaglekit-report.json").read_text())
    jsonschema.validate(stored, eaglekit.schema("report"))
    measured = report.to_dict()["acceptance"]
    unnamed = [request | {"category": ""} for request in measured["requests"]]
    assert stored["acceptance"] == measured | {"by_category": {}, "requests": unnamed}
    assert shlex.split(report.next_steps[0].command)[:3] == ["hf", "upload", "acme/tiny-eagle3"]


def test_the_published_report_is_the_next_baseline(release, tmp_path):
    release()
    baseline = shutil.copy(tmp_path / "out" / "eaglekit-report.json", tmp_path / "baseline.json")
    report = release(gates={"baseline": baseline})
    assert (report.passed, report.baseline.change) == (True, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"publish": {}, "trace": None},
        {"convert": {"engines": ["llamacpp"]}},
        {"convert": {"engines": ["vllm"], "kv_heads": 4, "target_out": "overlay"}, "trace": None},
    ],
    ids=["from a trace", "unnamed", "gguf", "overlay"],
)
def test_no_local_path_is_written(zoo, release, tmp_path, changes):
    config = tmp_path / "training.json"
    config.write_text(json.dumps(read_config(tmp_path / "source") | {"_name_or_path": str(tmp_path / "run")}))
    measuring = {"prompts": {"file": zoo.prompts}, "decoding": {"max_new_tokens": NEW_TOKENS}}
    assert release(overrides={"config": config}, **measuring, **changes).passed
    for name, content in contents(tmp_path / "out").items():
        assert str(tmp_path.parent).encode() not in content, name
        assert b"tell me a story" not in content, name


def test_the_sources_card_is_kept(release, tmp_path):
    (tmp_path / "source" / "README.md").write_text(THEIRS)
    release()
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.license, card.data.tags[0], card.data.extra_gated_prompt) == ("mit", "chat", "Ask first")
    assert card.text.startswith(THEIRS.rpartition("---\n")[2])
    assert "# Approved by legal." in (tmp_path / "out" / "README.md").read_text()


def test_the_next_run_replaces_only_our_section(release, tmp_path):
    release()
    first = contents(tmp_path / "out")
    release()
    assert contents(tmp_path / "out") == first

    path = tmp_path / "out" / "README.md"
    path.write_text(path.read_text().replace("tags:\n", "tags:\n- mine\n") + "\n## Thanks\n\nTo the cluster.\n")
    for k in (2, 1):
        report = release(decoding={"k": k}, convert={"engines": ["vllm"]}, publish={"base_model": "acme/other"})
    card = ModelCard.load(path)
    assert card.text.endswith("\n## Thanks\n\nTo the cluster.\n")
    assert re.findall(r"Acceptance length (\d\S+) ", card.text) == [f"{report.acceptance.acceptance_length:.3f}"]
    assert (card.data.base_model, card.data.tags[0], "sglang" in card.data.tags) == ("acme/other", "mine", False)


@pytest.mark.parametrize("text", ["---\ntags: [unclosed\n---\nMine.\n", "Mine.\n<!-- eaglekit:begin -->\nAlso mine.\n"])
def test_a_card_that_cannot_be_extended_is_left_as_it_is(release, tmp_path, text):
    release()
    (tmp_path / "out" / "README.md").write_text(text)
    assert Code.NOT_FOR_THE_HUB in codes(release(), "warning")
    assert (tmp_path / "out" / "README.md").read_text() == text


def test_a_target_in_a_folder_is_no_base_model(release, tmp_path):
    assert Code.NOT_FOR_THE_HUB in codes(release(publish={}), "warning")
    assert ModelCard.load(tmp_path / "out" / "README.md").data.base_model is None


def test_a_failed_gate_publishes_nothing(release, tmp_path):
    report = release(gates={"min_acceptance_length": 3.9})
    assert (report.passed, (tmp_path / "out").exists()) == (False, False)
    assert not re.search("vllm serve|hf upload", eaglekit.render(report, "text"))
