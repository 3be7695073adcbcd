"""The report as one page with no scripts and no outside resources. `page.html` holds the markup."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from eaglekit.report.charts import Chart, charts_of
from eaglekit.report.document import Block, Table, blocks, finding_details, verdict, visible
from eaglekit.report.record import Report, Sample

if TYPE_CHECKING:
    import jinja2

_MARKS = {"a": "accepted", "r": "rejected", "t": "target"}


@dataclass(frozen=True, slots=True)
class Charts:
    figures: list[Chart]


@dataclass(frozen=True, slots=True)
class Section:
    """One drafter's part of the page."""

    title: str | None
    blocks: list[Block | Charts]
    samples: tuple[Sample, ...]


def _section(report: Report, title: str | None = None) -> Section:
    """The charts stand before the first table, except in `run`, whose first table lists the conversion."""
    content: list[Block | Charts] = list(blocks(report))
    if figures := charts_of(report):
        tables = [index for index, block in enumerate(content) if isinstance(block, Table)]
        position = tables[0] if tables and report.command != "run" else len(content)
        content.insert(position, Charts(figures))
    return Section(title, content, report.samples or ())


def _marked(sample: Sample) -> list[tuple[str, str]]:
    return [(piece, _MARKS[mark]) for piece, mark in zip(sample.pieces, sample.marks, strict=False)]


@cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eaglekit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["visible"] = visible
    environment.filters["details"] = finding_details
    environment.filters["marked"] = _marked
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html")


def render_html(report: Report) -> str:
    if report.command == "run" and report.reports:
        sections = [_section(child, f"{child.name}: {verdict(child)}") for child in report.reports]
    else:
        sections = [_section(report)]
    title = f"eaglekit {report.command}: {verdict(report)}"
    return _template().render(title=title, passed=report.passed, sections=sections).lstrip()
