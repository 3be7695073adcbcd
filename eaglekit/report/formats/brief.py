"""The short report: the result, and what to do next. Its form is fixed, so that one that passed fits a screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from eaglekit.engines.catalogue import ENGINE_NAMES, GATING_ENGINES, RELEASES, spans
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Code, Finding, errors, listing
from eaglekit.report.formats.blocks import Block, Line, Table, merged, shown
from eaglekit.report.formats.children import children_table
from eaglekit.report.formats.fleet import upgrade_blocks
from eaglekit.report.formats.sentences import (
    engine_table,
    rates_line,
    results_around,
    served_by,
    step_blocks,
    subject_lines,
)
from eaglekit.report.formats.speed import load_details, load_overview
from eaglekit.report.next_steps import newest_verdicts
from eaglekit.report.record import DrafterSummary, EngineVerdict, Report

_MOST_CHILDREN = 6
_MOST_STEPS = 2
_OF_AN_MTP_HEAD = {release.name for release in RELEASES if release.engine in GATING_ENGINES}  # every one that is asked
_FOREMOST_VALUES = (
    *("layers", "width", "taps", "rope", "draft_vocabulary", "block_size", "embedding", "dtype"),
    *("tensors", "quantized"),  # of an MTP head
)


def _shortened(finding: Finding) -> Finding:
    """An engine's finding keeps its consequence, which is the engine's verdict."""
    message = finding.message
    if finding.predicate and finding.verdict != Verdict.FINE:
        message += f" {finding.consequence}"
    return replace(finding, message=message, consequence="")


def _values(drafter: DrafterSummary) -> Table:
    chosen = {name: drafter.values[name] for name in _FOREMOST_VALUES if name in drafter.values}
    return Table(("", "Value", "Source"), [(name, shown(each.value), each.source) for name, each in chosen.items()])


def _engines_line(engines: Sequence[EngineVerdict]) -> Line:
    """It speaks only of the releases that were asked."""
    if fine := served_by(engines):
        return Line(f"Read correctly by: {', '.join(fine)}")
    names = {
        "Misread or refused by": [each.engine for each in engines if Verdict(each.verdict).fails],
        "Unknown for": [each.engine for each in engines if each.verdict == Verdict.UNKNOWN],
    }
    return Line(". ".join(f"{label}: {', '.join(spans(those))}" for label, those in names.items() if those))


def _result(report: Report) -> Iterator[Block]:
    failures = errors(report.findings)
    if any(each.code in (Code.NEVER_TRAINED, Code.OTHER_TARGET) for each in failures):
        failures = [each for each in failures if each.code is not Code.NO_READING_HELPS]  # it would add nothing
    yield from results_around(report, map(_shortened, merged(failures)))
    if report.passed and report.conversion:
        return
    if report.acceptance and not (report.reports or report.diagnosis):
        yield rates_line(report.acceptance)
    yield from subject_lines(report)
    if report.engines and report.command != "check" and not report.reports:
        yield _engines_line(report.engines)


def _table(report: Report) -> Iterator[Block]:
    if report.engines and report.command == "check":
        yield engine_table(report.engines)
    if report.drafter and report.command == "inspect":
        yield _values(report.drafter)
    if (estimate := report.estimate) and estimate.by_load and report.command == "estimate":
        yield from load_details(estimate)
    elif estimate and estimate.paying and report.passed and not (report.reports or report.conversion):
        yield load_overview(estimate)
    if report.reports:
        yield children_table(report, _MOST_CHILDREN)
    yield from upgrade_blocks(report)
    if report.command != "check" and (left_out := len(report.reports or ()) - _MOST_CHILDREN) > 0:
        yield Line(f"The other {left_out} are lower.")
    if report.conversion and report.command == "convert":
        yield from (Line(f"- {step.transform}: {step.what}") for step in report.conversion.steps if step.applied)


def _remarks(report: Report) -> Iterator[Block]:
    """A pass shows its first warning, and a failure all of them. The last line names the rest, so that none is missed.

    Where every engine was asked, their own warnings are left to the table, which has each one's verdict."""
    asked = {each.engine for each in report.engines or ()}
    was_survey = len(newest_verdicts(report.engines)) == len(ENGINE_NAMES) or asked >= _OF_AN_MTP_HEAD
    warnings = list(merged([each for each in report.findings if each.severity == "warning"]))
    chosen = [each for each in warnings if not (each.predicate and was_survey)]
    if report.passed:
        chosen.sort(key=lambda each: each.code is not Code.OPTION_UNUSED)  # about the command that was just typed
        chosen = [] if report.reports else chosen[:1]
    yield from (replace(_shortened(each), fix="" if report.passed else each.fix) for each in chosen)
    # A plain copy of the target's embedding is no news.
    yield from (each for each in report.findings if each.severity == "info" and each.code is not Code.OWN_EMBEDDING)
    yield from map(Line, report.notes)
    codes = listing(sorted({each.code for each in warnings if each not in chosen}), 4)
    yield Line(f"--verbose shows the rest, with the warnings {codes}." if codes else "--verbose shows the rest.")


def paragraphs(report: Report) -> list[list[Block]]:
    """The next steps come last, where they are easiest to copy. A conversion has one for each engine that it is for."""
    steps = step_blocks((report.next_steps or ())[: None if report.conversion else _MOST_STEPS])
    return [list(blocks) for blocks in (_result(report), _table(report), _remarks(report), steps)]
