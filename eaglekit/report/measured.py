"""The parts of a report that describe a measurement."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from eaglekit.measure.answers import answer_findings, summarise_answers
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import Decoding
from eaglekit.report.record import Report, TraceSummary
from eaglekit.runner.answers import Answer
from eaglekit.trace.format import Trace
from eaglekit.trace.identity import LOADED_TOKENIZER
from eaglekit.trace.source import OpenTrace, TraceSource
from eaglekit.version import versions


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
