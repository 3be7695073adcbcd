"""Every format that a report comes in."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.report.ci import render_junit, render_sarif
from eaglekit.report.html import render_html
from eaglekit.report.markdown import render_markdown
from eaglekit.report.record import Report
from eaglekit.report.text import render_text

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "text": render_text,
    "json": lambda report: json.dumps(report.to_dict(), indent=2) + "\n",
    "markdown": render_markdown,
    "junit": render_junit,
    "sarif": render_sarif,
    "html": render_html,
}
_SUFFIXES = {".txt": "text", ".json": "json", ".md": "markdown", ".xml": "junit", ".sarif": "sarif", ".html": "html"}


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
