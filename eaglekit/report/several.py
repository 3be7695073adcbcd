"""One report for several drafters."""

from collections.abc import Sequence
from dataclasses import replace

from eaglekit.findings import Finding
from eaglekit.measure.counters import length_of
from eaglekit.report.record import Report


def findings_by_name(reports: Sequence[Report]) -> tuple[Finding, ...]:
    """Those of the children, for their parent. Each is said on its own, with its drafter as the subject."""
    return tuple(
        replace(finding, message=f"{report.name}: {finding.message}", predicate=None)
        for report in reports
        for finding in report.findings
    )


def ranked(reports: Sequence[Report], shared: Report) -> Report:
    """`shared` holds what is the same for every drafter. The best one's figures stand for the whole."""
    children = [
        replace(
            report,
            target=shared.target,
            notes=shared.notes,
            settings=shared.settings,
            fingerprints=shared.fingerprints | report.fingerprints,
            versions=shared.versions,
        )
        for report in reports
    ]
    if len(children) == 1:
        return children[0]
    children.sort(key=lambda report: -(length_of(report.acceptance) or 0))
    best = children[0]
    return replace(
        shared,
        findings=findings_by_name(children),
        reports=tuple(children),
        acceptance=best.acceptance,
        trace=best.trace,
    )
