"""Prompts in a seeded, shuffled order. Only those that are asked for are held, so a log may have any size."""

import hashlib
import heapq
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from eaglekit.findings import Code, EaglekitError
from eaglekit.prompts.conversation import Conversation

Read = Callable[[], Iterable[Conversation]]

_FIRST_HELD = 512
_AHEAD = 4  # a later reading holds this many times the prompts that it was made for


def rank(seed: int, index: int) -> bytes:
    """The lowest is drawn first."""
    return hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()


def _spooled(conversations: Iterable[Conversation]) -> Read:
    """For a pipe, which can be read only once. The copy has no name, so nothing else can read or change it."""
    file, count = tempfile.TemporaryFile(), 0  # noqa: SIM115
    for conversation in conversations:
        pickle.dump(conversation, file)
        count += 1

    def read() -> Iterator[Conversation]:
        file.seek(0)
        return (pickle.load(file) for _ in range(count))

    weakref.finalize(read, file.close)
    return read


class Draw:
    """Making one reads the whole set, and shows each conversation to `see`."""

    def __init__(
        self, read: Read, seed: int, *, is_piped: bool, see: Callable[[Conversation], None] = lambda _: None
    ) -> None:
        self._read = _spooled(read()) if is_piped else read
        self.seed = seed
        self.available = 0

        def counted() -> Iterator[Conversation]:
            for conversation in self._read():
                self.available += 1
                see(conversation)
                yield conversation

        self._held = self._lowest(counted(), _FIRST_HELD)

    def _lowest(self, conversations: Iterable[Conversation], count: int) -> list[Conversation]:
        lowest = heapq.nsmallest(count, conversations, key=lambda each: rank(self.seed, each.index))
        return [replace(each, index=index, drawn_from=each.index) for index, each in enumerate(lowest)]

    def first(self, count: int) -> list[Conversation]:
        """Numbered in the order of the draw. What a server has added to its log meanwhile is left out."""
        if len(self._held) < min(count, self.available):
            more = self._lowest(islice(self._read(), self.available), count * _AHEAD)
            if more[: len(self._held)] != self._held or len(more) < min(count, self.available):
                raise EaglekitError(Code.BAD_FILE, "The prompts changed during the run.", "Measure on a copy of them.")
            self._held = more
        return self._held[:count]
