"""A Hub repository at one commit, read by range request until a whole file is needed."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.local import LARGE_BYTES, file_sha256, model_folders, open_folder, read_range, truncated
from eaglekit.io.tensors import Array

_TIMEOUT_SECONDS = 60
_SMALL_BYTES = 2 << 20
_PASSING = (408, 429, 500, 502, 503, 504)  # statuses that the Hub's client retries
_HASH = re.compile("[0-9a-f]{64}")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _request(**headers: str) -> dict[str, Any]:
    """For the client's own retries, which wait as long as a rate limit asks."""
    return {
        "headers": build_hf_headers(library_name="eaglekit") | headers,
        "follow_redirects": True,
        "timeout": _TIMEOUT_SECONDS,
        "max_retries": 3,
        "base_wait_time": 0.5,
    }


def _get(url: str, **headers: str) -> Any:
    response = http_backoff("GET", url, **_request(**headers))
    hf_raise_for_status(response)
    return response


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn the client's errors into ours. Their text is left out: it can hold signed addresses."""
    try:
        yield
    except EaglekitError:
        raise
    except errors.GatedRepoError as error:
        raise EaglekitError(Code.HUB, f"{name} is gated.", f"Request access on its page, then {_LOG_IN}.") from error
    except errors.RevisionNotFoundError as error:
        raise EaglekitError(Code.HUB, f"{name}: no such revision.", "Give a branch, tag or commit after @.") from error
    except Exception as error:  # the transport's exception classes differ between releases of the client
        status = _status(error) or _status(error.__cause__)
        if isinstance(error, OSError) and error.errno and error.filename:
            raise
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            message = f"{name} was not found: it is neither a local path nor on the Hub."
            fix = f"Check the spelling. For a private repository, {_LOG_IN}."
        elif status == 429:
            message, fix = f"The Hub's rate limit stopped the reading of {name}.", f"Wait, or {_LOG_IN}."
        elif constants.HF_HUB_OFFLINE:
            message = f"{name} is not a local path, is not in the Hub's cache, and offline mode is on."
            fix = "Check the path, or unset HF_HUB_OFFLINE."
        else:
            message = f"Could not read {name} from the Hub ({status or type(error).__name__})."
            fix = "Check the connection and try again, or give a local folder."
        raise EaglekitError(Code.HUB, message, fix) from error


@dataclass(frozen=True, slots=True)
class Repository:
    repo_id: str
    revision: str
    files: tuple[str, ...]
    outage: EaglekitError | None = None  # why `files` is only what the cache holds
    folder: str = ""  # a subfolder that stands for the whole
    repo_type: str = "model"
    _heads: dict[str, hub.HfFileMetadata] = field(default_factory=dict, compare=False)
    _small_reads: dict[tuple[str, int, int], bytes] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return posixpath.join(self.repo_id, self.folder).rstrip("/")

    def _path(self, file: str) -> str:
        return posixpath.join(self.folder, file)

    def within(self, folder: str) -> "Repository":
        inside = [file.removeprefix(f"{folder}/") for file in self.files if file.startswith(f"{folder}/")]
        return Repository(self.repo_id, self.revision, tuple(inside), self.outage, folder)

    def on_disk(self, file: str) -> Path | None:
        cached = hub.try_to_load_from_cache(
            self.repo_id, self._path(file), revision=self.revision, repo_type=self.repo_type
        )
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, file: str) -> Path:
        with _explained(f"{self.name}/{file}"):
            return self.on_disk(file) or Path(
                hub.hf_hub_download(self.repo_id, self._path(file), revision=self.revision, repo_type=self.repo_type)
            )

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.repo_id, self._path(file), revision=self.revision, repo_type=self.repo_type)

    def _head(self, file: str) -> hub.HfFileMetadata:
        if file not in self._heads:
            with _explained(f"{self.name}/{file}"):
                url = self._url(file)
                self._heads[file] = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS, retry_on_errors=True)
        return self._heads[file]

    def size(self, file: str) -> int:
        path = self.on_disk(file)
        return path.stat().st_size if path else self._head(file).size or 0

    def serves_ranges(self, file: str) -> bool:
        """The answer's body, which may be the whole file, is not read."""
        asked = http_stream_backoff("GET", self._url(file), **_request(range="bytes=0-0"))
        with _explained(f"{self.name}/{file}"), asked as response:
            hf_raise_for_status(response)
            return bool(response.status_code == 206)

    def read_remote(self, file: str, offset: int, length: int) -> bytes:
        with _explained(f"{self.name}/{file}"):
            response = _get(self._url(file), range=f"bytes={offset}-{offset + length - 1}")
        # A mirror without range support answers with the whole file.
        data: bytes = response.content if response.status_code == 206 else response.content[offset : offset + length]
        if len(data) != length:
            raise truncated(f"{self.name}/{file}")
        return data

    def read(self, file: str, offset: int, length: int) -> Array:
        """Small ranges are kept, since every release's reader asks for the same ones."""
        if path := self.on_disk(file):
            return read_range(path, offset, length)
        if not length:
            return np.empty(0, np.uint8)
        data = self._small_reads.get((file, offset, length)) or self.read_remote(file, offset, length)
        if length <= _SMALL_BYTES:
            self._small_reads[file, offset, length] = data
        return np.frombuffer(bytearray(data), np.uint8)

    def sha256(self, file: str) -> str:
        """A large file's tag on the Hub is its SHA-256, and so is the name that its link in the cache points to.
        With Xet that name is a link again, into a store that uses another hash."""
        path = self.on_disk(file)
        if path is None:
            tag = self._head(file).etag or ""
        elif path.is_symlink() and path.stat().st_size > LARGE_BYTES:
            tag = path.readlink().name
        else:
            tag = ""
        return tag if _HASH.fullmatch(tag) else file_sha256(self.fetch(file))

    def xet_hash(self, file: str) -> str | None:
        path = self.on_disk(file)
        if path is None:
            stored = self._head(file).xet_file_data
            return stored.file_hash if stored else None
        in_store = path.is_symlink() and path.readlink().name != path.resolve().name
        return path.resolve().name if in_store else None

    def raise_if_unlisted(self, *, even_offline: bool = True) -> None:
        if self.outage and (even_offline or not constants.HF_HUB_OFFLINE):
            raise self.outage


