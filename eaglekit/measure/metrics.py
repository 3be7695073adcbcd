"""Rounds counted as vLLM counts them, the rates that follow, and their uncertainty.

Counts are summed before any division. Distinct conversations are the independent units; their turns and rounds are not.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, pairwise
from statistics import NormalDist
from typing import Literal, NamedTuple, Protocol

from eaglekit.trace.records import Answer

ERROR_RATE = 0.05  # of an interval
_FIRST_CONTEXT_SPAN = 128  # tokens; each later span ends at twice the one before


SpeedupSource = Literal["estimated", "stated", "measured"]


class Pair(NamedTuple):
    drafts: int
    accepted: int


class _Request(Protocol):
    @property
    def conversation(self) -> int: ...
    @property
    def passes(self) -> int: ...
    @property
    def accepted(self) -> int: ...


def by_conversation(requests: Iterable[_Request]) -> dict[int, Pair]:
    """Every pass of the target counts as a round here, so that engines' ways of counting do not matter."""
    sums: dict[int, Pair] = {}
    for request in requests:
        before = sums.get(request.conversation, Pair(0, 0))
        sums[request.conversation] = Pair(before.drafts + request.passes, before.accepted + request.accepted)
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
def student(samples: int, error_rate: float = ERROR_RATE) -> float:
    """The two-sided point of Student's t. mpmath comes with torch, and imports in a tenth of SciPy's time."""
    import mpmath

    freedom = max(samples - 1, 1)

    def excess(log_t: float) -> float:
        square = mpmath.exp(2 * log_t)
        within = mpmath.betainc(0.5, freedom / 2, 0, square / (freedom + square), regularized=True)
        return float(mpmath.log((1 - within) / error_rate))

    normal = math.log(NormalDist().inv_cdf(1 - error_rate / 2))
    return math.exp(mpmath.findroot(excess, (normal, normal + 0.01), tol=1e-20))


def influences(pairs: Sequence[tuple[int, int]]) -> list[float]:
    """How far each unit's (drafts, accepted) moves the pooled acceptance length. They sum to zero."""
    all_drafts = sum(drafts for drafts, _ in pairs)
    rate = sum(accepted for _, accepted in pairs) / all_drafts
    return [(accepted - rate * drafts) / all_drafts for drafts, accepted in pairs]


def margin(moves: Sequence[float], error_rate: float = ERROR_RATE) -> float:
    """Half the width of an interval, from each independent unit's influence."""
    count = len(moves)
    variance = sum(move**2 for move in moves) * count / (count - 1)
    return student(count, error_rate) * math.sqrt(variance)


@dataclass(frozen=True, slots=True)
class Rounds:
    answer: Answer
    accepted: tuple[int, ...]  # the drafts accepted in each pass of the target
    repeats: int | None = None  # the earlier conversation that is the same as this one
    drafted: tuple[int, ...] | None = None  # those checked in each, where that is not always k
    skips_empty: bool = False  # a pass without drafts is not counted as a round

    @property
    def is_counted(self) -> list[bool]:
        if self.skips_empty and self.drafted:
            return list(map(bool, self.drafted))
        return [True] * len(self.accepted)

    @property
    def counted(self) -> list[int]:
        """The drafts accepted in each round."""
        return list(compress(self.accepted, self.is_counted))

    def draft_tokens(self, usual: int) -> int:
        return usual * len(self.accepted) if self.drafted is None else sum(self.drafted)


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
    passes: int
    repeats: int | None = None  # the earlier conversation that is the same as this one


@dataclass(frozen=True, slots=True)
class ChainLength:
    k: int
    drafts: int
    accepted: int
    accepted_per_position: tuple[int, ...]
    acceptance_length: float
    draft_tokens: int
    passes: int
    tokens_per_pass: float
    speedup: float | None = None  # modelled, from the cost of drafting


@dataclass(frozen=True, slots=True)
class Acceptance:
    """`drafts` counts rounds, as in vLLM. `position_rates` divides by all rounds, `conditional_rates` by those that
    reached the position. `interval` is a 95% interval over prompts. `passes` counts the target's after each prompt,
    also those that an engine leaves out of its rounds for having no draft."""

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
    passes: int = 0
    tokens_per_pass: float = 1.0
    by_k: tuple[ChainLength, ...] = ()
    draft_cost: float | None = None
    best_k: int | None = None  # None also when no k pays, or no speed-up is claimed
    speedup: float | None = None  # at this k or tree
    speedup_source: SpeedupSource | None = None


def length_of(acceptance: Acceptance | None) -> float | None:
    return acceptance.acceptance_length if acceptance else None


def _counts(accepted: Sequence[int]) -> Counts:
    if not accepted:
        return Counts(0, 0, None)
    return Counts(len(accepted), sum(accepted), 1 + sum(accepted) / len(accepted))


def _per_position(accepted: Sequence[int], k: int) -> tuple[int, ...]:
    return tuple(sum(count > position for count in accepted) for position in range(k))


