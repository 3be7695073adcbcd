"""The sentences and the table of a report that has children: a comparison, or a fleet."""

from collections.abc import Iterator, Sequence

from eaglekit.findings import listing
from eaglekit.measure.metrics import length_of
from eaglekit.report.formats.blocks import Line, Table, change_text, number
from eaglekit.report.formats.fleet import fleet_table
from eaglekit.report.record import Comparison, Report

_SUBJECTS = {"drafters": "Drafter", "checkpoints": "Checkpoint", "targets": "Target", "trees": "Tree"}
_WORDS = {"better": "higher", "worse": "lower", "tied": "tied", "undecided": "too few prompts"}


def short_name(child: Report, parent: Report) -> str:
    """A checkpoint goes by its name inside the run's folder."""
    name = child.name or ""
    if parent.comparison and parent.comparison.of == "checkpoints":
        return name.removeprefix(f"{parent.name}/").partition("@")[0]
    return name


def _other_target_line(child: Report) -> Line:
    standing = child.standing
    if not standing:
        return Line(f"Nothing was measured on {child.name}.")
    verdicts = {"tied": "no clear difference", "undecided": "too few prompts to tell"}
    outcome = verdicts.get(standing.outcome, f"clearly {_WORDS[standing.outcome]}")
    return Line(f"On {child.name}: {change_text(standing.change, standing.interval)}, {outcome}.", strong=True)


def comparison_lines(report: Report, comparison: Comparison) -> Iterator[Line]:
    children = report.reports or ()
    if comparison.reference is None:
        return
    if comparison.of == "targets":
        yield Line("Against the first target, paired by prompt, with a 95% interval:")
        yield from map(_other_target_line, children[1:])
        return
    best = next(child for child in children if child.name == comparison.reference)
    at_step = "" if best.step is None else f", at step {best.step}"
    yield Line(f"Best of {len(children)} {comparison.of}: {best.name}{at_step}.", strong=True)
    if comparison.of == "trees":
        return
    outcomes = [(short_name(child, report), child.standing.outcome) for child in children if child.standing]
    if any(outcome == "undecided" for _, outcome in outcomes):
        yield Line("There are too few prompts to tell which are tied with it.")
    else:
        tied = [name for name, outcome in outcomes if outcome == "tied"]
        yield Line(f"Tied with it, paired by prompt: {listing(tied) or 'none'}.")


def _standing_cells(child: Report, of: str) -> dict[str, str]:
    title = "Against the first" if of == "targets" else "Against the best"
    standing = child.standing
    if not standing:
        return {title: "-", "": "not measured"}
    if standing.relative_speed:
        words = _WORDS | {"reference": "best", "worse": "slower"}
        return {"Relative speed": f"{standing.relative_speed:.2f}", "": words[standing.outcome]}
    if standing.outcome == "reference":
        return {title: "", "": "" if of == "targets" else "best"}
    return {title: change_text(standing.change, standing.interval), "": _WORDS[standing.outcome]}


def _is_by_speed(parent: Report) -> bool:
    return any(child.standing and child.standing.relative_speed for child in parent.reports or ())


def _best_speedup(child: Report) -> float | None:
    acceptance = child.acceptance
    if not acceptance or acceptance.speedup_source == "measured":
        return acceptance.speedup if acceptance else None
    return max(filter(None, (acceptance.speedup, *(chain.speedup for chain in acceptance.by_k))), default=None)


def _cells(child: Report, parent: Report) -> dict[str, str]:
    of = parent.comparison.of if parent.comparison else "drafters"
    cells = {_SUBJECTS[of]: short_name(child, parent)}
    if any(each.step is not None for each in parent.reports or ()):
        cells["Step"] = number(child.step, "d")
    siblings = [each.acceptance for each in parent.reports or () if each.acceptance]
    title = "Length" if all(each.passes == each.drafts for each in siblings) else "Tokens a pass"
    cells[title] = number(child.acceptance.tokens_per_pass if child.acceptance else None)
    if _is_by_speed(parent) and any(each.speedup for each in siblings):
        cells["Speed-up"] = number(_best_speedup(child), ".2f")
    if parent.comparison:
        cells |= _standing_cells(child, of)
    if not parent.comparison or not all(each.passed for each in parent.reports or ()):
        cells["Result"] = ("passed", "failed", "undecided")[child.exit_code]
    return cells


def _merit(child: Report) -> float:
    return (child.standing and child.standing.relative_speed) or length_of(child.acceptance) or 0


def _foremost(children: Sequence[Report], count: int) -> list[Report]:
    ranked = sorted(range(len(children)), key=lambda index: -_merit(children[index]))
    return [children[index] for index in sorted(ranked[:count])]


def children_table(report: Report, most_rows: int | None = None) -> Table:
    """With `most_rows`, of the best. `check` ranks nothing, and gives them all."""
    if report.command == "check":
        return fleet_table(report)
    children = report.reports or ()
    rows = [_cells(child, report) for child in _foremost(children, most_rows or len(children))]
    headers = max(rows, key=lambda row: "Relative speed" in row)
    return Table(list(headers), [list(row.values()) for row in rows])
