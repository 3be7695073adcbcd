"""Rounds counted as vLLM counts them, and the rates that follow. Counts are summed before any division."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from eaglekit.recipe.options import Decoding

_CONTEXT_BUCKET = 128  # the first bucket's end; each later one is twice as long


@dataclass(frozen=True, slots=True)
class Answer:
    """One request and what the target answered. Only the first few keep their text, as samples for reports."""

    conversation: int
    turn: int
    category: str
    images: int
    prompt_tokens: int
    output_tokens: int
    question: str | None = None
    pieces: tuple[str, ...] = ()  # the text of each output token

    @property
    def key(self) -> tuple[int, int]:
        return self.conversation, self.turn


@dataclass(frozen=True, slots=True)
class Rounds:
    answer: Answer
    accepted: tuple[int, ...]  # the drafts accepted in each round


@dataclass(frozen=True, slots=True)
class Counts:
    drafts: int
    accepted: int
    acceptance_length: float | None


@dataclass(frozen=True, slots=True)
class RequestCounts:
    conversation: int
    turn: int
    category: str
    images: int
    prompt_tokens: int
    output_tokens: int
    drafts: int
    accepted: int
    accepted_per_position: tuple[int, ...]
    acceptance_length: float | None


@dataclass(frozen=True, slots=True)
class ChainLength:
    k: int
    drafts: int
    accepted: int
    accepted_per_position: tuple[int, ...]
    acceptance_length: float
    speedup: float | None = None  # modelled, from the cost of drafting


@dataclass(frozen=True, slots=True)
class Acceptance:
    """`drafts` counts rounds, as in vLLM. `position_rates` divides by all rounds, `conditional_rates` by those that
    reached the position. `interval` is a 95% interval over prompts."""

    k: int
    drafts: int
    draft_tokens: int
    accepted: int
    accepted_per_position: tuple[int, ...]
    acceptance_length: float
    interval: tuple[float, float]
    acceptance_rate: float
    position_rates: tuple[float, ...]
    conditional_rates: tuple[float | None, ...]
    by_category: dict[str, Counts]
    by_context: dict[str, Counts]
    by_images: dict[str, Counts]
    requests: tuple[RequestCounts, ...]
    by_k: tuple[ChainLength, ...] = field(default=())
    draft_cost: float | None = None
    best_k: int | None = None


def length_of(acceptance: Acceptance | None) -> float | None:
    return acceptance.acceptance_length if acceptance else None


def walk(runs: Sequence[int], k: int) -> tuple[int, ...]:
    """From each slot's run of correct drafts, what a chain of k accepts in each round."""
    accepted, slot = [], 0
    while slot < len(runs):
        accepted.append(min(runs[slot], k))
        slot += accepted[-1] + 1
    return tuple(accepted)


def _counts(accepted: Sequence[int]) -> Counts:
    return Counts(len(accepted), sum(accepted), 1 + sum(accepted) / len(accepted) if accepted else None)


def _per_position(accepted: Sequence[int], k: int) -> tuple[int, ...]:
    return tuple(sum(count > position for count in accepted) for position in range(k))


@cache
def student_95(samples: int) -> float:
    """The two-sided 95% point of Student's t. mpmath comes with torch, and imports in a tenth of SciPy's time."""
    import mpmath

    freedom = max(samples - 1, 1)

    def share_within(t: float) -> float:
        return float(mpmath.betainc(0.5, freedom / 2, 0, t * t / (freedom + t * t), regularized=True))

    return float(mpmath.findroot(lambda t: share_within(t) - 0.95, (1.9, 2.0), tol=1e-20))


def influences(pairs: Sequence[tuple[int, int]]) -> list[float]:
    """How far each prompt's (drafts, accepted) moves the pooled acceptance length. They sum to zero."""
    drafts = sum(count for count, _ in pairs)
    rate = sum(accepted for _, accepted in pairs) / drafts
    return [(accepted - rate * count) / drafts for count, accepted in pairs]


def margin(moves: Sequence[float]) -> float:
    """Half the width of a 95% interval, from each independent unit's influence."""
    return student_95(len(moves)) * math.sqrt(sum(move**2 for move in moves) * len(moves) / (len(moves) - 1))


def by_conversation(requests: Iterable[tuple[int, int, int]]) -> dict[int, tuple[int, int]]:
    """Sum (conversation, drafts, accepted) over turns, which are not independent."""
    sums: dict[int, tuple[int, int]] = {}
    for conversation, drafts, accepted in requests:
        before = sums.get(conversation, (0, 0))
        sums[conversation] = (before[0] + drafts, before[1] + accepted)
    return sums


