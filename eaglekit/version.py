"""Our version, and those that a report states."""

from contextlib import suppress

__version__ = "0.1.0"


def versions(*packages: str) -> dict[str, str]:
    """Ours, Python's, and those of these packages."""
    import platform

    found = {"eaglekit": __version__, "python": platform.python_version()}
    if packages:
        from importlib import metadata

        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                found[package] = metadata.version(package)
    return found
