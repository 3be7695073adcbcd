"""One drafter on several targets. Their answers differ, but they are paired by their prompts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest

from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io.source import ModelName
from eaglekit.options import Options, require
from eaglekit.progress import Progress
from eaglekit.recording.origin import trace_source
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.source import TraceSource
from eaglekit.report.record import Report

_PART_OF_THE_TARGET = ("dtype", "hf_overrides", "chat_template")


def _require_same_prompts(first: TraceSource, other: TraceSource) -> None:
    ours, theirs = asdict(first.identity.settings), asdict(other.identity.settings)
    differing = [name for name in ours if ours[name] != theirs[name] and name not in _PART_OF_THE_TARGET]
    if first.identity.prompts != other.identity.prompts:
        differing.insert(0, "the prompts")
    if differing:
        message = f"The traces cannot be paired: they differ in {listing(differing)}."
        raise EaglekitError(Code.TRACE_MISMATCH, message, "Record them with the same prompts and settings.")


def open_sources(
    targets: Sequence[ModelName], traces: Sequence[str | os.PathLike[str]], *, options: Options, progress: Progress
) -> list[TraceSource]:
    """One for each trace, or else for each target."""
    require(not (targets and traces) or len(targets) == len(traces), "Give one --target for each --trace, or none.")
    first, *others = (
        trace_source(target, trace, options=options, progress=progress)
        for target, trace in zip_longest(targets, traces)
    )
    for other in others:
        if isinstance(first, Recorder) and isinstance(other, Recorder):
            other.conversations = first.conversations  # a pipe can be read only once
        _require_same_prompts(first, other)
    return [first, *others]


def tokenizer_findings(sources: Sequence[TraceSource], reports: Sequence[Report]) -> Iterator[Finding]:
    first = reports[0]
    for source, report in zip(sources[1:], reports[1:], strict=True):
        if first.acceptance and report.acceptance and not source.has_tokenizer(first.fingerprints):
            message = f"The tokenizer or chat template of {report.name} is not that of {first.name}."
            yield Finding(Code.OTHER_TOKENIZER, message, "warning")
