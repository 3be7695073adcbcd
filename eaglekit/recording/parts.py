"""The parts of an unfinished recording, which keep its memory flat and let it resume."""

from collections.abc import Sequence
from pathlib import Path

from eaglekit.findings import EaglekitError
from eaglekit.io.atomic import remove
from eaglekit.trace.format import read_part, write_part
from eaglekit.trace.records import Recording


def parts_folder(kept: Path, name: str) -> Path:
    """Where one recording's parts go. Those of any other are removed."""
    for other in kept.glob("*"):
        if other.name != name:
            remove(other)
    return kept / name


def part_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.part"))


def read_parts(folder: Path) -> list[Recording]:
    return [recording for path in part_files(folder) for recording in read_part(path)]


def _remove_damaged_parts(folder: Path) -> None:
    """A power failure can leave one. Its requests are then recorded again."""
    for path in part_files(folder):
        try:
            for recording in read_part(path):
                recording.verify(range(recording.hidden_states.rows))
        except EaglekitError:
            path.unlink()


def add_part(folder: Path, recordings: Sequence[Recording], *, features: str) -> None:
    """Several threads may add parts at once."""
    conversation, turn = recordings[0].answer.key
    unfinished = folder / f"{conversation}-{turn}.unfinished"
    folder.mkdir(parents=True, exist_ok=True)
    remove(unfinished)
    write_part(unfinished, recordings, features)
    unfinished.rename(unfinished.with_suffix(".part"))


def sound_parts(folder: Path) -> list[Recording]:
    """What an interrupted run has left."""
    _remove_damaged_parts(folder)
    return read_parts(folder)
