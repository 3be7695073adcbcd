"""Output that appears whole or not at all, whatever kills the process or runs beside it."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from eaglekit.findings import Code, EaglekitError

WORK_SUFFIX = ".eaglekit-work"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def refuse_overlap(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is, lies inside or contains an input, or that leads into the Hub's cache."""
    place = Path(os.path.realpath(output))
    for given in inputs:
        held = Path(os.path.realpath(given))
        if place.is_relative_to(held) or held.is_relative_to(place):
            raise EaglekitError(
                Code.BAD_OUTPUT,
                f"The output {output} is, lies inside or contains the input {given}.",
                "Inputs are never modified: choose a place apart from them.",
            )
    for folder in place.parents:
        if folder.name.startswith(("models--", "datasets--")) and (folder / "snapshots").is_dir():
            raise EaglekitError(Code.BAD_OUTPUT, f"The output {output} leads into the Hub's cache.", "Choose another.")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Put a file, or a folder and all in it, on the disk."""
    if path.is_symlink():
        return
    for child in path.iterdir() if path.is_dir() else ():
        sync(child)
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


@dataclass(frozen=True, slots=True)
class Stage:
    """Write to `path`, then `commit`. `kept` survives an interruption, for the next run to resume from."""

    destination: Path
    work: Path

    @property
    def path(self) -> Path:
        return self.work / "new"

    @property
    def kept(self) -> Path:
        return self.work / "kept"

    def commit(self) -> None:
        sync(self.path)
        if not (self.path.is_dir() and self.destination.exists()):
            self.path.replace(self.destination)
        elif not _exchange(self.path, self.destination):
            self.destination.rename(self.work / "old")  # `tidy` restores it after a kill between these renames
            self.path.rename(self.destination)
        remove(self.kept)

    def tidy(self) -> None:
        old = self.work / "old"
        if old.exists() and not self.destination.exists():
            old.rename(self.destination)
        for leftover in self.work.iterdir():
            if leftover.name not in ("lock", self.kept.name):
                remove(leftover)


@contextmanager
def _locked(work: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock

    if work.is_symlink():
        work.unlink()
    while True:
        with ExitStack() as stack:
            # The previous holder removes the folder as it leaves, so whoever waited must start over.
            with suppress(FileNotFoundError):
                work.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(work / "lock", timeout=timeout))
            if not (work / "lock").exists():
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    (work / "lock").unlink()
                    work.rmdir()
            return


@contextmanager
def staged(destination: Path, *, timeout: float = -1) -> Iterator[Stage]:
    """Hold the destination's lock and a work folder beside it, cleared of whatever a killed run left."""
    destination = Path(os.path.abspath(destination))
    stage = Stage(destination, destination.with_name(f".{destination.name}{WORK_SUFFIX}"))
    created = [folder for folder in destination.parents if not os.path.lexists(folder)]
    try:
        with _locked(stage.work, timeout):
            try:
                stage.tidy()
                yield stage
            finally:
                stage.tidy()
                with suppress(OSError):
                    stage.kept.rmdir()
    except TimeoutError:
        raise
    except OSError as error:
        raise EaglekitError(
            Code.BAD_OUTPUT,
            f"Cannot write {destination}: {error.strerror or error}.",
            "Free some space, or choose a folder that you can write to.",
        ) from error
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def write_file(path: Path, content: bytes) -> None:
    """Replace a file atomically. A device or pipe is written directly."""
    refuse_overlap(path, ())
    if path.is_dir():
        raise EaglekitError(Code.BAD_OUTPUT, f"{path} is a folder.", "Give the name of a file.")
    if path.exists() and (not path.is_file() or path.parts[:2] == ("/", "dev")):
        with path.open("ab") as stream:
            stream.write(content)
        return
    with staged(path) as stage:
        stage.path.write_bytes(content)
        stage.commit()
