"""The sentences that open a report: its result, and what it is about."""

from collections.abc import Iterator, Sequence

from eaglekit.diagnosis.evidence import Cause
from eaglekit.engines.catalogue import spans
from eaglekit.engines.reading import Verdict
from eaglekit.methods import METHODS
from eaglekit.report.blocks import Block, Command, Line, Table, number
from eaglekit.report.children import comparison_lines
from eaglekit.report.measurements import gate_lines, length_line, live_line, speedup_line
from eaglekit.report.record import ConversionSummary, Diagnosis, DrafterSummary, EngineVerdict, NextStep, Report

_CAUSES = {
    Cause.MISREAD: "the files do not say how the drafter was trained",
    Cause.STALE_MAP: "the token map, d2t, is not the one that it was trained with",
    Cause.UNTRAINED: "the weights were never trained",
    Cause.OTHER_TARGET: "the drafter was trained for another target",
    Cause.UNFAMILIAR_TEXT: "this text is unfamiliar to the drafter",
    Cause.WEAK: "too little training, or a target that has changed since",
}


def verdict(report: Report) -> str:
    return ("passed", "failed", "could not run or decide")[report.exit_code]


def method_title(drafter: DrafterSummary) -> str:
    return METHODS[drafter.method].title if drafter.method in METHODS else drafter.kind.upper()


def served_by(engines: Sequence[EngineVerdict] | None) -> list[str]:
    return spans([each.engine for each in engines or () if each.verdict == Verdict.FINE])


def _diagnosis_line(diagnosis: Diagnosis) -> Line:
    if diagnosis.cause:
        return Line(f"Most likely cause: {_CAUSES[diagnosis.cause]}.", strong=True)
    return Line(f"No fault found: none of {diagnosis.readings_tried} readings is clearly better than its own.", True)


def _conversion_lines(conversion: ConversionSummary) -> Iterator[Line]:
    places = " and ".join(filter(None, dict.fromkeys((conversion.output, conversion.target_out))))
    yield Line(f"Wrote {places}." if conversion.written else "Nothing was written.", strong=True)
    if conversion.acceptance_length_after is not None:
        before, after = map(number, (conversion.acceptance_length_before, conversion.acceptance_length_after))
        yield Line(f"Acceptance length: {before} before, {after} after.", strong=True)


def result_lines(report: Report) -> Iterator[Line]:
    if report.diagnosis:
        yield _diagnosis_line(report.diagnosis)
    if report.conversion:
        yield from _conversion_lines(report.conversion)
    if (trace := report.trace) and report.command == "record":
        action = "Kept" if trace.reused else "Recorded"
        size = f"{trace.requests} requests, {trace.bytes / 1e6:.0f} MB, k up to {trace.max_k}"
        yield Line(f"{action} {trace.path}: {size}.", strong=True)
    if report.comparison:
        yield from comparison_lines(report, report.comparison)
    if report.comparison and report.comparison.of == "targets":
        return
    if report.acceptance:
        yield length_line(report, report.acceptance)
    if report.acceptance and report.passed and not report.diagnosis:
        yield from speedup_line(report.acceptance)
    if report.live:
        yield live_line(report.live)
    yield from gate_lines(report)


def subject_lines(report: Report) -> Iterator[Line]:
    """What the children of a comparison differ in is in its table."""
    varying = report.comparison.of if report.comparison else None
    if (drafter := report.drafter) and varying not in ("drafters", "checkpoints"):
        yield Line(f"Drafter: {drafter.name} ({method_title(drafter)}, {drafter.layout} layout)")
    if drafter and drafter.target:
        yield Line(f"Made for: {drafter.target}")
    if (target := report.target) and varying != "targets":
        yield Line(f"Target: {target.name} ({target.model_type}, {target.layers} layers)")


def engine_table(engines: Sequence[EngineVerdict]) -> Table:
    """One row for all the releases of an engine that have the same verdict."""
    groups: dict[tuple[str, str], list[EngineVerdict]] = {}
    for each in engines:
        groups.setdefault((each.engine.partition("@")[0], each.verdict), []).append(each)
    rows = []
    for (_, outcome), group in groups.items():
        codes = dict.fromkeys(code for each in group for code in each.codes)
        rows.append((", ".join(spans([each.engine for each in group])), outcome, " ".join(codes)))
    return Table(("Engine", "Verdict", "Findings"), rows)


def step_blocks(step: NextStep, *, is_first: bool) -> list[Block]:
    return [Line(f"{'Next' if is_first else 'Or'}, {step.purpose}:"), Command(step.command)]
