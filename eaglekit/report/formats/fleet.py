"""What `check` says of several drafters, and of an upgrade from one release of an engine to another."""

from collections.abc import Iterator

from eaglekit.engines.catalogue import ENGINE_NAMES, GATING_ENGINES
from eaglekit.findings import Finding, errors
from eaglekit.report.formats.blocks import Line, Table, shown
from eaglekit.report.next_steps import newest_verdicts
from eaglekit.report.record import Report, Upgrade

_OUTCOMES = {
    "breaks": "breaks it",
    "mends": "mends it",
    "changes": "changes it",
    "no change": "changes nothing",
    "unknown": "has an unknown effect",
}


def upgrade_name(upgrade: Upgrade) -> str:
    return f"{upgrade.before.engine} to {upgrade.after.engine.partition('@')[2]}"


def _said(finding: Finding) -> str:
    return f"{finding.severity} {finding.code} {finding.message}"


def upgrade_lines(upgrade: Upgrade, subject: str = "") -> Iterator[Line]:
    before, after = upgrade.before.verdict, upgrade.after.verdict
    verdicts = f'"{before}" in both' if before == after else f'from "{before}" to "{after}"'
    yield Line(f"{subject}Upgrading {upgrade_name(upgrade)} {_OUTCOMES[upgrade.outcome]}: {verdicts}.", strong=True)
    yield from (Line(f"Appears: {_said(each)}") for each in upgrade.appeared)
    yield from (Line(f"Goes: {_said(each)}") for each in upgrade.gone)
    for change in upgrade.changes:
        yield Line(f"Changes: {change.what}, from {shown(change.before)} to {shown(change.after)}")


def upgrade_blocks(report: Report) -> Iterator[Line]:
    """Of a fleet, only those with more to say than its table."""
    for upgrade in report.upgrades or ():
        yield from upgrade_lines(upgrade)
    for child in report.reports or ():
        for upgrade in child.upgrades or ():
            if upgrade.appeared or upgrade.gone or upgrade.changes:
                yield from upgrade_lines(upgrade, f"{child.name}: ")


def _cells(child: Report) -> dict[str, str]:
    """Of an engine that is not upgraded, the newest release that was asked."""
    cells = {"Drafter": child.name or "", "Result": ("passed", "failed", "undecided")[child.exit_code]}
    newest = newest_verdicts(child.engines)
    if len(newest) == len(ENGINE_NAMES) and not child.upgrades:  # so that the table fits a screen
        newest = {name: newest[name] for name in GATING_ENGINES}
    for upgrade in child.upgrades or ():
        cells[upgrade_name(upgrade)] = upgrade.outcome
        newest.pop(upgrade.after.engine.partition("@")[0], None)
    cells |= {each.engine: each.verdict.removeprefix("will run with ") for each in newest.values()}
    return cells


def fleet_table(report: Report) -> Table:
    children = report.reports or ()
    rows = [_cells(child) for child in children]
    headers = list(dict.fromkeys(header for row in rows for header in row))
    codes = [" ".join(dict.fromkeys(each.code for each in errors(child.findings))) for child in children]
    return Table(
        [*headers, "Errors"],
        [[*(row.get(header, "-") for header in headers), its] for row, its in zip(rows, codes, strict=True)],
    )
