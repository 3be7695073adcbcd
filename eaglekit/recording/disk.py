"""What a recording will take on disk. It is refused, or stopped, as soon as that is more than there is."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.atomic import WORK_SUFFIX, real_path
from eaglekit.progress import shown_size
from eaglekit.recording.workload import Length
from eaglekit.trace.records import Recording, RequestKey

Place = Literal["file", "cache", "temporary"]  # where a trace goes. A temporary one stays in its parts
SizeOf = Callable[[Sequence[tuple[Sequence[int], int]]], int]  # as `trace_bytes`, without the tables

# A limit beyond this is taken for a safeguard, not for a length, until enough answers have shown theirs.
_LONG_ANSWER = 1024
_ENOUGH_ANSWERS = 16
_OTHER_PLACES: dict[Place, str] = {
    "file": "choose another --out",
    "cache": "set EAGLEKIT_CACHE to another disk, run `eaglekit cache clear`, or pass --no-cache",
    "temporary": "set TMPDIR to another disk",
}


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))


def free_disk_bytes(path: Path) -> int:
    """Where this file or folder is, or would be."""
    return shutil.disk_usage(_existing(path)).free


def is_same_disk(first: Path, second: Path) -> bool:
    return _existing(first).stat().st_dev == _existing(second).stat().st_dev


def interrupted_bytes(path: Path) -> int:
    """What an interrupted recording to this file has left beside it."""
    path = real_path(path)
    return sum(
        each.stat().st_size for each in path.with_name(f".{path.name}{WORK_SUFFIX}").rglob("*") if each.is_file()
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Destination:
    path: Path  # the trace's, or that of its parts
    place: Place
    table_bytes: int = 0
    download_bytes: int = 0  # of the target, if it is still to come to the same disk
    parts_share: bool = True  # a server's answers are stored one by one, so each with its whole beginning
    shares_to_collect: int = 1  # of workers, for the one that writes the trace; 0 for the others
    reclaimed_bytes: int = 0  # of an interrupted run that is not looked into: they are resumed or removed


def _shown_folder(destination: Destination) -> str:
    if destination.place == "temporary":
        return tempfile.gettempdir()
    return str(
        next((each for each in destination.path.parents if each.name.endswith(WORK_SUFFIX)), destination.path).parent
    )


class DiskNeed:
    """The parts that are still to come, and the trace, which is written while they are all there."""

    def __init__(
        self, lengths: Sequence[Length], done: set[RequestKey], size_of: SizeOf, destination: Destination
    ) -> None:
        self._destination = destination
        self._rows = {each.key: row for row, each in enumerate(lengths)}
        self._prompt, self._least, self._most = np.array([(each.prompt, each.least, each.most) for each in lengths]).T
        self._is_done = np.array([each.key in done for each in lengths])
        self._token_bytes = size_of([((), 3)]) - size_of([((), 2)])
        unshared = size_of([((), each.least) for each in lengths])
        self._request_bytes = unshared / len(lengths) - self._token_bytes * self._least.mean()
        self._shared_bytes = unshared - size_of([(each.beginning, each.least) for each in lengths])
        self._download_bytes = destination.download_bytes

    def _unshared(self, lengths: np.ndarray) -> float:
        return float(lengths.sum() * self._token_bytes + len(lengths) * self._request_bytes)

    def _trace(self, lengths: np.ndarray) -> int:
        shares = max(1, self._destination.shares_to_collect)
        return round(shares * (self._unshared(lengths) - self._shared_bytes)) + self._destination.table_bytes

    def _to_write(self, lengths: np.ndarray, *, parts_share: bool) -> int:
        destination, is_left = self._destination, ~self._is_done
        shared = self._shared_bytes * parts_share
        total = self._unshared(lengths[is_left]) - shared * is_left.mean() + self._download_bytes
        if destination.shares_to_collect and destination.place != "temporary":
            total += (destination.shares_to_collect - 1) * (self._unshared(lengths) - shared) + self._trace(lengths)
        return max(0, round(total) - destination.reclaimed_bytes)

    @property
    def least_trace_bytes(self) -> int:
        return self._trace(self._least)

    @property
    def most_trace_bytes(self) -> int:
        return self._trace(self._most)

    @property
    def most_bytes(self) -> int:
        return self._to_write(self._most, parts_share=False)

    @property
    def free_bytes(self) -> int:
        return free_disk_bytes(self._destination.path)

    def _likely_lengths(self) -> np.ndarray:
        """Short answers end first, so those that have ended do not overstate the rest."""
        answers = (self._most - self._prompt)[self._is_done]
        usual = answers.mean() if len(answers) >= _ENOUGH_ANSWERS else _LONG_ANSWER
        return np.asarray(np.clip(self._prompt + usual, self._least, self._most))

    def require(self) -> None:
        destination, lengths = self._destination, self._likely_lengths()
        needed, free = self._to_write(lengths, parts_share=destination.parts_share), self.free_bytes
        if needed <= free:
            return
        is_open = self._least < self._most
        usual = (lengths - self._prompt)[is_open].mean() if is_open.any() else None
        what = ["its parts"] * (not self._is_done.all()) + ["the trace"] * (destination.place != "temporary")
        what += ["the target's weights"] * bool(self._download_bytes)
        message = (
            f"{f'With answers of {usual:.0f} tokens, the' if usual else 'The'} recording needs {shown_size(needed)} "
            f"for {' and '.join(what)}, but the disk of {_shown_folder(destination)} has {shown_size(free)} free."
        )
        if self._is_done.any() and destination.place != "temporary":
            message += f" The {self._is_done.sum():,} requests that are recorded are kept for the next run."
        less = f"--features int8, --limit{' or --max-new-tokens' if usual else ''}"
        fix = f"Free some space, or {_OTHER_PLACES[destination.place]}. Or record less, with {less}."
        raise EaglekitError(Code.BAD_OUTPUT, message, fix)

    def note_stored(self, recordings: Sequence[Recording]) -> None:
        """Raises as soon as their lengths show that the rest cannot follow."""
        self._download_bytes = 0
        for answer in (each.answer for each in recordings):
            if (row := self._rows.get(answer.key)) is not None:
                self._prompt[row], self._is_done[row] = answer.prompt_tokens, True
                self._least[row] = self._most[row] = answer.prompt_tokens + answer.output_tokens
        self.require()
