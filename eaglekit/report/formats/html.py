"""The report as one page with no scripts and no outside resources. `page.html` holds the markup."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from eaglekit.measure.answers import Sample
from eaglekit.report.formats.blocks import Block, finding_details, visible
from eaglekit.report.formats.charts import Chart, charts_of
from eaglekit.report.formats.children import children_table
from eaglekit.report.formats.document import details, is_fleet, opening
from eaglekit.report.formats.sentences import verdict
from eaglekit.report.record import Report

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
    if is_fleet(report):
        return Section(title, [*opening(report), children_table(report)], ())
    return Section(title, [*opening(report), Charts(charts_of(report)), *details(report)], report.samples or ())


def _marked(sample: Sample) -> list[tuple[str, str]]:
    return [(piece, _MARKS[mark]) for piece, mark in zip(sample.pieces, sample.marks, strict=False)]


@cache
def _template() -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eaglekit.report.formats", "."),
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
    sections = [_section(report)]
    if is_fleet(report):
        sections += [_section(child, f"{child.name}: {verdict(child)}") for child in report.reports or ()]
    title = f"eaglekit {report.command}: {verdict(report)}"
    return _template().render(title=title, passed=report.passed, sections=sections).lstrip()