def _interval(requests: Sequence[Rounds], length: float, k: int) -> tuple[float, float]:
    sums = by_conversation((r.answer.conversation, len(r.accepted), sum(r.accepted)) for r in requests if r.accepted)
    units = list(sums.values()) if len(sums) > 1 else [(1, count) for r in requests for count in r.accepted]
    half = margin(influences(units)) if len(units) > 1 else math.inf
    return max(1.0, length - half), min(k + 1.0, length + half)


def _grouped(requests: Sequence[Rounds], name: Callable[[Answer], str]) -> dict[str, Counts]:
    groups: dict[str, list[int]] = defaultdict(list)
    for request in requests:
        groups[name(request.answer)] += request.accepted
    return {group: _counts(accepted) for group, accepted in sorted(groups.items())}


def _by_context(requests: Sequence[Rounds]) -> dict[str, Counts]:
    buckets: dict[int, list[int]] = defaultdict(list)
    for request in requests:
        position = request.answer.prompt_tokens
        for count in request.accepted:
            buckets[(position // _CONTEXT_BUCKET).bit_length()].append(count)
            position += count + 1
    return {
        f"{_CONTEXT_BUCKET * (1 << bucket >> 1)}-{(_CONTEXT_BUCKET << bucket) - 1}": _counts(accepted)
        for bucket, accepted in sorted(buckets.items())
    }


def _request_counts(request: Rounds, k: int) -> RequestCounts:
    answer, counts = request.answer, _counts(request.accepted)
    sizes = (answer.images, answer.prompt_tokens, answer.output_tokens, counts.drafts, counts.accepted)
    return RequestCounts(
        *answer.key, answer.category, *sizes, _per_position(request.accepted, k), counts.acceptance_length
    )


def chain_length(requests: Sequence[Rounds], k: int, draft_cost: float | None) -> ChainLength:
    accepted = [count for request in requests for count in request.accepted]
    length = 1 + sum(accepted) / len(accepted)
    speedup = None if draft_cost is None else length / (1 + k * draft_cost)
    return ChainLength(k, len(accepted), sum(accepted), _per_position(accepted, k), length, speedup)


def summarise(requests: Sequence[Rounds], k: int, drafts_per_round: int) -> Acceptance | None:
    """None when no round took place, which is no measurement at all."""
    if not any(request.accepted for request in requests):
        return None
    pooled = chain_length(requests, k, None)
    reached = (pooled.drafts, *pooled.accepted_per_position)
    pictured = any(request.answer.images for request in requests)
    return Acceptance(
        k=k,
        drafts=pooled.drafts,
        draft_tokens=pooled.drafts * drafts_per_round,
        accepted=pooled.accepted,
        accepted_per_position=pooled.accepted_per_position,
        acceptance_length=pooled.acceptance_length,
        interval=_interval(requests, pooled.acceptance_length, k),
        acceptance_rate=pooled.accepted / (pooled.drafts * drafts_per_round),
        position_rates=tuple(count / pooled.drafts for count in reached[1:]),
        conditional_rates=tuple(reached[i + 1] / reached[i] if reached[i] else None for i in range(k)),
        by_category=_grouped(requests, lambda answer: answer.category),
        by_context=_by_context(requests),
        by_images=_grouped(requests, lambda answer: f"with{'' if answer.images else 'out'} images") if pictured else {},
        requests=tuple(_request_counts(request, k) for request in requests),
    )


@dataclass(slots=True)
class Counted:
    answers: list[Answer] = field(default_factory=list)
    runs: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    live: list[Rounds] | None = None

    def rounds(self, k: int) -> list[Rounds]:
        return [Rounds(answer, walk(self.runs[answer.key], k)) for answer in sorted(self.answers, key=lambda a: a.key)]


def acceptance_of(counted: Counted, decoding: Decoding, max_k: int, measured_cost: float | None) -> Acceptance | None:
    rounds = sorted(counted.live, key=lambda r: r.answer.key) if counted.live else counted.rounds(decoding.depth)
    acceptance = summarise(rounds, decoding.depth, decoding.tree.tokens - 1 if decoding.tree else decoding.k)
    if not acceptance or decoding.tree or not any(counted.runs.values()):
        return acceptance
    cost = measured_cost if decoding.draft_cost is None else decoding.draft_cost
    chains = tuple(chain_length(counted.rounds(k), k, cost) for k in range(1, max_k + 1))
    best = None if cost is None else max(chains, key=lambda chain: chain.speedup or 0).k
    return replace(acceptance, by_k=chains, draft_cost=cost, best_k=best)
