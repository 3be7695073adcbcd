"""A mock of the Hub, for the real huggingface-hub client."""

import hashlib
import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

from huggingface_hub import constants

from tests.support.servers import listening

COMMIT, OLDER, TOKEN = "a" * 40, "b" * 40, "hf_" + "s3cret" * 6


class Hub(BaseHTTPRequestHandler):
    state = None

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may want only the status
                self.wfile.write(body)

    def do_GET(self):
        state, path = self.state, urlsplit(self.path).path
        inner = path.removeprefix("/api").removeprefix("/cdn").removeprefix("/models")
        parts = inner.removeprefix("/datasets").strip("/").split("/")
        name, revision, file = "/".join(parts[:2]), (parts[3:4] or ["main"])[0], "/".join(parts[4:])
        name = f"datasets/{name}" if inner.startswith("/datasets") else name
        commit = {"main": state.main, "v1": OLDER}.get(revision, revision)
        kind = "range" if "Range" in self.headers else self.command if file else "listing"
        if failures := state.failures.get(kind if kind == "listing" or file.endswith(".safetensors") else ""):
            failure = failures.pop()
            return self.reply(failure) if failure else self.connection.close()
        wanted = None if path.startswith("/cdn") else f"Bearer {TOKEN}"  # another host must not get the token
        if state.is_private and self.headers.get("Authorization") != wanted:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if name == "org/gated" and file:
            return self.reply(403, X_Error_Code="GatedRepo")
        if not any(name == known for known, _ in state.repositories):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if state.lists_only_branches and not file and revision == commit:
            return self.reply(404)
        if not (folder := state.repositories.get((name, commit))):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if not file:
            siblings = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            return self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        data = (folder / file).read_bytes()
        is_large = file.endswith(".safetensors") or file == "tokenizer.json"
        tag = (hashlib.sha256 if is_large else hashlib.sha1)(data).hexdigest()
        if state.xet and is_large and not path.startswith("/cdn"):
            return self.redirect_to_xet(path, data, commit)
        if span := not state.ignores_ranges and self.headers.get("Range"):
            state.ranges.append(span)
            first, last = span.removeprefix("bytes=").split("-")
            data = data[int(first) : int(last) + 1]
        state.sent[file] = state.sent.get(file, 0) + len(data) * (self.command == "GET")
        return self.reply(206 if span else 200, data, ETag=f'"{tag}"', X_Repo_Commit=commit)

    def redirect_to_xet(self, path, data, commit):
        """The file's SHA-256 and size are in headers of their own, beside its name in the store."""
        xet_hash = hashlib.sha256(b"xet" + data).hexdigest()
        self.state.xet_store[xet_hash] = data
        return self.reply(
            302,
            Location=f"{self.state.cdn}/cdn{path}",
            X_Linked_ETag=f'"{hashlib.sha256(data).hexdigest()}"',
            X_Linked_Size=len(data),
            X_Xet_Hash=xet_hash,
            X_Xet_Refresh_Route=f"{self.state.cdn}/token",
            X_Repo_Commit=commit,
        )

    do_HEAD = do_GET


@contextmanager
def mock_hub(repositories, cache, monkeypatch):
    """`repositories` are folders, by name and commit. A dataset's name begins with `datasets/`."""
    state = SimpleNamespace(repositories=repositories, sent={}, failures={}, ranges=[], main=COMMIT)
    state.xet = state.lists_only_branches = state.ignores_ranges = state.is_private = False
    handler = type("Handler", (Hub,), {"state": state})
    with listening(handler) as url, listening(handler) as cdn:
        state.cdn = cdn.replace("127.0.0.1", "localhost")  # another host, as the Hub's is
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time",
            SimpleNamespace(sleep=lambda _: None, time=lambda: 0, monotonic=lambda: 0),
        )
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield state
