"""What there is to say of the answers that were measured on, and samples of their text. It needs no torch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eaglekit.findings import Code, Finding, listing
from eaglekit.measure.metrics import Rounds
from eaglekit.measure.tally import Tally
from eaglekit.options import unused
from eaglekit.trace.records import Answer, Likelihood

if TYPE_CHECKING:
    from eaglekit.recording.source import TraceSource

_MOST_EXCESS = 0.05  # nats for each token, and three standard errors; tokenizing a text anew costs a little
_LEAST_GREEDY_SHARE = 0.9  # rounding decides some near-ties the other way

_MOST_CHARACTERS = 1000
_MOST_TOKENS = 256


@dataclass(frozen=True, slots=True)
class LikelihoodCheck:
    """How likely the target finds a sample of the logged tokens. `surprise` is their negative log-likelihood."""

    tokens: int
    likeliest_share: float
    surprise: float
    expected_surprise: float  # of its own samples at temperature 1; colder ones have less
    seems_foreign: bool


@dataclass(frozen=True, slots=True)
class AnswersSummary:
    logged: bool
    requests: int
    skipped: int
    fit: LikelihoodCheck | None


def _is_too_unlikely(likelihoods: Sequence[Likelihood]) -> bool:
    tokens = sum(fit.tokens for fit in likelihoods)
    mean = sum(fit.excess for fit in likelihoods) / tokens
    variance = max(0.0, sum(fit.excess_squares for fit in likelihoods) / tokens - mean * mean)
    return mean > max(_MOST_EXCESS, 3 * math.sqrt(variance / tokens))


def _is_not_its_greedy_text(likelihoods: Sequence[Likelihood]) -> bool:
    greedy = [fit for fit in likelihoods if fit.is_greedy]
    misses = sum(fit.tokens - fit.likeliest for fit in greedy)
    return misses > max(3, (1 - _LEAST_GREEDY_SHARE) * sum(fit.tokens for fit in greedy))


def _pooled(likelihoods: Sequence[Likelihood]) -> LikelihoodCheck:
    tokens = sum(fit.tokens for fit in likelihoods)
    return LikelihoodCheck(
        tokens=tokens,
        likeliest_share=sum(fit.likeliest for fit in likelihoods) / tokens,
        surprise=sum(fit.surprise for fit in likelihoods) / tokens,
        expected_surprise=sum(fit.surprise - fit.excess for fit in likelihoods) / tokens,
        seems_foreign=_is_too_unlikely(likelihoods) or _is_not_its_greedy_text(likelihoods),
    )


def _summary(answers: Sequence[Answer], skipped: int) -> AnswersSummary:
    likelihoods = [answer.fit for answer in answers if answer.fit]
    is_logged = any(answer.known_tokens for answer in answers)
    return AnswersSummary(
        logged=is_logged, requests=len(answers), skipped=skipped, fit=_pooled(likelihoods) if likelihoods else None
    )


def _counted(names: Counter[str]) -> str:
    return listing(f"{name} (in {count})" for name, count in names.most_common())


def _findings(answers: Sequence[Answer], summary: AnswersSummary) -> Iterator[Finding]:
    if summary.skipped:
        message = f"{summary.skipped} of {summary.skipped + summary.requests} prompts were skipped as too long."
        yield Finding(Code.PROMPTS_SKIPPED, message, "warning")
    if raw := sum(answer.escapes_options for answer in answers):
        message = f"The system prompt and the template are not used for {raw} prompts that are token ids or raw text."
        yield Finding(Code.OPTION_UNUSED, message, "warning")
    if unused := Counter(name for answer in answers for name in answer.unused_fields):
        message = f"These fields of the prompts' records hold text that the target is not given: {_counted(unused)}."
        yield Finding(Code.FIELD_UNUSED, message, "warning")
    if unrendered := Counter(name for answer in answers for name in answer.unrendered):
        message = f"The chat template leaves these out, so they are not measured: {_counted(unrendered)}."
        yield Finding(Code.FIELD_UNUSED, message, "warning", fix="Pass the server's template with --chat-template.")
    if (fit := summary.fit) and fit.seems_foreign:
        message = (
            f"Another model seems to have written these answers: {fit.likeliest_share:.0%} of their tokens are the "
            f"target's likeliest, with a negative log-likelihood of {fit.surprise:.2f} nats where its own "
            f"would have at most {fit.expected_surprise:.2f}."
        )
        yield Finding(Code.FOREIGN_ANSWERS, message, undecided=True)


@dataclass(frozen=True, slots=True)
class Sample:
    """`marks` has a letter for each piece: a for an accepted draft, r for the target's token after a rejected draft,
    and t for the target's token where no draft was checked."""

    question: str
    pieces: tuple[str, ...]
    marks: str


def check_answers(answers: Sequence[Answer], skipped: int) -> tuple[AnswersSummary, list[Finding]]:
    summary = _summary(answers, skipped)
    return summary, list(_findings(answers, summary))


def _pieces(tokenizer: Any, output: Sequence[int]) -> tuple[str, ...]:
    """The text of each token. A character that is split over tokens goes to the one that completes it."""
    pieces = []
    shown = 0
    for count in range(1, min(len(output), _MOST_TOKENS) + 1):
        text = tokenizer.decode(output[:count]).rstrip("\ufffd")
        pieces.append(text[shown:])
        shown = max(shown, len(text))
    return tuple(pieces)


def _marks(rounds: Rounds, depth: int) -> str:
    """See `Sample`. The target chooses the first token, and the one that ends each round."""
    marks = "t"
    for count in rounds.accepted:
        marks += "a" * count
        marks += "t" if count == depth else "r"
    return marks


def _sample(rounds: Rounds, tally: Tally, depth: int, source: "TraceSource") -> Sample | None:
    answer, (prompt, output) = rounds.answer, tally.tokens[rounds.answer.key]
    question, pieces = answer.question, answer.pieces
    if question is None:
        if source.tokenizer is None:
            return None
        asked = source.question(answer.conversation)
        question = asked[:_MOST_CHARACTERS] if asked else source.tokenizer.decode(prompt)[-_MOST_CHARACTERS:]
        pieces = _pieces(source.tokenizer, output)
    return Sample(question, pieces, _marks(rounds, depth)[: len(pieces)])


def sample_answers(tally: Tally, depth: int, source: "TraceSource") -> tuple[tuple[Sample, ...], list[Finding]]:
    """Empty without --samples. Traces hold only token ids, so it takes the tokenizer."""
    if not source.options.samples:
        return (), []
    found = [_sample(each, tally, depth, source) for each in tally.rounds(depth) if each.answer.key in tally.tokens]
    message = "--samples shows nothing: it needs the trace's tokenizer, so give --target too."
    return tuple(filter(None, found)), [unused(message)] if None in found else []
