"""The real huggingface-hub client against a mock of the Hub."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import eaglekit
from eaglekit import Decoding, Gates, Prompts
from tests.support import measured_heads, mtp
from tests.support.drafters import random_drafter, save
from tests.support.feature_server import Features, serving_features
from tests.support.layouts import contents
from tests.support.mock_hub import COMMIT, OLDER, TOKEN, mock_hub
from tests.support.paths import RELEASE
from tests.support.zoo import counters, runtime


@pytest.fixture
def hub(pair, tmp_path, monkeypatch):
    target = shutil.copytree(pair.target, tmp_path / "served")
    (target / "pytorch_model.bin").write_bytes(b"an older copy")
    older = save(tmp_path / "older", *random_drafter("eagle1"))
    folders = {("org/target", COMMIT): target, ("org/draft", COMMIT): pair.draft, ("org/draft", OLDER): older}
    with mock_hub(folders | {("org/gated", COMMIT): older}, tmp_path / "hub", monkeypatch) as state:
        yield state


@pytest.fixture
def xet(hub, monkeypatch):
    """Only the transfer from the store is replaced; the client's own code lays out its cache."""

    def transfer(*, incomplete_path, xet_file_data, **_):
        incomplete_path.write_bytes(hub.xet_store[xet_file_data.file_hash])

    hub.xet, hub.xet_store = True, {}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("huggingface_hub.file_download.is_xet_available", lambda: True)
    monkeypatch.setattr("huggingface_hub.file_download.xet_get", transfer)
    return hub


def test_check_reads_by_range_and_samples_large_tables(hub, pair, tmp_path):
    table, folder = torch.randn(20000, 32), hub.repositories["org/target", COMMIT]
    save(
        folder,
        json.loads((folder / "config.json").read_text()) | {"vocab_size": 20000},
        {"model.embed_tokens.weight": table},
    )
    config, weights = random_drafter(vocab_size=20000)
    hub.repositories["org/draft", COMMIT] = save(tmp_path / "large", config, weights | {"embed_tokens.weight": table})
    report = eaglekit.check("org/draft", "org/target", engines=["vllm"])
    assert report.passed
    assert any("probably equal" in finding.message for finding in report.findings)
    assert hub.sent["model.safetensors"] < 0.1 * 2 * table.nbytes
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_only_needed_files_are_downloaded_and_then_work_offline(hub, zoo, pair, tmp_path, monkeypatch):
    remote = type(pair)(None, "org/target", None, None, "org/draft")
    local, online = zoo.validate(pair), zoo.validate(remote)
    assert (counters(online), online.fingerprints) == (counters(local), local.fingerprints)
    assert online.target.revision == COMMIT
    assert "pytorch_model.bin" not in hub.sent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.repositories.clear()
    assert counters(zoo.validate(remote)) == counters(local)
    with pytest.raises(eaglekit.EaglekitError, match="offline mode"):
        eaglekit.inspect("org/never-seen")


def test_recording_through_a_server_fetches_no_layer(hub, zoo, pair, tmp_path):
    with serving_features(Features(pair.model, tmp_path / "saved", root="org/target")) as url:
        options = {"prompts": Prompts(file=zoo.prompts, limit=2), "decoding": Decoding(max_new_tokens=8)}
        report = eaglekit.record("org/target", tmp_path / "trace", server=url, **options)
    weights = (pair.target / "model.safetensors").read_bytes()
    header, tables = int.from_bytes(weights[:8], "little"), 2 * pair.model.lm_head.weight.nbytes
    assert hub.sent["model.safetensors"] < header + tables + 1000 < len(weights) / 5
    assert not list((tmp_path / "hub").rglob("*.safetensors"))
    assert report.fingerprints.items() <= eaglekit.validate(pair.target, pair.draft, **options).fingerprints.items()


def test_revisions(hub):
    assert [eaglekit.inspect(f"org/draft{at}").drafter.kind for at in ("", "@v1", f"@{OLDER}")] == [
        "eagle3",
        "eagle",
        "eagle",
    ]


