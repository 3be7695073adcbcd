"""Our version, and those that a report states."""

from contextlib import suppress
from functools import cache

__version__ = "0.2.0"


@cache
def _installed(package: str) -> str | None:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def versions(*packages: str) -> dict[str, str]:
    """Ours, Python's, and those of these packages."""
    import platform

    found = {package: version for package in packages if (version := _installed(package))}
    return {"eaglekit": __version__, "python": platform.python_version(), **found}
