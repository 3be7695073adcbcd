"""Where a model's files come from: a local folder or a Hub repository."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from platformdirs import user_cache_path

from eaglekit.files.dtypes import Array
from eaglekit.files.text import digest
from eaglekit.findings import Code, EaglekitError, listing

ModelName = str | os.PathLike[str]  # a folder or file, or a Hub id with an optional /subfolder and @revision

LARGE_BYTES = 64 << 20  # a smaller file is hashed anew each time
_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(?P<folder>(/\w[\w.=+-]*)*)/?(@(?P<revision>\w[\w./-]*))?", re.ASCII
)


class Source(Protocol):
    @property
    def name(self) -> str:
        """The path or Hub id."""

    @property
    def revision(self) -> str | None:
        """The Hub commit."""

    @property
    def folder(self) -> str:
        """The subfolder of a Hub repository, which ends `name`. No engine takes such a name."""

    @property
    def files(self) -> tuple[str, ...]: ...

    def on_disk(self, file: str) -> Path | None:
        """The file, if reading it needs no network."""

    def fetch(self, file: str) -> Path: ...

    def size(self, file: str) -> int: ...

    def read(self, file: str, offset: int, length: int) -> Array:
        """Exactly these bytes, as uint8."""

    def sha256(self, file: str) -> str: ...

    def xet_hash(self, file: str) -> str | None:
        """The other name of a file that the Hub stores with Xet."""

    def raise_if_unlisted(self, *, even_offline: bool = True) -> None:
        """Call this before taking a file for absent. It raises the true cause if `files` is only what a cache holds."""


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


def model_folders(source: Source) -> list[str]:
    """The subfolders that hold a config."""
    return [file.removesuffix("/config.json") for file in source.files if file.endswith("/config.json")]


def subfolder_remedy(source: Source) -> str | None:
    folders = model_folders(source)
    return f"Name a subfolder, as in {source.name}/{folders[0]}: {listing(folders, 12)}." if folders else None


def open_source(name: str | os.PathLike[str]) -> tuple[Source, str | None]:
    """Open a folder, a file or `id[/subfolder][@revision]`. For a file, gives its folder and its name there."""
    path = Path(os.path.expanduser(name))
    if str(name) and os.path.isdir(path):
        return open_folder(path), None
    if os.path.isfile(path):
        return open_folder(path.parent), path.name
    hub_id = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not hub_id or (hub_id["folder"] and os.path.isdir(hub_id["repo"])):
        raise EaglekitError(
            Code.BAD_FILE, f"{name} does not exist.", "Give a folder, or a Hub id such as owner/name[@revision]."
        )
    from eaglekit.files.hub import open_repository

    return open_repository(hub_id["repo"], hub_id["revision"], hub_id["folder"].removeprefix("/")), None
