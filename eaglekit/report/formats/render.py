"""A report in any format, and as a file with the seal by which a later run knows that it may replace it."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.access import Output, refuse_loss
from eaglekit.io.atomic import is_stream, write_file
from eaglekit.io.checksums import blank_seal, sealed
from eaglekit.report.formats.ci import render_junit, render_sarif
from eaglekit.report.formats.html import render_html
from eaglekit.report.formats.markdown import render_markdown
from eaglekit.report.formats.text import render_text
from eaglekit.report.record import Report

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "text": render_text,
    "json": lambda report: json.dumps(report.to_dict(), indent=2) + "\n",
    "markdown": render_markdown,
    "junit": render_junit,
    "sarif": render_sarif,
    "html": render_html,
}
_SUFFIXES = {".txt": "text", ".json": "json", ".md": "markdown", ".xml": "junit", ".sarif": "sarif", ".html": "html"}

# Where each format can hold a seal that its readers ignore.
_COMMENTS = {"text": "{}\n", "markdown": "\n[//]: # ({})\n", "junit": "<!-- {} -->\n", "html": "<!-- {} -->\n"}


def render(report: Report, format: str = "text") -> str:
    """The report as text, json, markdown, junit, sarif or html."""
    if format not in _RENDERERS:
        raise EaglekitError(Code.BAD_OPTION, f"There is no format {format!r}.", f"Choose from {', '.join(_RENDERERS)}.")
    return _RENDERERS[format](report)


def for_a_log(text: str, format: str) -> str:
    """The same report, with nothing in it that a CI system would take for a command."""
    if format in ("json", "sarif"):
        return re.sub(r"#(?=#(vso)?\[)", r"\\u0023", text)
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1&#58;", text)


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise EaglekitError(Code.BAD_OPTION, f"The format of {path} is unknown.", f"End it in {', '.join(_SUFFIXES)}.")
    return _SUFFIXES[path.suffix.lower()]


def _with_seal(text: str, format: str, seal: str) -> str:
    if format in _COMMENTS:
        return sealed(text + _COMMENTS[format].format(seal))
    entry = {"properties": {"checksum": seal}} if format == "sarif" else {"checksum": seal}
    return sealed(json.dumps(json.loads(text) | entry, indent=2) + "\n")


def write_report(output: Output, text: str, format: str) -> None:
    path = output.path
    if not is_stream(path):
        refuse_loss(output)  # again: the run may have taken hours
        text = _with_seal(text, format, blank_seal(output.kind))
    write_file(path, text.encode())
