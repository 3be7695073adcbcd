"""The report for a terminal, or as plain text."""

import io
import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from textwrap import wrap

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from eaglekit.findings import Finding
from eaglekit.report.formats import brief
from eaglekit.report.formats.blocks import Block, Command, Heading, Line, Table, finding_details, visible
from eaglekit.report.formats.document import blocks
from eaglekit.report.formats.sentences import verdict
from eaglekit.report.record import Report

SCREEN_COLUMNS = 80
_SCREEN_LINES = 24
_PROGRESS_LINES = 3  # the most that a log gets before a report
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


def _print_parts(console: Console, report: Report, parts: Sequence[brief.Part], left_out: Sequence[brief.Part]) -> None:
    """The next step comes last, where it is easiest to copy."""
    _print_verdict(console, report)
    kept = [part for part in parts if part not in left_out]
    kept.append(brief.Part(brief.Need.ALWAYS, [brief.pointer(left_out)], "findings"))
    kept.sort(key=lambda part: part.paragraph == "next")
    for paragraph, its_parts in groupby(kept, key=lambda part: part.paragraph):
        if paragraph != "result":
            console.print()
        for block in (block for part in its_parts for block in part.blocks):
            _print_block(console, block, wraps=True)


def _plain_console(buffer: io.StringIO, width: int) -> Console:
    return Console(file=buffer, width=width, force_terminal=False, color_system=None)


def _fits(report: Report, parts: Sequence[brief.Part], left_out: Sequence[brief.Part]) -> bool:
    buffer = io.StringIO()
    _print_parts(_plain_console(buffer, SCREEN_COLUMNS), report, parts, left_out)
    rows = sum(math.ceil(cell_len(line) / SCREEN_COLUMNS) or 1 for line in buffer.getvalue().splitlines())
    return rows <= _SCREEN_LINES - (_PROGRESS_LINES if report.settings else 0)


def print_brief(console: Console, report: Report) -> None:
    """One that passed fits a screen. Of one that failed, only what is least needed may be left out."""
    parts = list(brief.parts(report))
    certain = brief.Need.ALWAYS if report.passed else brief.Need.CONTEXT
    left_out = [part for part in parts if part.need < certain]
    for part in sorted(left_out, key=lambda part: -part.need):
        others = [each for each in left_out if each is not part]
        if _fits(report, parts, others):
            left_out = others
    _print_parts(console, report, parts, left_out)


def print_whole(console: Console, report: Report) -> None:
    _print_verdict(console, report)
    print_blocks(console, blocks(report))


def render_text(report: Report) -> str:
    """The whole report. It also ends in its verdict."""
    buffer = io.StringIO()
    console = _plain_console(buffer, 160)
    print_whole(console, report)
    console.print()
    _print_verdict(console, report)
    return buffer.getvalue()
