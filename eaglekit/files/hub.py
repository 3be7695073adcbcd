"""A Hub repository at one commit, read by range request until a whole file is needed."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from eaglekit.files.dtypes import Array
from eaglekit.files.source import file_sha256, open_folder, read_range, truncated
from eaglekit.findings import Code, EaglekitError

_TIMEOUT_SECONDS = 60
_RETRIED = (429, 500, 502, 503, 504)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _transport_error() -> type[Exception]:
    """Of whichever HTTP library this release of the client uses. Older ones do not retry a dropped connection."""
    library = importlib.import_module(type(hub.get_session()).__module__.partition(".")[0])
    return cast("type[Exception]", library.TransportError)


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
    name: str
    revision: str
    files: tuple[str, ...]
    _metadata: dict[str, tuple[int, str]] = field(default_factory=dict, compare=False)

    def on_disk(self, file: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def fetch(self, file: str) -> Path:
        with _explained(f"{self.name}/{file}"):
            return self.on_disk(file) or Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    def _url(self, file: str) -> str:
        return hub.hf_hub_url(self.name, file, revision=self.revision)

    def _size_and_tag(self, file: str) -> tuple[int, str]:
        if file not in self._metadata:
            with _explained(f"{self.name}/{file}"):
                found = hub.get_hf_file_metadata(self._url(file), timeout=_TIMEOUT_SECONDS)
            self._metadata[file] = (found.size or 0, found.etag or "")
        return self._metadata[file]

    def size(self, file: str) -> int:
        path = self.on_disk(file)
        return path.stat().st_size if path else self._size_and_tag(file)[0]

    def read(self, file: str, offset: int, length: int) -> Array:
        if path := self.on_disk(file):
            return read_range(path, offset, length)
        if not length:
            return np.empty(0, np.uint8)
        headers = {**build_hf_headers(library_name="eaglekit"), "range": f"bytes={offset}-{offset + length - 1}"}
        with _explained(f"{self.name}/{file}"):
            response = http_backoff(
                "GET",
                self._url(file),
                headers=headers,
                follow_redirects=True,
                timeout=_TIMEOUT_SECONDS,
                retry_on_exceptions=_transport_error(),
                retry_on_status_codes=_RETRIED,
                max_retries=3,
            )
            hf_raise_for_status(response)
        # A mirror without range support answers with the whole file.
        data = response.content if response.status_code == 206 else response.content[offset : offset + length]
        if len(data) != length:
            raise truncated(f"{self.name}/{file}")
        return np.frombuffer(bytearray(data), np.uint8)

    def sha256(self, file: str) -> str:
        """Large files are named by their hash, both on the Hub and in its cache."""
        path = self.on_disk(file)
        tag = path.resolve().name if path else self._size_and_tag(file)[1]
        return tag if re.fullmatch("[0-9a-f]{64}", tag) else file_sha256(self.fetch(file))


def _cached_snapshot(name: str, revision: str | None) -> Repository | None:
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return Repository(name, folder.name, open_folder(folder).files)


def open_repository(name: str, revision: str | None) -> Repository:
    """Pin the revision to a commit. When the Hub cannot be reached, use what its cache holds."""
    with _explained(f"{name}@{revision}" if revision else name):
        try:
            info = hub.HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        except Exception as error:
            if _status(error) in (None, *_RETRIED) and (cached := _cached_snapshot(name, revision)):
                return cached
            raise
        files = [sibling.rfilename for sibling in info.siblings or ()]
        cached = _cached_snapshot(name, revision)
        if "config.json" in files and (not cached or cached.revision != info.sha):
            # Only a download by the revision's name records which commit it means, for offline use.
            hub.hf_hub_download(name, "config.json", revision=revision)
    safe = [file for file in files if not file.startswith(("/", ".")) and ".." not in file and "\\" not in file]
    return Repository(name, str(info.sha), tuple(sorted(safe)))