def test_a_mirror_that_lists_only_branches(cli, hub, zoo, tmp_path):
    hub.lists_only_branches = True
    assert eaglekit.convert("org/draft", tmp_path / "out", "org/target").passed
    options = {"prompts": Prompts(file=zoo.prompts, limit=2), "decoding": Decoding(max_new_tokens=8)}
    assert eaglekit.validate(None, tmp_path / "out", **options).target.revision == COMMIT  # which convert pinned
    older = cli("inspect", f"org/draft@{OLDER}")  # the branch must not stand in for another commit
    assert (older.code, "no such revision" in older.err) == (2, True), older.err


def test_a_subfolder(cli, hub, zoo, pair, tmp_path):
    shutil.copytree(pair.draft, tmp_path / "both" / "new")
    shutil.copytree(tmp_path / "older", tmp_path / "both" / "old")
    hub.repositories["org/both", COMMIT] = tmp_path / "both"
    assert "as in org/both/new: new, old." in cli("inspect", "org/both").err
    assert eaglekit.inspect("org/both/old@main").drafter.kind == "eagle"
    assert cli("inspect", "org/both/absent").code == 2
    remote = type(pair)(None, pair.target, None, None, "org/both/new")
    assert counters(zoo.validate(remote)) == counters(zoo.validate(pair))
    download, serve = eaglekit.check("org/both/new", pair.target, engines=["vllm"]).engines[0].launch.split(" && ")
    assert download == f"hf download org/both --revision {COMMIT} --include 'new/*' --local-dir org/both"
    assert '"model": "./org/both/new"' in serve


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_command_pins_the_targets_revision(hub, tmp_path, engine):
    options = eaglekit.Conversion(engines=(engine,))
    assert COMMIT in eaglekit.convert("org/draft", tmp_path / "out", "org/target", options=options).engines[0].launch


@pytest.mark.parametrize(
    ("name", "failures", "said"),
    [
        ("org/absent", [], "neither a local path nor on the Hub"),
        ("org/draft@v9", [], "no such revision"),
        ("org/gated", [], "is gated"),
        ("org/draft", [429] * 9, "rate limit"),
        ("org/draft", [None] * 9, "Check the connection"),
    ],
)
def test_failures_are_explained_without_the_token(cli, hub, name, failures, said):
    hub.failures["range"] = failures
    result = cli("inspect", name, "--format", "json")
    assert (result.code, said in result.err, result.json["findings"][0]["code"]) == (2, True, "EK003"), result.err
    assert TOKEN not in result.text


@pytest.mark.parametrize("kind", ["listing", "HEAD", "range"])
def test_a_passing_failure_is_retried(xet, kind):
    xet.failures[kind] = [429, None, 503]
    assert eaglekit.inspect("org/draft").passed
    assert xet.failures[kind] == []


@pytest.mark.parametrize(
    ("kind", "status"), [("listing", 429), ("listing", 503), ("HEAD", 429), ("HEAD", 503), ("GET", 429)]
)
def test_a_download_outlasts_a_passing_failure(hub, zoo, pair, kind, status):
    assert eaglekit.check(pair.draft, "org/target").passed  # now its config, and no weights, are in the cache
    hub.failures[kind] = [status]
    assert zoo.validate(type(pair)(None, "org/target", None, None, pair.draft)).passed
    assert hub.failures[kind] == []


@pytest.mark.parametrize(("status", "said"), [(429, "rate limit"), (503, "(503)")])
def test_a_lasting_failure_is_named_though_a_config_is_cached(cli, hub, zoo, pair, status, said):
    assert eaglekit.check("org/draft", "org/target").passed
    hub.failures["listing"] = [status] * 99
    for arguments in [
        ("inspect", "org/draft"),
        ("validate", "--target", "org/target", "--draft", pair.draft),
        ("validate", "--target", "org/target", "--draft", pair.draft, "--trace", zoo.trace()),
    ]:
        result = cli(*arguments)
        assert (result.code, said in result.err) == (2, True), result.text


@pytest.mark.parametrize("large_bytes", [0, 64 << 20], ids=["by the link's name", "by content"])
def test_a_target_stored_with_xet_has_one_fingerprint(xet, zoo, pair, tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr("eaglekit.io.hub.LARGE_BYTES", large_bytes)
    options = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=8), "runtime": runtime()}
    before = eaglekit.record("org/target", tmp_path / "trace", **options)
    assert xet.sent["model.safetensors"] < 10_000  # its header; the rest came from the store
    after = eaglekit.validate("org/target", pair.draft, **options)
    assert before.fingerprints.items() <= after.fingerprints.items()
    assert after.fingerprints == eaglekit.validate(pair.target, pair.draft, **options).fingerprints
    assert eaglekit.validate("org/target", pair.draft, trace=tmp_path / "trace").passed
    assert eaglekit.record("org/target", tmp_path / "trace", **options).trace.reused


