"""The whole report: why it failed, its result, and then every detail."""

from collections.abc import Iterator

from eaglekit.findings import errors
from eaglekit.report.formats.blocks import Block, Command, Heading, Line, Table, merged, number, shown
from eaglekit.report.formats.children import children_table
from eaglekit.report.formats.fleet import upgrade_blocks
from eaglekit.report.formats.sentences import (
    acceptance_details,
    engine_table,
    logged_lines,
    results_around,
    step_blocks,
    subject_lines,
    verdict,
)
from eaglekit.report.formats.speed import load_details
from eaglekit.report.record import ConversionSummary, Diagnosis, Report


def opening(report: Report) -> list[Block]:
    return [*results_around(report, merged(errors(report.findings))), *subject_lines(report)]


def _changes(conversion: ConversionSummary) -> Iterator[Block]:
    if rows := [(step.transform, step.what, step.why) for step in conversion.steps if step.applied]:
        yield Heading("Changes")
        yield Table(("Transform", "What", "Why"), rows)


def _repair(diagnosis: Diagnosis) -> Iterator[Block]:
    yield Heading("Repair")
    yield Table(("Option", "Value"), [(name, shown(value)) for name, value in diagnosis.overrides.items()])
    lengths = [
        ("All prompts", number(diagnosis.acceptance_length_before), number(diagnosis.acceptance_length_after)),
        ("Held-out prompts", number(diagnosis.held_out_before), number(diagnosis.held_out_after)),
    ]
    yield Table(("Acceptance length", "Before", "After"), lengths)


def _engines(report: Report) -> Iterator[Block]:
    engines = report.engines or ()
    yield Heading("Engines")
    yield engine_table(engines)
    if report.conversion and not report.conversion.written:
        return
    in_steps = [step.command for step in report.next_steps or ()]
    if commands := dict.fromkeys(each.launch for each in engines if each.launch and each.launch not in in_steps):
        yield Heading("Launch")
        yield from map(Command, commands)


def _provenance(report: Report) -> Iterator[Block]:
    revisions = {name: part.revision for name, part in (("drafter", report.drafter), ("target", report.target)) if part}
    sections = {
        "Settings": report.settings,
        "Revisions": revisions,
        "Fingerprints": report.fingerprints,
        "Versions": report.versions,
    }
    if report.versions:
        yield Heading("To reproduce")
    if (trace := report.trace) and trace.path and report.command != "record":
        action = "Replayed" if trace.reused else "Recorded"
        yield Line(f"{action} {trace.path}: {trace.requests} requests, {trace.bytes / 1e6:.0f} MB.")
    for title, values in sections.items():
        if stated := [f"{name}={shown(value)}" for name, value in values.items() if value not in (None, {}, [])]:
            yield Line(f"{title}: {', '.join(stated)}")


def details(report: Report) -> Iterator[Block]:
    if report.reports:
        yield children_table(report)
    if report.drafter and report.command == "inspect":
        rows = [(name, shown(each.value), each.source) for name, each in report.drafter.values.items()]
        yield Table(("", "Value", "Source"), rows)
    if report.answers and report.answers.logged:
        yield from logged_lines(report.answers)
    if report.diagnosis and report.diagnosis.overrides:
        yield from _repair(report.diagnosis)
    if report.acceptance:
        yield Heading(f"Acceptance of {report.comparison.reference}" if report.comparison else "Acceptance")
        yield from acceptance_details(report.acceptance)
    if report.estimate:
        yield Heading("Under load")
        yield from load_details(report.estimate)
    if lookup := report.ngram:
        speed = f"{lookup.relative_speed:.2f} times this drafter's speed"
        yield Line(f"n-gram lookup gives {lookup.tokens_per_pass:.3f} tokens a pass on these answers: about {speed}.")
    if report.conversion:
        yield from _changes(report.conversion)
    if others := [finding for finding in report.findings if finding.severity != "error"]:
        yield Heading("Findings")
        yield from merged(others)
    if report.engines:
        yield from _engines(report)
    if report.upgrades:
        yield Heading("Upgrade")
        yield from upgrade_blocks(report)
    yield from map(Line, report.notes)
    yield from _provenance(report)
    if report.next_steps:
        yield Heading("What to do next")
        yield from step_blocks(report.next_steps)


def is_fleet(report: Report) -> bool:
    return bool(report.reports) and not report.comparison


def blocks(report: Report) -> Iterator[Block]:
    yield from opening(report)
    if not is_fleet(report):
        yield from details(report)
        return
    yield children_table(report)
    for child in report.reports or ():
        yield Heading(f"{child.name}: {verdict(child)}")
        yield from blocks(child)
