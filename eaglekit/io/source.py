"""Where a model's files come from: a local folder or a Hub repository."""

import os
import re
from pathlib import Path
from typing import Protocol

from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.local import model_folders, open_folder
from eaglekit.io.tensors import Array

ModelName = str | os.PathLike[str]  # a folder or file, or a Hub id with an optional /subfolder and @revision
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


def subfolder_remedy(source: Source) -> str | None:
    folders = model_folders(source.files)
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
    from eaglekit.io.hub import open_repository

    return open_repository(hub_id["repo"], hub_id["revision"], hub_id["folder"].removeprefix("/")), None
