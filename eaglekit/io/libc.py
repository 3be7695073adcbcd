"""The C library's functions that Python has no call for. docs/benchmarks.md states what each one gains."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def _call(name: str, *arguments: object) -> int | None:
    """None where the function is absent."""
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    return int(function(*arguments)) if function else None


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, and say whether that was possible."""
    return _call("renameat2", _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def keep_freed_memory() -> None:
    """glibc hands freed tensors back to the kernel, so that every pass faults their pages in again."""
    _call("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _TRIM_THRESHOLD, 128 << 20)


def trim_heap() -> None:
    """glibc keeps a finished batch's caches, yet seldom reuses their place for the next one's, which differ in size."""
    _call("malloc_trim", 0)


def mapped_ranges(path: Path) -> list[range]:
    """The addresses at which this process has mapped a file."""
    with suppress(OSError):
        entries = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
        bounds = [entry[0].split(b"-") for entry in entries if entry[5:] == [bytes(path.resolve())]]
        return [range(int(start, 16), int(stop, 16)) for start, stop in bounds]
    return []


def drop_pages(start: int, stop: int) -> None:
    """Of a mapped file that was not changed in memory. They leave the process, and come back if they are read again."""
    start -= start % mmap.PAGESIZE
    _call("madvise", ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
