"""The report for a terminal, or as plain text."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from eaglekit.findings import Finding
from eaglekit.report.document import Block, Command, Heading, Line, Table, blocks, finding_details, verdict, visible
from eaglekit.report.record import Report

_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}


def _table(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in table.headers:
        drawn.add_column(Text(header), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(visible(cell)) for cell in row))
    return drawn


def print_blocks(console: Console, content: Iterable[Block]) -> None:
    """Only a terminal gets wrapped lines, and a command never does: both must survive copying and searching."""
    unwrapped = not console.is_terminal
    for block in content:
        match block:
            case Heading(text):
                console.print(Text(f"\n{visible(text)}", "bold underline"), soft_wrap=unwrapped)
            case Line(text, strong):
                console.print(Text(visible(text), "bold" if strong else ""), soft_wrap=unwrapped)
            case Command(text):
                console.print(Text(visible(text)), soft_wrap=True)
            case Table():
                console.print()
                console.print(_table(block))
            case Finding():
                label = (f"{block.severity} {block.code}", _STYLES[block.severity])
                console.print(Text.assemble(label, f" {visible(block.message)}"), soft_wrap=unwrapped)
                for name, detail in finding_details(block):
                    console.print(Text.assemble((f"  {name}: ", "dim"), visible(detail)), soft_wrap=unwrapped)


def print_report(console: Console, report: Report) -> None:
    print_blocks(console, blocks(report))
    console.print(Text(f"\n{report.command}: {verdict(report)}", "bold green" if report.passed else "bold red"))


def render_text(report: Report) -> str:
    buffer = io.StringIO()
    print_report(Console(file=buffer, width=160, force_terminal=False, color_system=None), report)
    return buffer.getvalue()
