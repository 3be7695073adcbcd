"""n-gram lookup on one request's tokens, by either of vLLM's two rules."""

from collections.abc import Sequence

from eaglekit.drafters.alternatives import Lookup


class NgramIndex:
    """Ask it about ever longer beginnings of one sequence."""

    def __init__(self, lookup: Lookup, *, takes_earliest: bool) -> None:
        self._lengths = range(lookup.longest, lookup.shortest - 1, -1)
        self._takes_earliest = takes_earliest
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram is followed
        self._indexed = 0

    def drafts(self, tokens: Sequence[int], known: int, k: int) -> list[int]:
        """After the first `known` tokens. Under the earlier rule there may be fewer than k."""
        note = self._ends.setdefault if self._takes_earliest else self._ends.__setitem__
        for length in self._lengths:
            for end in range(max(length, self._indexed), known):
                note(tuple(tokens[end - length : end]), end)
        self._indexed = known
        matches = (self._ends.get(tuple(tokens[known - length : known])) for length in self._lengths if length < known)
        start = next(filter(None, matches), known)
        found = list(tokens[start : min(start + k, known)])
        return found if self._takes_earliest else found + [tokens[known - 1]] * (k - len(found))
