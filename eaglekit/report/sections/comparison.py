"""One report for several: a fleet's, or those of things that are compared prompt by prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from eaglekit.findings import Finding, as_warning, errors, listing
from eaglekit.measure.gates.baseline import compare_paired
from eaglekit.measure.metrics import Acceptance, length_of
from eaglekit.report.record import Compared, Comparison, Report, Standing


def _of(names: Sequence[object], finding: Finding) -> Finding:
    return replace(finding, message=f"{listing(names)}: {finding.message}", predicate=None)


def findings_by_name(reports: Sequence[Report]) -> tuple[Finding, ...]:
    """Those of a fleet. Each is said on its own, with its drafter as the subject."""
    return tuple(_of([report.name], finding) for report in reports for finding in report.findings)


def _said_once(reports: Sequence[Report]) -> Iterator[Finding]:
    names: dict[Finding, list[str | None]] = {}
    for report in reports:
        for finding in report.findings:
            names.setdefault(finding, []).append(report.name)
    for finding, those in names.items():
        yield finding if len(those) == len(reports) else _of(those, finding)


def _of_training_run(reports: Sequence[Report], best: Report) -> Iterator[Finding]:
    """Early checkpoints are expected to miss the gates, and the newest may be half written."""
    yield from best.findings
    for report in reports:
        if not report.acceptance:
            yield from (as_warning(_of([report.name], each)) for each in errors(report.findings)[:1])


def _standing(acceptance: Acceptance | None, reference: Acceptance | None) -> Standing | None:
    if not acceptance or not reference:
        return None
    paired = compare_paired(reference, acceptance)
    standing = Standing("undecided", paired.change, paired.interval, paired.prompts)
    if acceptance is reference:
        return replace(standing, outcome="reference", interval=None)
    if not paired.interval:
        return standing
    low, high = paired.interval
    if low <= 0 <= high:
        return replace(standing, outcome="tied")
    return replace(standing, outcome="better" if low > 0 else "worse")


def _merit(report: Report, of: Compared) -> float:
    """A larger tree is nearly always accepted further, so trees are ranked by their speed-up."""
    if of == "trees" and report.acceptance:
        return report.acceptance.speedup or 0
    return length_of(report.acceptance) or 0


def compared(reports: Sequence[Report], of: Compared, name: str | None = None) -> Report:
    """The figures of the reference stand for the whole."""
    if len(reports) == 1:
        return reports[0]
    ranked = sorted(reports, key=lambda report: -_merit(report, of))
    reference = reports[0] if of == "targets" else ranked[0]
    children = [
        replace(report, standing=_standing(report.acceptance, reference.acceptance), next_steps=None)
        for report in (ranked if of in ("drafters", "trees") else reports)
    ]
    tied = [str(child.name) for child in children if child.standing and child.standing.outcome == "tied"]
    has_best_checkpoint = of == "checkpoints" and reference.acceptance
    return replace(
        reference,
        name=name,
        step=None,
        findings=tuple(_of_training_run(children, reference) if has_best_checkpoint else _said_once(children)),
        reports=tuple(children),
        comparison=Comparison(of, reference.name if reference.acceptance else None, tuple(tied)),
    )