def _cached_snapshot(name: str, revision: str | None, folder: str) -> Repository | None:
    config = hub.try_to_load_from_cache(name, posixpath.join(folder, "config.json"), revision=revision)
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parents[len(Path(folder).parts)]
    return Repository(name, snapshot.name, open_folder(Path(config).parent).files, folder=folder)


def _listed(name: str, revision: str | None, repo_type: str) -> Repository:
    """What `model_info` asks for. That function does not retry."""
    at_revision = f"/revision/{quote(revision, safe='')}" if revision else ""
    info = _get(f"{constants.ENDPOINT}/api/{repo_type}s/{name}{at_revision}").json()
    files = [sibling["rfilename"] for sibling in info.get("siblings") or ()]
    safe = [file for file in files if not file.startswith(("/", ".")) and ".." not in file and "\\" not in file]
    return Repository(name, str(info["sha"]), tuple(sorted(safe)), repo_type=repo_type)


def _listed_anywhere(name: str, revision: str | None, repo_type: str = "model") -> Repository:
    """Some mirrors list only branches. A pinned commit is still found there while the default branch is at it."""
    try:
        return _listed(name, revision, repo_type)
    except errors.HfHubHTTPError as error:
        if not revision or _status(error) != 404:
            raise
        newest = _listed(name, None, repo_type)
        if newest.revision != revision:
            raise errors.RevisionNotFoundError(revision, response=error.response) from error
        return newest


def _subfolder(repository: Repository, folder: str) -> Repository:
    inside = repository.within(folder)
    if not inside.files:
        found = listing(model_folders(repository.files))
        fix = f"These hold a model: {found}." if found else "Check the spelling."
        raise EaglekitError(Code.HUB, f"{repository.name} has no folder {folder}.", fix)
    return inside


def open_repository(name: str, revision: str | None, folder: str = "") -> Repository:
    """Pin the revision to a commit. When the Hub cannot be reached, use what its cache holds."""
    label = f"{name}@{revision}" if revision else name
    with _explained(label):
        validate_repo_id(name)
    cached = _cached_snapshot(name, revision, folder)
    try:
        with _explained(label):
            repository = _listed_anywhere(name, revision)
    except EaglekitError as error:
        if cached and _status(error.__cause__) in (None, *_PASSING):
            return replace(cached, outage=error)
        raise
    if folder:
        repository = _subfolder(repository, folder)
    if "config.json" in repository.files and (not cached or cached.revision != repository.revision):
        with _explained(label):
            # Only a download by the revision's name records which commit it means, for offline use.
            hub.hf_hub_download(name, posixpath.join(folder, "config.json"), revision=revision)
    return repository


def repository_with(file: str, name: str, revision: str | None, repo_type: str) -> Repository:
    """Like `open_repository`, for one file of a model or a dataset."""
    label = f"{name}@{revision}" if revision else name
    with _explained(label):
        validate_repo_id(name)
    try:
        with _explained(label):
            repository = _listed_anywhere(name, revision, repo_type)
    except EaglekitError as error:
        cached = hub.try_to_load_from_cache(name, file, revision=revision, repo_type=repo_type)
        if isinstance(cached, str) and _status(error.__cause__) in (None, *_PASSING):
            return Repository(name, Path(cached).parents[file.count("/")].name, (file,), error, repo_type=repo_type)
        raise
    if file not in repository.files:
        fix = f"Check the spelling: it holds {listing(repository.files)}." if repository.files else "Upload it."
        raise EaglekitError(Code.HUB, f"{label} has no file {file}.", fix)
    return repository
