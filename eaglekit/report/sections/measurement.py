"""The parts of a report that describe a measurement."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from eaglekit.measure.answers import answer_findings, summarise_answers
from eaglekit.measure.metrics import Rounds
from eaglekit.measure.tally import Tally
from eaglekit.options import Decoding, changed_values, unused
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.report.record import Report, Sample, TraceSummary
from eaglekit.trace.identity import LOADED_TOKENIZER
from eaglekit.trace.records import Answer, Trace
from eaglekit.version import versions

_MOST_CHARACTERS = 1000
_MOST_TOKENS = 256


def _as_json(values: Mapping[str, object]) -> dict[str, Any]:
    """So that a stored report compares equal."""
    plain: dict[str, Any] = json.loads(json.dumps(values, default=str))
    return plain


def measured_settings(source: TraceSource, decoding: Decoding, **others: object) -> dict[str, Any]:
    identity = source.identity
    return _as_json(
        {
            "k": decoding.depth,
            "tree": decoding.tree and asdict(decoding.tree),
            "sample_drafts": decoding.sample_drafts,
            **asdict(identity.settings),
            "prompt_count": len(identity.prompts),
            "device": source.replay_placement.device.type,
            **others,
            "overrides": changed_values(source.options.overrides),
        }
    )


def recorded_settings(source: TraceSource) -> dict[str, Any]:
    identity = source.identity
    return asdict(identity.settings) | {"prompt_count": len(identity.prompts), "max_k": source.max_k}


def measured_fingerprints(source: TraceSource, opened: OpenTrace | None) -> dict[str, str]:
    """A trace holds that of the loaded tokenizer, which spares a replay loading it."""
    loaded = opened.trace.details.get(LOADED_TOKENIZER) if opened else source.loaded_tokenizer
    return source.identity.fingerprints() | ({LOADED_TOKENIZER: loaded} if isinstance(loaded, str) else {})


def measured_versions(source: TraceSource) -> dict[str, str]:
    """Ours, and the transformers that ran the target."""
    found = versions("torch")
    recorded = source.details.get("versions")
    if isinstance(recorded, dict):
        found["transformers"] = str(recorded.get("transformers"))
    return found


def trace_summary(opened: OpenTrace | None) -> TraceSummary | None:
    if opened is None:
        return None
    return TraceSummary(
        path=str(opened.path) if opened.path else None,
        bytes=opened.path.stat().st_size if opened.path else 0,
        requests=opened.requests,
        boundaries=opened.trace.boundaries,
        max_k=opened.trace.max_k,
        reused=opened.reused,
    )


def with_answers(report: Report, answers: Sequence[Answer], skipped: int) -> Report:
    summary = summarise_answers(answers, skipped)
    return replace(report.with_findings(answer_findings(answers, summary)), answers=summary)


def with_answers_of(report: Report, trace: Trace) -> Report:
    return with_answers(report, [recording.answer for recording in trace.recordings], len(trace.skipped))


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
