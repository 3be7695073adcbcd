"""The report for a job summary or a model card."""

import html
import re
from collections.abc import Iterable

from eaglekit.findings import Finding
from eaglekit.report.formats.blocks import Block, Command, Heading, Line, Table, finding_details, visible
from eaglekit.report.formats.document import blocks
from eaglekit.report.formats.sentences import verdict
from eaglekit.report.record import Report

# An underscore inside a word is inert, and a colon or dot only matters where it would start a link.
_ACTIVE = re.compile(r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _escaped(text: str) -> str:
    return html.escape(_ACTIVE.sub(r"\\\g<0>", visible(text)), quote=False)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _block(block: Block, level: int) -> str:
    match block:
        case Heading(text):
            return f"{'#' * level} {_escaped(text)}"
        case Line(text, strong):
            return f"**{_escaped(text)}**" if strong else _escaped(text)
        case Command(text):
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
            return f"{fence}sh\n{visible(text)}\n{fence}"
        case Table(headers, rows):
            return "\n".join([_row(headers), "|" + "---|" * len(headers), *map(_row, rows)])
        case Finding():
            details = "".join(f"\n  - {name}: {_escaped(text)}" for name, text in finding_details(block))
            return f"- **{block.severity} {block.code}** {_escaped(block.message)}{details}"


def markdown_of(content: Iterable[Block], *, level: int = 2) -> str:
    return "\n\n".join(_block(block, level) for block in content)


def render_markdown(report: Report) -> str:
    title = f"## eaglekit {report.command}: {verdict(report)}"
    return f"{title}\n\n{markdown_of(blocks(report), level=3)}\n"
