"""What an output calls the files that it was made from. Others will read it, so it holds no local path."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eaglekit.files.source import ModelName

_IN_HUB_CACHE = re.compile(r".*/models--(?P<id>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})")


def in_hub_cache(name: ModelName) -> tuple[str, str] | None:
    """The id and the commit of a folder that the Hub's client downloaded."""
    found = _IN_HUB_CACHE.fullmatch(Path(name).expanduser().absolute().as_posix())
    return (found["id"].replace("--", "/"), found["revision"]) if found else None


def is_local(name: ModelName) -> bool:
    return os.path.lexists(os.path.expanduser(name))


def last_part(path: ModelName) -> str:
    return os.path.basename(os.path.abspath(os.path.expanduser(path)))


def public_name(name: ModelName) -> str:
    """A Hub id stays, and a path becomes its last part."""
    if not is_local(name):
        return os.fspath(name)
    cached = in_hub_cache(name)
    return cached[0] if cached else last_part(name)


class Scrubber:
    """Replaces some paths wherever a message or a record quotes them."""

    def __init__(self, paths: Iterable[ModelName | None]) -> None:
        self._names: dict[str, str] = {}
        for path in paths:
            if path and is_local(path):
                self.add(path, public_name(path))

    def add(self, path: ModelName, name: str) -> None:
        whole = Path(path).expanduser()
        for spelling in (os.fspath(path), str(whole), os.path.abspath(whole), str(whole.resolve())):
            if os.sep in spelling.rstrip(os.sep):
                self._names[spelling] = name

    def scrubbed(self, value: Any) -> Any:
        """Text, or JSON's values with every text in them."""
        if isinstance(value, dict):
            return {key: self.scrubbed(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.scrubbed(item) for item in value]
        if not isinstance(value, str | Path):
            return value
        text = os.fspath(value)
        for path in sorted(self._names, key=len, reverse=True):
            text = text.replace(path, self._names[path])
        return text
