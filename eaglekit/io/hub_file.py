"""One large file on the Hub, at one commit, read in few and long ranges and never stored."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from threading import Lock
from urllib.parse import unquote

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.hub import Repository, repository_with
from eaglekit.io.tensors import Array

_ADDRESS = re.compile(
    r"hf://((?P<type>model|dataset)s/)?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<file>.+)"
)
_BLOCKS = 256  # that are kept
_BLOCK_BYTES = (16 << 10, 1 << 20)  # the least and the most
_REQUEST_BYTES = 16 << 20


class ReadAhead:
    """Reading that goes on from where it was fetches as much again as it has had. The blocks last used are kept."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._step = int(np.clip(-(-size // _BLOCKS), *_BLOCK_BYTES))
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._lock = Lock()

    def _fetch_from(self, first: int, needed: int) -> None:
        most = min(_REQUEST_BYTES // self._step, _BLOCKS)
        behind = next((count for count in range(most) if first - count - 1 not in self._blocks), most)
        wanted = min(most, needed + behind)
        count = next((count for count in range(wanted) if first + count in self._blocks), wanted)
        start = first * self._step
        data = self._fetch(start, min(count * self._step, self._size - start))
        for block, offset in enumerate(range(0, len(data), self._step), first):
            self._blocks[block] = data[offset : offset + self._step]
        while len(self._blocks) > _BLOCKS:
            self._blocks.popitem(last=False)

    def read(self, offset: int, length: int) -> Array:
        data, done = np.empty(length, np.uint8), 0
        with self._lock:
            while done < length:
                block, start = divmod(offset + done, self._step)
                if block not in self._blocks:
                    self._fetch_from(block, -(-(start + length - done) // self._step))
                self._blocks.move_to_end(block)
                piece = np.frombuffer(self._blocks[block], np.uint8)[start : start + length - done]
                data[done : done + len(piece)] = piece
                done += len(piece)
        return data


@dataclass(frozen=True, slots=True, kw_only=True)
class _Streamed(Repository):
    """For one of its files."""

    address: str
    ahead: ReadAhead

    @property
    def name(self) -> str:
        return self.address

    def read(self, file: str, offset: int, length: int) -> Array:
        return self.ahead.read(offset, length)


def open_hub_file(address: str) -> tuple[Repository, str]:
    """Gives what reads it, and its name there. A copy in the Hub's cache is used where it lies."""
    parts = _ADDRESS.fullmatch(address)
    if not parts:
        fix = "Write hf://OWNER/NAME[@REVISION]/FILE, or hf://datasets/OWNER/NAME[@REVISION]/FILE."
        raise EaglekitError(Code.BAD_OPTION, f"{address} is not the address of a file on the Hub.", fix)
    file, revision = parts["file"], parts["revision"] and unquote(parts["revision"])
    repository = repository_with(file, parts["repo"], revision, parts["type"] or "model")
    if repository.on_disk(file):
        return repository, file
    size = repository.size(file)
    if size > _REQUEST_BYTES and not repository.serves_ranges(file):
        message = f"The Hub's endpoint sends {address} only whole, not by range."
        raise EaglekitError(Code.HUB, message, "Fetch it with `hf download`, and run again.")
    ahead = ReadAhead(partial(repository.read_remote, file), size)
    pinned = {field.name: getattr(repository, field.name) for field in fields(repository)}
    return _Streamed(**pinned, address=address.removesuffix(f"/{file}"), ahead=ahead), file
