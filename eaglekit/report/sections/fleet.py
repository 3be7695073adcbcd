"""Findings of several reports in one, each with its subject."""

from collections.abc import Sequence
from dataclasses import replace

from eaglekit.findings import Finding, listing
from eaglekit.report.record import Report


def said_of(names: Sequence[object], finding: Finding) -> Finding:
    return replace(finding, message=f"{listing(names)}: {finding.message}", predicate=None)


def findings_by_name(reports: Sequence[Report]) -> tuple[Finding, ...]:
    """Each is said on its own, with its drafter as the subject."""
    return tuple(said_of([report.name], finding) for report in reports for finding in report.findings)
