"""The report for CI systems: JUnit XML and SARIF."""

import json
import os
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from eaglekit.findings import Finding, errors
from eaglekit.report.formats.blocks import finding_details, visible
from eaglekit.report.formats.fleet import upgrade_lines, upgrade_name
from eaglekit.report.record import Report
from eaglekit.rules import rules
from eaglekit.version import __version__

_LEVELS = {"error": "error", "warning": "warning", "info": "note"}


def _leaves(report: Report) -> tuple[Report, ...]:
    return report.deciding or (report,)


def _described(finding: Finding) -> str:
    return "\n".join(
        [visible(finding.message), *(f"{name}: {visible(text)}" for name, text in finding_details(finding))]
    )


def _provenance(report: Report) -> dict[str, object]:
    measured = {"acceptance_length": report.acceptance.acceptance_length} if report.acceptance else {}
    upgrades = {
        upgrade_name(each): " ".join(line.text for line in upgrade_lines(each)) for each in report.upgrades or ()
    }
    sections = {
        "upgrades": upgrades,
        "settings": report.settings,
        "fingerprints": report.fingerprints,
        "versions": report.versions,
    }
    return measured | {f"{title}.{key}": value for title, values in sections.items() for key, value in values.items()}


def _suite(report: Report) -> ElementTree.Element:
    """One failing case for each error; a report without any has one case that passes."""
    name, failed = visible(report.name or report.command), errors(report.findings)
    tag = "error" if report.exit_code == 2 else "failure"
    counts = {"tests": len(failed) or 1, "failures": 0, "errors": 0, f"{tag}s": len(failed)}
    suite = ElementTree.Element("testsuite", {"name": name, **{key: str(count) for key, count in counts.items()}})
    properties = ElementTree.SubElement(suite, "properties")
    for key, value in _provenance(report).items():
        ElementTree.SubElement(properties, "property", name=key, value=visible(str(value)))
    for finding in failed:
        title = " ".join(filter(None, (finding.code, rules()[finding.code].name, finding.engine)))
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        ElementTree.SubElement(case, tag, message=visible(finding.message), type=finding.code).text = _described(
            finding
        )
    if not failed:
        ElementTree.SubElement(suite, "testcase", classname=name, name=report.command)
    others = (f"{f.severity} {f.code} {_described(f)}" for f in report.findings if f.severity != "error")
    ElementTree.SubElement(suite, "system-out").text = "\n".join(others)
    return suite


def render_junit(report: Report) -> str:
    suites = [_suite(leaf) for leaf in _leaves(report)]
    totals = {key: str(sum(int(suite.attrib[key]) for suite in suites)) for key in ("tests", "failures", "errors")}
    root = ElementTree.Element("testsuites", {"name": f"eaglekit {report.command}", **totals})
    root.extend(suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _location(report: Report) -> dict[str, object]:
    name = report.drafter.name if report.drafter else report.name or "."
    path = Path(os.path.relpath(name) if os.path.exists(name) else name)
    uri = (path if path.suffix == ".gguf" else path / "config.json").as_posix()
    return {"physicalLocation": {"artifactLocation": {"uri": quote(os.fsencode(uri))}, "region": {"startLine": 1}}}


def render_sarif(report: Report) -> str:
    found = [(leaf, finding) for leaf in _leaves(report) for finding in leaf.findings]
    described = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.meaning},
            "help": {"text": f"{rule.consequence} {rule.fix}"},
        }
        for rule in (rules()[code] for code in sorted({finding.code for _, finding in found}))
    ]
    results = [
        {
            "ruleId": finding.code,
            "level": _LEVELS[finding.severity],
            # Square brackets make a link in SARIF's plain text.
            "message": {"text": _described(finding).replace("[", "\\[").replace("]", "\\]")},
            "locations": [_location(leaf)],
        }
        for leaf, finding in found
    ]
    run = {
        "tool": {"driver": {"name": "eaglekit", "version": __version__, "rules": described}},
        "invocations": [{"executionSuccessful": report.exit_code != 2, "exitCode": report.exit_code}],
        "results": results,
        "properties": {"runs": [{"name": leaf.name, **_provenance(leaf)} for leaf in _leaves(report)]},
    }
    document = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(document, indent=2, default=str) + "\n"
