"""The uncertainty of an acceptance length. Distinct conversations are the independent units;
their turns and rounds are not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol


class Pair(NamedTuple):
    drafts: int
    accepted: int


class _Request(Protocol):
    @property
    def conversation(self) -> int: ...
    @property
    def drafts(self) -> int: ...
    @property
    def accepted(self) -> int: ...


def by_conversation(requests: Iterable[_Request]) -> dict[int, Pair]:
    sums: dict[int, Pair] = {}
    for request in requests:
        before = sums.get(request.conversation, Pair(0, 0))
        sums[request.conversation] = Pair(before.drafts + request.drafts, before.accepted + request.accepted)
    return sums


def merged(pairs: Mapping[int, tuple[int, int]], repeats: Mapping[int, int]) -> dict[int, Pair]:
    """A conversation that `repeats` an earlier one adds to that one's weight, but is no new sample."""
    sums: dict[int, Pair] = {}
    for conversation, (drafts, accepted) in pairs.items():
        first = repeats.get(conversation, conversation)
        before = sums.get(first, Pair(0, 0))
        sums[first] = Pair(before.drafts + drafts, before.accepted + accepted)
    return sums


@cache
def student_95(samples: int) -> float:
    """The two-sided 95% point of Student's t. mpmath comes with torch, and imports in a tenth of SciPy's time."""
    import mpmath

    freedom = max(samples - 1, 1)

    def share_within(t: float) -> float:
        return float(mpmath.betainc(0.5, freedom / 2, 0, t * t / (freedom + t * t), regularized=True))

    return float(mpmath.findroot(lambda t: share_within(t) - 0.95, (1.9, 2.0), tol=1e-20))


def influences(pairs: Sequence[tuple[int, int]]) -> list[float]:
    """How far each unit's (drafts, accepted) moves the pooled acceptance length. They sum to zero."""
    all_drafts = sum(drafts for drafts, _ in pairs)
    rate = sum(accepted for _, accepted in pairs) / all_drafts
    return [(accepted - rate * drafts) / all_drafts for drafts, accepted in pairs]


def margin(moves: Sequence[float]) -> float:
    """Half the width of a 95% interval, from each independent unit's influence."""
    count = len(moves)
    variance = sum(move**2 for move in moves) * count / (count - 1)
    return student_95(count) * math.sqrt(variance)
