"""What stays out of files that others will read. Private text becomes a fingerprint, which still compares equal, and
a local path becomes its last part."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from eaglekit.io.source import ModelName
from eaglekit.io.text import digest

_FINGERPRINT = re.compile("fingerprint:[0-9a-f]{32}")

_IN_HUB_CACHE = re.compile(r".*/models--(?P<id>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})")


def is_switch(value: object) -> bool:
    """Such as `enable_thinking: false`, which holds no text."""
    return value is None or isinstance(value, bool)


def masked(value: Any) -> Any:
    """Masking it again changes nothing."""
    if is_switch(value) or (isinstance(value, str) and _FINGERPRINT.fullmatch(value)):
        return value
    return f"fingerprint:{digest(value)}"


def masked_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: masked(value) for name, value in options.items()}


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A report's settings as they are published, and as a baseline is compared: without the template's variables."""
    options = settings.get("template_options")
    if options and isinstance(options, dict):
        options = masked(options)
    return {**settings, "template_options": options}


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
