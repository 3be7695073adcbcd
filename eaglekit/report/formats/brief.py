"""The short report: the result, and what to do next. It is made of parts, of which the lesser go if space is short."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from eaglekit.engines.catalogue import ENGINE_NAMES, spans
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Code, Finding, errors, listing
from eaglekit.report.formats.blocks import Block, Line, Table, merged, shown
from eaglekit.report.formats.children import children_table
from eaglekit.report.formats.sentences import (
    engine_table,
    rates_line,
    result_lines,
    served_by,
    step_blocks,
    subject_lines,
)
from eaglekit.report.next_steps import newest_verdicts
from eaglekit.report.record import DrafterSummary, EngineVerdict, Report

_MOST_CHILDREN = 8
_FOREMOST_VALUES = (
    *("layers", "width", "taps", "rope", "draft_vocabulary", "block_size", "embedding", "dtype"),
    *("tensors", "quantized"),  # of an MTP head
)


class Need(IntEnum):
    """The least needed goes first."""

    EXTRA = 0
    CONTEXT = 1
    USEFUL = 2
    WARNING = 3
    TABLE = 4
    ALWAYS = 5


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    need: Need
    blocks: Sequence[Block]
    paragraph: str  # an empty line stands between parts of different ones


def _shortened(finding: Finding) -> Finding:
    """An engine's finding keeps its consequence, which is the engine's verdict."""
    message = finding.message
    if finding.predicate and finding.verdict != Verdict.FINE:
        message += f" {finding.consequence}"
    return replace(finding, message=message, consequence="")


def _failures(report: Report) -> Iterator[Part]:
    failures = errors(report.findings)
    if any(each.code in (Code.NEVER_TRAINED, Code.OTHER_TARGET) for each in failures):
        failures = [each for each in failures if each.code is not Code.NO_READING_HELPS]  # it would add nothing
    for finding in merged(failures):
        yield Part(Need.ALWAYS, [_shortened(finding)], "result")


def _warnings(report: Report) -> Iterator[Part]:
    """Where every engine was asked, their own warnings come all or not at all: the table has each one's verdict."""
    was_survey = len(newest_verdicts(report.engines)) == len(ENGINE_NAMES)
    of_engines = []
    for finding in merged([each for each in report.findings if each.severity != "error"]):
        if finding.predicate and was_survey:
            of_engines.append(_shortened(finding))
        elif finding.severity == "warning":
            yield Part(Need.WARNING, [_shortened(finding)], "findings")
        elif finding.code is not Code.OWN_EMBEDDING:  # a plain copy of the target's is no news
            yield Part(Need.USEFUL, [finding], "findings")
    yield Part(Need.EXTRA, of_engines, "findings")


def _values(drafter: DrafterSummary) -> Table:
    chosen = {name: drafter.values[name] for name in _FOREMOST_VALUES if name in drafter.values}
    return Table(("", "Value", "Source"), [(name, shown(each.value), each.source) for name, each in chosen.items()])


def _children(report: Report) -> Part:
    left_out = len(report.reports or ()) - _MOST_CHILDREN
    blocks: list[Block] = [children_table(report, _MOST_CHILDREN)]
    if left_out > 0:
        blocks.append(Line(f"The other {left_out} are lower."))
    return Part(Need.TABLE, blocks, "table")


def _engines_line(engines: Sequence[EngineVerdict]) -> Line:
    """It speaks only of the releases that were asked."""
    if fine := served_by(engines):
        return Line(f"Read correctly by: {', '.join(fine)}")
    names = {
        "Misread or refused by": [each.engine for each in engines if Verdict(each.verdict).fails],
        "Unknown for": [each.engine for each in engines if each.verdict == Verdict.UNKNOWN],
    }
    return Line(". ".join(f"{label}: {', '.join(spans(those))}" for label, those in names.items() if those))


def _details(report: Report) -> Iterator[Part]:
    if report.acceptance and not (report.reports or report.diagnosis):
        yield Part(Need.CONTEXT, [rates_line(report.acceptance)], "result")
    for line in subject_lines(report):
        yield Part(Need.TABLE if report.command == "inspect" else Need.CONTEXT, [line], "result")
    if report.engines and report.command != "check" and not report.reports:
        yield Part(Need.CONTEXT, [_engines_line(report.engines)], "result")
    if report.engines and report.command == "check":
        yield Part(Need.TABLE, [engine_table(report.engines)], "table")
    if report.drafter and report.command == "inspect":
        yield Part(Need.TABLE, [_values(report.drafter)], "table")
    if report.reports:
        yield _children(report)
    if report.conversion and report.command == "convert":
        changes = [step for step in report.conversion.steps if step.applied]
        need = Need.USEFUL if report.conversion.written else Need.TABLE
        yield from (Part(need, [Line(f"- {step.transform}: {step.what}")], "table") for step in changes)


def parts(report: Report) -> Iterator[Part]:
    results = [Part(Need.ALWAYS, [line], "result") for line in result_lines(report)]
    leading = 1 if report.diagnosis else 0
    yield from (*results[:leading], *_failures(report), *results[leading:])
    yield from _details(report)
    yield from _warnings(report)
    yield from (Part(Need.WARNING, [Line(note)], "findings") for note in report.notes)
    for index, step in enumerate(report.next_steps or ()):
        yield Part(Need.USEFUL if index else Need.ALWAYS, step_blocks(step, is_first=not index), "next")


def pointer(left_out: Sequence[Part]) -> Line:
    """To the rest. It names the warnings that had no room, so that none goes unnoticed."""
    findings = [block for part in left_out for block in part.blocks if isinstance(block, Finding)]
    codes = sorted({finding.code for finding in findings if finding.severity == "warning"})
    return Line(
        f"--verbose shows the rest, with the warnings {listing(codes, 4)}." if codes else "--verbose shows the rest."
    )