# What release 0.1.0 computed for its stored target, once that was downloaded from this mock with Xet.
RELEASED_WITH_XET = {"target": "594cc9133b7db04322dd2f7fc0a4c319", "tokenizer": "7b466ef40ab561503fe678f1fdc5c574"}


def test_what_the_release_stored_under_xet_still_matches(xet, tmp_path):
    xet.repositories["org/target", COMMIT] = RELEASE / "target"
    fingerprints = json.loads((RELEASE / "baseline.json").read_text())["fingerprints"]
    for file in ("greedy.trace", "baseline.json"):
        content = (RELEASE / file).read_bytes()
        for name, value in RELEASED_WITH_XET.items():
            content = content.replace(fingerprints[name].encode(), value.encode())
        (tmp_path / file).write_bytes(content)
    options = {"prompts": Prompts(file=RELEASE / "prompts.jsonl"), "decoding": Decoding(max_new_tokens=16)}
    options |= {"runtime": runtime()}
    draft, gates = RELEASE / "eagle3", Gates(baseline=tmp_path / "baseline.json")
    assert eaglekit.validate("org/target", draft, trace=tmp_path / "greedy.trace", gates=gates).passed
    assert eaglekit.validate("org/target", draft, gates=gates, **options).passed
    downloaded = next(tmp_path.rglob("snapshots/*/model.safetensors"))
    if downloaded.readlink().name == downloaded.resolve().name:
        pytest.skip("this huggingface-hub keeps no Xet store, so the release computed no such fingerprint with it")
    eaglekit.record("org/target", tmp_path / "new.trace", **options)
    assert eaglekit.validate(None, draft, trace=tmp_path / "new.trace", gates=gates).passed


def test_the_hubs_cache_is_read_through_its_links_and_never_written(cli, hub, tmp_path):
    assert cli("convert", "org/draft", tmp_path / "out", "--target", "org/target").code == 0
    snapshot = tmp_path / "hub" / "models--org--draft" / "snapshots" / COMMIT
    before = contents(snapshot)
    assert (snapshot / "model.safetensors").is_symlink()
    assert cli("convert", snapshot, tmp_path / "again", "--target", "org/target").code == 0
    (tmp_path / "link").symlink_to(snapshot)
    (tmp_path / "report.json").symlink_to(snapshot / "config.json")
    for flags in (
        [tmp_path / "link", "--overwrite"],
        [snapshot / "new"],
        [tmp_path / "new", "--output", tmp_path / "report.json"],
    ):
        assert "Hub's cache" in cli("convert", "org/draft", *flags, "--target", "org/target").err
    assert contents(snapshot) == before


def test_only_the_shards_of_an_mtp_head_are_downloaded(hub, tmp_path):
    hub.repositories["org/whole", COMMIT] = mtp.save_model(tmp_path / "whole")
    hub.repositories["org/small", COMMIT] = mtp.save_model(tmp_path / "small", method="fp8", head="dropped")
    assert not eaglekit.check("org/small", "org/small").passed
    report = eaglekit.convert("org/whole", None, "org/small", options=eaglekit.Conversion(target_out=tmp_path / "out"))
    assert [file for file in hub.sent if file.endswith(".safetensors")] == [mtp.HEAD_SHARD]
    assert eaglekit.check(tmp_path / "out", tmp_path / "out").passed

    assert report.engines[0].launch.startswith(f"hf download org/small --revision {COMMIT} && vllm serve")
    hf_hub_download("org/small", mtp.BODY_SHARD, revision=COMMIT)
    assert "mtp.fc.weight" in mtp.indexed_tensors(tmp_path / "out")


def test_a_trace_is_replayed_with_only_the_shard_of_the_head(hub, tmp_path):
    model = measured_heads.tiny("glm", tmp_path).sharded()
    trace, hub.repositories["org/glm", COMMIT] = model.record(tmp_path / "trace"), model.model
    assert eaglekit.validate(None, "org/glm", trace=trace).passed
    assert [file for file in hub.sent if file.endswith(".safetensors")] == [measured_heads.HEAD]
