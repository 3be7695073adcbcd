"""The cache of traces: one file for each identity, the least recently used removed beyond a size limit."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eaglekit.decode.trace import read_trace
from eaglekit.files.atomic import WORK_SUFFIX, remove, staged
from eaglekit.files.source import cache_folder
from eaglekit.findings import EaglekitError
from eaglekit.recipe.options import parse_size

_DEFAULT_LIMIT = "20GB"
_NAME = re.compile(rf"\.?([0-9a-f]{{32}}\.safetensors)({re.escape(WORK_SUFFIX)})?")


@dataclass(frozen=True, slots=True)
class CachedTrace:
    path: str
    bytes: int
    last_used: float
    target: str | None  # None for a recording that is unfinished or damaged
    prompts: int


def trace_folder() -> Path:
    return cache_folder() / "traces"


def trace_path(key: str) -> Path:
    return trace_folder() / f"{key}.safetensors"


def size_limit() -> int:
    return parse_size(os.environ.get("EAGLEKIT_CACHE_LIMIT") or _DEFAULT_LIMIT)


def _usage() -> dict[Path, tuple[float, int]]:
    """Each trace's last use and size, with what an interrupted recording of it left; oldest first."""
    usage: dict[Path, tuple[float, int]] = {}
    for entry in trace_folder().glob("*"):
        if name := _NAME.fullmatch(entry.name):
            with suppress(OSError):  # another process may be removing it
                size = sum(file.stat().st_size for file in (entry, *entry.rglob("*")) if file.is_file())
                used, before = usage.get(entry.with_name(name[1]), (0.0, 0))
                usage[entry.with_name(name[1])] = (max(used, entry.stat().st_mtime), before + size)
    return dict(sorted(usage.items(), key=lambda item: item[1]))


def list_traces() -> list[CachedTrace]:
    listed = []
    for path, (used, size) in _usage().items():
        try:
            trace = read_trace(path)
            listed.append(CachedTrace(str(path), size, used, trace.target.name, len(trace.identity.prompts)))
        except (EaglekitError, OSError):
            listed.append(CachedTrace(str(path), size, used, None, 0))
    return listed[::-1]


def shrink(limit: int) -> list[Path]:
    """Remove traces until the rest fit. One that a running command holds is left alone."""
    usage, removed = _usage(), []
    total = sum(size for _, size in usage.values())
    for path, (_, size) in usage.items():
        if total > limit or not limit:
            with suppress(TimeoutError), staged(path, timeout=0) as stage:
                remove(path)
                remove(stage.kept)
                total -= size
                removed.append(path)
    return removed
