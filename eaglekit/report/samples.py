"""The text of a few prompts and answers, for --samples. Traces hold only token ids, so it takes the tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from eaglekit.measure.counters import Rounds
from eaglekit.measure.tally import Tally
from eaglekit.recipe.unused import unused
from eaglekit.report.record import Report, Sample
from eaglekit.trace.source import TraceSource

_MOST_CHARACTERS = 1000
_MOST_TOKENS = 256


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


def _sample(rounds: Rounds, tally: Tally, depth: int, source: TraceSource) -> Sample | None:
    answer, (prompt, output) = rounds.answer, tally.tokens[rounds.answer.key]
    question, pieces = answer.question, answer.pieces
    if question is None:
        if source.tokenizer is None:
            return None
        asked = source.question(answer.conversation)
        question = asked[:_MOST_CHARACTERS] if asked else source.tokenizer.decode(prompt)[-_MOST_CHARACTERS:]
        pieces = _pieces(source.tokenizer, output)
    return Sample(question, pieces, _marks(rounds, depth)[: len(pieces)])


def with_samples(report: Report, tally: Tally, depth: int, source: TraceSource) -> Report:
    if not source.options.samples:
        return replace(report, samples=())
    found = [_sample(each, tally, depth, source) for each in tally.rounds(depth) if each.answer.key in tally.tokens]
    if None in found:
        message = "--samples shows nothing: it needs the trace's tokenizer, so give --target too."
        report = report.with_findings([unused(message)])
    return replace(report, samples=tuple(filter(None, found)))
