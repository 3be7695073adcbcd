"""The real huggingface-hub client against a mock of the Hub."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants

import eaglekit
from tests.support.drafters import random_drafter, save
from tests.support.layouts import contents
from tests.support.servers import listening
from tests.support.zoo import counters

COMMIT, OLDER, TOKEN = "a" * 40, "b" * 40, "hf_" + "s3cret" * 6


class Hub(BaseHTTPRequestHandler):
    state = None

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        state, parts = self.state, urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        name, revision, file = "/".join(parts[:2]), (parts[3:4] or ["main"])[0], "/".join(parts[4:])
        commit = {"main": COMMIT, "v1": OLDER}.get(revision, revision)
        if state.failures and "Range" in self.headers:
            failure = state.failures.pop()
            return self.reply(failure) if failure else self.connection.close()
        if name == "org/gated" and file:
            return self.reply(403, X_Error_Code="GatedRepo")
        if not any(name == known for known, _ in state.repositories):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if not (folder := state.repositories.get((name, commit))):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if not file:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        data = (folder / file).read_bytes()
        tag = (hashlib.sha256 if file.endswith(".safetensors") else hashlib.sha1)(data).hexdigest()
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            data = data[int(first) : int(last) + 1]
        state.sent[file] = state.sent.get(file, 0) + len(data) * (self.command == "GET")
        return self.reply(206 if span else 200, data, ETag=f'"{tag}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture
def hub(pair, tmp_path, monkeypatch):
    target = shutil.copytree(pair.target, tmp_path / "served")
    (target / "pytorch_model.bin").write_bytes(b"an older copy")
    older = save(tmp_path / "older", *random_drafter("eagle1"))
    folders = {("org/target", COMMIT): target, ("org/draft", COMMIT): pair.draft, ("org/draft", OLDER): older}
    state = SimpleNamespace(repositories=folders | {("org/gated", COMMIT): older}, sent={}, failures=[])
    with listening(type("Handler", (Hub,), {"state": state})) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time",
            SimpleNamespace(sleep=lambda _: None, time=lambda: 0, monotonic=lambda: 0),
        )
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield state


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


def test_revisions(hub):
    assert [eaglekit.inspect(f"org/draft{at}").drafter.kind for at in ("", "@v1", f"@{OLDER}")] == [
        "eagle3",
        "eagle",
        "eagle",
    ]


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
    hub.failures += failures
    result = cli("inspect", name, "--format", "json")
    assert (result.code, said in result.err, result.json["findings"][0]["code"]) == (2, True, "EK003"), result.err
    assert TOKEN not in result.text


def test_a_passing_failure_is_retried(hub):
    hub.failures += [429, None, 503]
    assert eaglekit.inspect("org/draft").passed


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
