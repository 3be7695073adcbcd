"""The report for a terminal, or as plain text."""

import io
from collections.abc import Iterable
from textwrap import wrap

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from eaglekit.findings import Finding
from eaglekit.report.formats.blocks import Block, Command, Heading, Line, Table, finding_details, visible
from eaglekit.report.formats.brief import paragraphs
from eaglekit.report.formats.document import blocks
from eaglekit.report.formats.sentences import verdict
from eaglekit.report.record import Report

SCREEN_COLUMNS = 80
_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}


def _guard(line: str) -> str:
    """GitHub takes a line of a log that begins with `::` for a workflow command."""
    return "\\" if line.lstrip().startswith("::") else ""


def _print_prose(
    console: Console, text: str, *, wraps: bool, style: str = "", label: tuple[str, str] = ("", "")
) -> None:
    """A word, such as a path, is never broken. After a `label` and its style, later lines are indented."""
    prefix, prefix_style = label
    lines = [prefix + visible(text)]
    if wraps:
        indent = "  " if prefix else ""
        lines = wrap(lines[0], console.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    styled = Text("\n".join(_guard(line) + line for line in lines), style)
    styled.stylize(prefix_style, 0, len(prefix))
    console.print(styled, soft_wrap=True)


def _print_table(console: Console, table: Table) -> None:
    drawn = RichTable(box=None, pad_edge=False)
    for header in table.headers:
        drawn.add_column(Text(header), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(visible(cell)) for cell in row))
    for segments in console.render_lines(drawn, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(Text(_guard(line.plain)) + line, soft_wrap=True)


def _print_finding(console: Console, finding: Finding, *, wraps: bool) -> None:
    """In a log, an error stays on one line, to be searched for."""
    wraps = console.is_terminal or (wraps and finding.severity != "error")
    label = (f"{finding.severity} {finding.code} ", _STYLES[finding.severity])
    _print_prose(console, finding.message, wraps=wraps, label=label)
    for name, detail in finding_details(finding):
        _print_prose(console, detail, wraps=wraps, label=(f"  {name}: ", "dim"))


def _print_block(console: Console, block: Block, *, wraps: bool) -> None:
    """A command is never wrapped: it must survive copying."""
    match block:
        case Heading(text):
            console.print()
            _print_prose(console, text, wraps=wraps, style="bold underline")
        case Line(text, strong):
            _print_prose(console, text, wraps=wraps, style="bold" if strong else "")
        case Command(text):
            _print_prose(console, text, wraps=False)
        case Table():
            _print_table(console, block)
        case Finding():
            _print_finding(console, block, wraps=wraps)


def print_blocks(console: Console, content: Iterable[Block], *, wraps: bool = False) -> None:
    for block in content:
        if isinstance(block, Table):
            console.print()
        _print_block(console, block, wraps=wraps or console.is_terminal)


def _print_verdict(console: Console, report: Report) -> None:
    console.print(Text(f"{report.command}: {verdict(report)}", "bold green" if report.passed else "bold red"))


def print_brief(console: Console, report: Report) -> None:
    _print_verdict(console, report)
    for index, paragraph in enumerate(paragraphs(report)):
        if index and paragraph:
            console.print()
        for block in paragraph:
            _print_block(console, block, wraps=True)


def print_whole(console: Console, report: Report) -> None:
    _print_verdict(console, report)
    print_blocks(console, blocks(report))


def render_text(report: Report) -> str:
    """The whole report. It also ends in its verdict."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=160, force_terminal=False, color_system=None)
    print_whole(console, report)
    console.print()
    _print_verdict(console, report)
    return buffer.getvalue()