def _request_counts(request: Rounds, k: int) -> RequestCounts:
    answer = request.answer
    counts = _counts(request.counted)
    return RequestCounts(
        conversation=answer.conversation,
        turn=answer.turn,
        category=answer.category,
        images=answer.images,
        prompt_tokens=answer.prompt_tokens,
        output_tokens=answer.output_tokens,
        drafts=counts.drafts,
        accepted=counts.accepted,
        accepted_per_position=_per_position(request.accepted, k),
        acceptance_length=counts.acceptance_length,
        passes=len(request.accepted),
        repeats=request.repeats,
    )


def repeats_among(requests: Iterable[RequestCounts]) -> dict[int, int]:
    return {request.conversation: request.repeats for request in requests if request.repeats is not None}


def distinct_units(counted: Sequence[RequestCounts]) -> list[Pair]:
    """The independent samples of the acceptance length."""
    pairs = by_conversation(replace(request, passes=request.drafts) for request in counted if request.drafts)
    return list(merged(pairs, repeats_among(counted)).values())


def _margin(requests: Sequence[Rounds], counted: Sequence[RequestCounts]) -> float:
    units = distinct_units(counted)
    if len(units) == 1:  # its rounds are all that there is to go by
        units = [Pair(1, count) for request in requests if request.repeats is None for count in request.counted]
    return margin(influences(units)) if len(units) > 1 else math.inf


def _grouped(requests: Sequence[Rounds], group_of: Callable[[Answer], str]) -> dict[str, Counts]:
    groups: dict[str, list[int]] = defaultdict(list)
    for request in requests:
        groups[group_of(request.answer)] += request.counted
    return {group: _counts(accepted) for group, accepted in sorted(groups.items())}


def category_key(name: str) -> str:
    """Names that differ only in case or spacing are one category."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def _by_category(requests: Sequence[Rounds]) -> dict[str, Counts]:
    """Each goes by its first spelling."""
    names = {category_key(each.answer.category): each.answer.category.strip() for each in reversed(requests)}
    return _grouped(requests, lambda answer: names[category_key(answer.category)])


def _by_images(requests: Sequence[Rounds]) -> dict[str, Counts]:
    if not any(request.answer.images for request in requests):
        return {}
    return _grouped(requests, lambda answer: "with images" if answer.images else "without images")


def _span_name(span: int) -> str:
    end = _FIRST_CONTEXT_SPAN << span
    start = end // 2 if span else 0
    return f"{start}-{end - 1}"


def _by_context(requests: Sequence[Rounds]) -> dict[str, Counts]:
    spans: dict[int, list[int]] = defaultdict(list)
    for request in requests:
        position = request.answer.prompt_tokens
        for count, is_counted in zip(request.accepted, request.is_counted, strict=True):
            if is_counted:
                spans[(position // _FIRST_CONTEXT_SPAN).bit_length()].append(count)
            position += count + 1
    return {_span_name(span): _counts(accepted) for span, accepted in sorted(spans.items())}


def chain_length(requests: Sequence[Rounds], k: int, drafts_per_round: int | None = None) -> ChainLength:
    accepted = [count for request in requests for count in request.counted]
    length = 1 + sum(accepted) / max(1, len(accepted))
    passes = sum(len(request.accepted) for request in requests)
    return ChainLength(
        k=k,
        drafts=len(accepted),
        accepted=sum(accepted),
        accepted_per_position=_per_position(accepted, k),
        acceptance_length=length,
        draft_tokens=sum(request.draft_tokens(drafts_per_round or k) for request in requests),
        passes=passes,
        tokens_per_pass=1 + sum(accepted) / passes,
    )


def summarise(requests: Sequence[Rounds], k: int, drafts_per_round: int | None = None) -> Acceptance | None:
    """None when no round took place, which is no measurement at all. A chain drafts k tokens in a round."""
    if not any(request.accepted for request in requests):
        return None
    pooled = chain_length(requests, k, drafts_per_round)
    length = pooled.acceptance_length
    counted = tuple(_request_counts(request, k) for request in requests)
    half_width = _margin(requests, counted)
    reached_and_accepted = pairwise((pooled.drafts, *pooled.accepted_per_position))
    return Acceptance(
        k=k,
        drafts=pooled.drafts,
        draft_tokens=pooled.draft_tokens,
        accepted=pooled.accepted,
        accepted_per_position=pooled.accepted_per_position,
        acceptance_length=length,
        interval=(max(1.0, length - half_width), min(k + 1.0, length + half_width)),
        acceptance_rate=pooled.accepted / max(1, pooled.draft_tokens),
        position_rates=tuple(count / max(1, pooled.drafts) for count in pooled.accepted_per_position),
        conditional_rates=tuple(accepted / reached if reached else None for reached, accepted in reached_and_accepted),
        by_category=_by_category(requests),
        by_context=_by_context(requests),
        by_images=_by_images(requests),
        requests=counted,
        passes=pooled.passes,
        tokens_per_pass=pooled.tokens_per_pass,
    )
