"""The memory limits of a container or a batch job, which the machine's own figures do not show."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# Of both versions: the files with a limit, and what in memory.stat the kernel cannot reclaim.
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_UNRECLAIMABLE = (("total_rss", "total_shmem"), ("anon", "shmem"))


def _groups() -> Iterator[Path]:
    """This process's, and those above it. A container may see its own at the top, whatever its name."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (_MOUNT / controllers / group for group in (own, *own.parents))


def _used_bytes(group: Path) -> int:
    stated = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    names = next((names for names in _UNRECLAIMABLE if names[0] in stated), ())
    return sum(int(stated.get(name, 0)) for name in names)


def within_limits(total: int, free: int) -> tuple[int, int]:
    """What remains of the machine's total and free bytes. Other processes in a group take from its limit too."""
    for group in _groups():
        for name in _LIMITS:
            with suppress(OSError, ValueError):  # absent, or "max"
                limit = int((group / name).read_text())
                total, free = min(total, limit), min(free, limit)
                free = max(0, min(free, limit - _used_bytes(group)))
    return total, free
