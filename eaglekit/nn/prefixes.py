"""Several sequences as one flat row of tokens, in which whatever they begin with together stands only once.

Real traffic repeats its system prompt and tools in every request, and each turn of a dialogue repeats those before.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from eaglekit.io.tensors import Array


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence."""

    places: Array  # of all its tokens in the row
    own: slice  # the part of the row that it added, which holds its last tokens


def whole_span(length: int, *, start: int = 0) -> Span:
    """Of a sequence that shares nothing."""
    return Span(np.arange(start, start + length), slice(start, start + length))


@dataclass(slots=True)
class SharedRow:
    """Add the sequences in sorted order, which puts each beside the one that it has most in common with."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    _last: Sequence[int] = ()

    def shared_length(self, sequence: Sequence[int]) -> int:
        same = map(operator.eq, self._last, sequence)
        return sum(takewhile(bool, same))

    def add(self, sequence: Sequence[int]) -> None:
        shared = min(self.shared_length(sequence), len(sequence) - 1)
        own = slice(len(self.tokens), len(self.tokens) + len(sequence) - shared)
        earlier = self.spans[-1].places[:shared] if self.spans else np.empty(0, np.int64)
        self.spans.append(Span(np.concatenate([earlier, np.arange(own.start, own.stop)]), own))
        self.tokens += sequence[shared:]
        self.positions += range(shared, len(sequence))
        self._last = sequence
