"""Output that appears whole or not at all, whatever kills the process or runs beside it."""

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from eaglekit.findings import Code, EaglekitError, os_failure
from eaglekit.io import libc

WORK_SUFFIX = ".eaglekit-work"
_OPEN_FILE = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")
_MKDIR_ATTEMPTS = 5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """A device, a pipe or one of this process's open files: it is written to, never replaced."""
    special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return special or bool(_OPEN_FILE.fullmatch(os.path.abspath(path)))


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


def _link(source: Path, destination: Path) -> None:
    """A second name for the same file; a copy where the file system has no hard links."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination, follow_symlinks=False)
    except FileExistsError:
        raise
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _entries(folder: Path) -> Iterator[tuple[str, bool]]:
    """Everything under a folder, parents first: its name there, and whether it is a folder. Links are not followed."""
    for entry in sorted(folder.iterdir()):
        is_folder = entry.is_dir() and not entry.is_symlink()
        yield entry.name, is_folder
        if is_folder:
            yield from ((f"{entry.name}/{name}", nested) for name, nested in _entries(entry))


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

    @property
    def _aside(self) -> Path:
        return self.work / "old"

    def _swap(self) -> None:
        if not libc.exchange(self.path, self.destination):
            self.destination.rename(self._aside)  # `tidy` restores it after a kill between these renames
            self.path.rename(self.destination)
            self._aside.rename(self.path)

    def _replace_in_folder(self, replaced: Collection[str]) -> None:
        """A stand-in, with links to the files that stay, takes the folder's place while the folder itself is updated.
        So it is whole at every moment, and remains the same folder for a shell or a repository that is inside it."""
        written = [name for name, is_folder in _entries(self.path) if not is_folder]
        for name, is_folder in _entries(self.destination):
            old, new = self.destination / name, self.path / name
            if is_folder:
                new.mkdir(mode=old.stat().st_mode | 0o700, exist_ok=True)
            elif name not in replaced:
                _link(old, new)
            elif name in written and not (old.is_symlink() or new.is_symlink()):
                shutil.copymode(old, new)
        shutil.copymode(self.destination, self.path)
        self._swap()
        for name in replaced:
            (self.path / name).unlink(missing_ok=True)
        for name in written:
            _link(self.destination / name, self.path / name)
        self._swap()

    def commit(self, replaced: Collection[str] = ()) -> None:
        """In a folder that exists, only the `replaced` files go. A file keeps its permissions."""
        sync(self.path)
        if self.destination.is_dir():
            self._replace_in_folder(replaced)
        else:
            if self.destination.exists():
                shutil.copymode(self.destination, self.path)
            self.path.replace(self.destination)
        remove(self.kept)

    def tidy(self) -> None:
        if self._aside.exists() and self.path.exists():  # killed while nothing stood at the destination
            if self.destination.exists():
                message = f"An interrupted run left the earlier {self.destination} in {self._aside}."
                raise EaglekitError(Code.BAD_OUTPUT, message, "Move it back, or take what you need and remove it.")
            self._aside.rename(self.destination)
        elif self._aside.exists() and not self.destination.exists():
            self._aside.rename(self.destination)
        for leftover in self.work.iterdir():
            if leftover.name not in ("lock", self.kept.name):
                remove(leftover)


def _make_folder(folder: Path) -> None:
    """Another run may remove a parent that it had made, just as this one needs it."""
    for _ in range(_MKDIR_ATTEMPTS):
        with suppress(FileNotFoundError, FileExistsError):
            folder.mkdir(parents=True, exist_ok=True)
            return
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def _locked(work: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock

    if work.is_symlink():
        work.unlink()
    while True:
        with ExitStack() as stack:
            # The previous holder removes the folder as it leaves, so whoever waited must start over.
            _make_folder(work)
            try:
                stack.enter_context(FileLock(work / "lock", timeout=timeout))
            except (FileNotFoundError, FileExistsError):  # a lock file that is there by now is another run's
                continue
            if not (work / "lock").exists():
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    (work / "lock").unlink()
                    work.rmdir()
            return


def _cannot_write(destination: Path, error: OSError) -> EaglekitError:
    fix = "Free some space." if error.errno in _NO_ROOM else "Choose a place that you can write to."
    return EaglekitError(Code.BAD_OUTPUT, f"Cannot write {destination}: {error.strerror or error}.", fix)


@contextmanager
def _with_own_cause(stage: Stage) -> Iterator[None]:
    """Whoever holds a stage also reads files and runs models, whose errors are not the stage's."""
    try:
        yield
    except OSError as error:
        path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | os.PathLike) else None
        is_of_stage = path and (path.is_relative_to(stage.work) or path.is_relative_to(stage.destination))
        if is_of_stage or (error.errno in _NO_ROOM and not path):
            raise
        raise os_failure(error) from error


@contextmanager
def staged(destination: Path, *, timeout: float = -1) -> Iterator[Stage]:
    """Hold the destination's lock and a work folder beside it, cleared of whatever a killed run left. A link is
    written through."""
    destination = real_path(destination)
    stage = Stage(destination, destination.parent / f".{destination.name}{WORK_SUFFIX}")
    created = [folder for folder in destination.parents if not os.path.lexists(folder)]
    try:
        with _locked(stage.work, timeout):
            try:
                stage.tidy()
                with _with_own_cause(stage):
                    yield stage
            finally:
                stage.tidy()
                with suppress(OSError):
                    stage.kept.rmdir()
    except TimeoutError:
        raise
    except OSError as error:
        raise _cannot_write(destination, error) from error
    finally:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()


def refuse_unwritable(destination: Path) -> None:
    """For what `staged` does not show: it makes only a folder beside the destination."""
    if os.path.islink(real_path(destination)):
        raise _cannot_write(destination, OSError(errno.ELOOP, os.strerror(errno.ELOOP)))
    if os.path.exists(destination) and not os.access(destination, os.W_OK):
        raise _cannot_write(destination, OSError(errno.EACCES, os.strerror(errno.EACCES)))


def write_file(path: Path, content: bytes) -> None:
    """Replace a file atomically. A stream is written directly."""
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    with staged(path) as stage:
        stage.path.write_bytes(content)
        stage.commit()
