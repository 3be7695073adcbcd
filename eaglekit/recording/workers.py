"""The processes that `torchrun` started. Each takes a share of the prompts, and none may go missing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from eaglekit.findings import Code, EaglekitError

T = TypeVar("T")

_PATIENCE = timedelta(hours=24)  # for a slow worker; a dead one closes its connection and is noticed at once
_CHUNK_BYTES = 64 << 20


def worker_rank() -> int | None:
    """None for a process on its own. Clusters also set RANK and WORLD_SIZE for jobs that have nowhere to meet."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    can_meet = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    if can_meet and rank.isdecimal() and size.isdecimal() and int(size) > 1:
        return int(rank)
    return None


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        message = "A worker died or could not be reached, so its prompts were not measured."
        raise EaglekitError(Code.RUN_FAILED, message, "See that worker's output, and run again.") from error


@dataclass(frozen=True, slots=True)
class Workers:
    rank: int = 0
    size: int = 1
    group: distributed.ProcessGroup | None = None

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every worker's value, on every worker."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _together():
            distributed.all_gather_object(values, value, self.group)
        return values

    def agree(self, what: str, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            message = f"The workers were not given the same {what}."
            raise EaglekitError(Code.RUN_FAILED, message, "Start every worker with the same files and options.")

    def collect(self, files: Sequence[Path], folder: Path) -> None:
        """Copy the other workers' files into the first one's `folder`: they may share no disk."""
        listings = self.gather([(file.name, file.stat().st_size) for file in files])
        with _together():
            if self.rank:
                for file in files:
                    _send(file, self.group)
                return
            for rank, listed in enumerate(listings[1:], 1):
                for name, size in listed:
                    _receive(folder / name, size, rank, self.group)


def _chunks(size: int) -> Iterator[torch.Tensor]:
    for start in range(0, size, _CHUNK_BYTES):
        yield torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8, device="cpu")


def _send(path: Path, group: distributed.ProcessGroup | None) -> None:
    with path.open("rb") as file:
        for chunk in _chunks(path.stat().st_size):
            file.readinto(chunk.numpy().data)
            distributed.send(chunk, 0, group)


def _receive(path: Path, size: int, sender: int, group: distributed.ProcessGroup | None) -> None:
    with path.open("wb") as file:
        for chunk in _chunks(size):
            distributed.recv(chunk, sender, group)
            file.write(chunk.numpy().data)


@contextmanager
def join_workers(distribute: bool) -> Iterator[Workers]:
    """Only if asked: a trainer's other ranks make no such call, and would be waited for."""
    if not distribute or worker_rank() is None:
        yield Workers()
        return
    with _together():
        if distributed.is_initialized():  # the caller's group may take only tensors on a GPU
            group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        else:
            distributed.init_process_group("gloo", timeout=_PATIENCE)
            group = None
    try:
        yield Workers(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(group)
