"""A model's files in a local folder."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Array
from eaglekit.io.text import digest

LARGE_BYTES = 64 << 20  # a smaller file is hashed anew each time


def cache_folder() -> Path:
    chosen = os.environ.get("EAGLEKIT_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("eaglekit")


def truncated(name: object) -> EaglekitError:
    return EaglekitError(
        Code.BAD_FILE, f"{name} is truncated: it ends before the data that it promises.", "Download or copy it again."
    )


def read_range(path: Path, offset: int, length: int) -> Array:
    data = np.empty(length, np.uint8)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) != length:
            raise truncated(path)
    return data


def file_sha256(path: Path) -> str:
    """Remembered by the file's identity and times, since a large target takes a minute to hash."""
    status = path.stat()
    identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_folder() / "hashes" / digest(identity)
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
            return known
    with path.open("rb") as file:
        value = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > LARGE_BYTES:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(value)
    return value


@dataclass(frozen=True, slots=True)
class Folder:
    path: Path
    files: tuple[str, ...]
    revision: None = None
    folder: str = ""

    @property
    def name(self) -> str:
        return str(self.path)

    def on_disk(self, file: str) -> Path:
        return self.path / file

    def fetch(self, file: str) -> Path:
        return self.path / file

    def size(self, file: str) -> int:
        return (self.path / file).stat().st_size

    def read(self, file: str, offset: int, length: int) -> Array:
        return read_range(self.path / file, offset, length)

    def sha256(self, file: str) -> str:
        return file_sha256(self.path / file)

    def xet_hash(self, file: str) -> None:
        return None

    def raise_if_unlisted(self, *, even_offline: bool = True) -> None:
        """A folder's list is always whole."""


def open_folder(path: Path) -> Folder:
    """Its regular files, and those one folder down. Links are followed, as the Hub's cache is made of them."""
    try:
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise EaglekitError(Code.BAD_FILE, f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    for folder in [entry for entry in entries if entry.is_dir() and not entry.is_symlink()]:
        with suppress(OSError):
            entries += folder.iterdir()
    return Folder(path, tuple(sorted(entry.relative_to(path).as_posix() for entry in entries if entry.is_file())))


def model_folders(files: Iterable[str]) -> list[str]:
    """The subfolders that hold a config, or SpecForge's checkpoint, which needs none."""
    marks = (file for file in files if file.endswith(("/config.json", "/training_state.pt")))
    return list(dict.fromkeys(file.rpartition("/")[0] for file in marks))
