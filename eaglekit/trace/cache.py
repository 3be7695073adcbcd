"""The cache of traces: one file for each identity, the least recently used removed beyond a size limit."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from eaglekit.findings import EaglekitError
from eaglekit.io.atomic import WORK_SUFFIX, remove, staged
from eaglekit.io.local import cache_folder
from eaglekit.options import parse_size
from eaglekit.trace.format import read_trace

_DEFAULT_LIMIT = "20GB"
_READER = ".reader-"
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


@dataclass(order=True, slots=True)
class _Usage:
    last_used: float = 0.0
    bytes: int = 0


def _usage() -> dict[Path, _Usage]:
    """By trace, with what an interrupted recording of it left; oldest first."""
    usage: dict[Path, _Usage] = {}
    for entry in trace_folder().glob("*"):
        if name := _NAME.fullmatch(entry.name):
            with suppress(OSError):  # another process may be removing it
                modified = entry.stat().st_mtime
                size = sum(file.stat().st_size for file in (entry, *entry.rglob("*")) if file.is_file())
                used = usage.setdefault(entry.with_name(name[1]), _Usage())
                used.last_used = max(used.last_used, modified)
                used.bytes += size
    return dict(sorted(usage.items(), key=lambda item: item[1]))


def list_traces() -> list[CachedTrace]:
    """The most recently used first."""
    listed = []
    for path, used in reversed(_usage().items()):
        entry = CachedTrace(path=str(path), bytes=used.bytes, last_used=used.last_used, target=None, prompts=0)
        with suppress(EaglekitError, OSError):
            trace = read_trace(path)
            entry = replace(entry, target=trace.target.name, prompts=len(trace.identity.prompts))
        listed.append(entry)
    return listed


@contextmanager
def being_read(path: Path) -> Iterator[None]:
    """Each reader holds a lock of its own, so that none waits for another. Enter it with the trace's lock held."""
    mark = path.with_name(f".{path.name}{_READER}{uuid.uuid4().hex}")
    try:
        with FileLock(mark):
            yield
    finally:
        mark.unlink(missing_ok=True)


def has_readers(path: Path) -> bool:
    """Ask with the trace's lock held. The marks of readers that were killed are removed."""
    for mark in path.parent.glob(f".{path.name}{_READER}*"):
        try:
            with FileLock(mark, timeout=0):
                mark.unlink(missing_ok=True)
        except (TimeoutError, PermissionError):
            return True
    return False


def shrink(limit: int) -> list[Path]:
    """Remove traces until the rest fit. One that a running command holds is left alone."""
    usage = _usage()
    total = sum(used.bytes for used in usage.values())
    removed = []
    for path, used in usage.items():
        if total > limit or not limit:
            with suppress(TimeoutError), staged(path, timeout=0) as stage:
                if has_readers(path):
                    continue
                remove(path)
                remove(stage.kept)
                total -= used.bytes
                removed.append(path)
    return removed
