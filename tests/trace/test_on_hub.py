"""A trace in a private repository of the mock Hub, replayed by range."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit.io import hub_file
from eaglekit.io.hub_file import ReadAhead
from eaglekit.trace.format import read_trace
from tests.support.drafters import random_drafter, save
from tests.support.mock_hub import COMMIT, OLDER, TOKEN, mock_hub
from tests.support.paths import RELEASES
from tests.support.zoo import counters

FILE = "ci/trace.safetensors"
ADDRESS = f"hf://org/traces/{FILE}"


@pytest.fixture
def hub(zoo, tmp_path, monkeypatch):
    for name, trace in (
        ("new", zoo.trace(many=True)),
        ("old", zoo.trace()),
        ("released", RELEASES[1] / "greedy.trace"),
    ):
        (tmp_path / name / "ci").mkdir(parents=True)
        shutil.copy(trace, tmp_path / name / FILE)
    folders = {("org/traces", COMMIT): tmp_path / "new", ("org/traces", OLDER): tmp_path / "old"}
    folders |= {("datasets/org/traces", COMMIT): tmp_path / "old", ("org/released", COMMIT): tmp_path / "released"}
    with mock_hub(folders, tmp_path / "hub", monkeypatch) as state:
        state.is_private = True
        yield state


def test_a_replay_fetches_its_own_layers_in_few_ranges_and_stores_nothing(cli, hub, zoo, pair, tmp_path):
    local = eaglekit.validate(None, pair.draft, trace=zoo.trace(many=True)).to_dict()
    hub.failures["range"] = [429, 0]
    result = cli("validate", pair.draft, "--trace", ADDRESS, "--format", "json")
    assert result.json["acceptance"] == local["acceptance"]
    assert result.json["trace"] == local["trace"] | {"path": ADDRESS}
    assert len(hub.ranges) < 30  # for 80 requests at 3 of 10 layers
    assert hub.sent[FILE] < 0.6 * local["trace"]["bytes"]
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]
    assert TOKEN not in result.text


@pytest.mark.parametrize(
    "address",
    [f"hf://org/traces@v1/{FILE}", Path(f"hf://org/traces@{OLDER}/{FILE}"), f"hf://datasets/org/traces/{FILE}"],
)
def test_revisions_and_datasets(hub, zoo, pair, address):
    report = eaglekit.validate(None, pair.draft, trace=address)
    assert counters(report) == counters(eaglekit.validate(None, pair.draft, trace=zoo.trace()))
    assert report.trace.path.startswith("hf://")


def test_ranges_follow_the_redirect_to_the_store(hub, monkeypatch):
    hub.xet, hub.xet_store = True, {}
    monkeypatch.setattr(hub_file, "_REQUEST_BYTES", 1 << 20)
    read_trace(ADDRESS).verify([2])
    assert (len(hub.xet_store), hub.ranges[0]) == (1, "bytes=0-0")


def test_a_trace_of_version_1(hub):
    places = (f"hf://org/released/{FILE}", RELEASES[1] / "greedy.trace")
    remote, local = (counters(eaglekit.validate(None, RELEASES[1] / "eagle3", trace=place)) for place in places)
    assert (remote, len(hub.ranges) < 10) == (local, True)


def test_a_push_during_the_run_changes_nothing(hub):
    trace = read_trace(ADDRESS)
    hub.main, before = OLDER, len(hub.ranges)
    trace.verify(trace.layer_ids)
    assert (len(trace.recordings), len(hub.ranges) > before, len(read_trace(ADDRESS).recordings)) == (80, True, 6)


def test_recipes_diagnose_and_next_steps_keep_the_address(cli, hub, pair, tmp_path):
    recipe = {"version": 1, "draft": str(pair.draft), "target": str(pair.target), "trace": ADDRESS}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    assert cli("run", tmp_path / "r.yaml", "--format", "json").json["trace"]["path"] == ADDRESS
    diagnosed = cli("diagnose", pair.draft, "--trace", ADDRESS, "--limit", 16, "--format", "json")
    assert len(diagnosed.json["acceptance"]["requests"]) == 16
    failed = cli("validate", save(tmp_path / "random", *random_drafter()), "--trace", ADDRESS, "--format", "json")
    assert any(f"--trace {ADDRESS}" in step["command"] for step in failed.json["next_steps"])


def test_each_failure_says_its_cause(cli, hub, pair, tmp_path, monkeypatch):
    def refusal(address=ADDRESS):
        result = cli("validate", pair.draft, "--trace", address)
        assert (result.code, TOKEN in result.text) == (2, False)
        return " ".join(result.err.split())

    assert "hf://OWNER/NAME[@REVISION]/FILE" in refusal("hf://org/traces")
    assert f"has no file other. Fix: Check the spelling: it holds {FILE}" in refusal("hf://org/traces/other")
    assert "no such revision" in refusal(f"hf://org/traces@v2/{FILE}")
    assert "takes a local file" in cli("record", "--target", pair.target, "--out", ADDRESS).err
    hub.failures["range"] = [429] * 4
    assert "rate limit" in refusal()
    (tmp_path / "new" / FILE).write_bytes((tmp_path / "new" / FILE).read_bytes()[:-1])
    assert f"{ADDRESS} is truncated" in refusal()
    hub.ignores_ranges = True
    monkeypatch.setattr(hub_file, "_REQUEST_BYTES", 1 << 20)
    assert "only whole" in refusal()
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    assert "set HF_TOKEN" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "offline mode is on" in refusal()


def test_a_downloaded_trace_serves_offline(hub, monkeypatch):
    hf_hub_download("org/traces", FILE, repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(read_trace(f"hf://datasets/org/traces/{FILE}").recordings) == 6


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999))))
def test_reading_ahead_gives_the_files_bytes_from_a_bounded_store(spans):
    content = np.random.default_rng(0).bytes(999)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_BLOCKS": 8, "_BLOCK_BYTES": (10, 10), "_REQUEST_BYTES": 40}.items():
            patch.setattr(hub_file, name, value)
        ahead = ReadAhead(lambda offset, length: content[offset : offset + length], len(content))
        for start, stop in map(sorted, spans):
            assert ahead.read(start, stop - start).tobytes() == content[start:stop]
            assert len(ahead._blocks) <= 8


def test_small_reads_along_a_large_file_make_few_requests():
    lengths = []
    ahead = ReadAhead(lambda _, length: lengths.append(length) or bytes(length), 32 << 30)
    for step in range(200):
        for layer in range(3):
            ahead.read((layer << 33) + step * 250_000, 250_000)
    assert (len(lengths), max(lengths)) == (21, 16 << 20)
