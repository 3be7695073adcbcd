"""The bar charts of the HTML report, laid out in pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eaglekit.report.record import Report

_TOP_MARGIN = 20
_WIDEST_BAR = 52.0

Series = dict[str, Sequence[float | None]]  # by name, one value for each category


@dataclass(frozen=True, slots=True)
class Bar:
    series: str
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class Label:
    text: str
    x: float
    y: float


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    legend: list[str]
    bars: list[Bar] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    width: int = 440
    height: int = 200
    floor: int = 174


def _chart(title: str, categories: Sequence[str], series: Mapping[str, Sequence[float | None]], form: str) -> Chart:
    """Bars from zero, one for each series in each category."""
    chart = Chart(title, legend=list(series) if len(series) > 1 else [])
    tallest = max((value for values in series.values() for value in values if value), default=1)
    spacing = chart.width / len(categories)
    width = min(_WIDEST_BAR, 0.8 * spacing / len(series))
    for index, category in enumerate(categories):
        middle = (index + 0.5) * spacing
        chart.labels.append(Label(category, round(middle, 1), chart.height - 8))
        for position, (name, values) in enumerate(series.items()):
            value = values[index] if index < len(values) else None
            if value is None:
                continue
            left = middle + (position - len(series) / 2) * width
            height = round((chart.floor - _TOP_MARGIN) * max(value, 0) / tallest, 1)
            top = round(chart.floor - height, 1)
            chart.bars.append(Bar(series=name, x=round(left + 1, 1), y=top, width=round(width - 2, 1), height=height))
            chart.labels.append(Label(format(value, form), round(left + width / 2, 1), round(top - 5, 1)))
    return chart


def charts_of(report: Report) -> list[Chart]:
    acceptance, baseline = report.acceptance, report.baseline
    if not acceptance:
        return []
    rates: Series = {"current": acceptance.position_rates}
    lengths: Series = {"current": [counts.acceptance_length for counts in acceptance.by_context.values()]}
    if baseline:
        rates["baseline"] = baseline.position_rates
        lengths["baseline"] = [(baseline.by_context or {}).get(span) for span in acceptance.by_context]
    positions = [str(position) for position in range(1, acceptance.k + 1)]
    return [
        _chart("Drafts accepted, by position", positions, rates, form=".0%"),
        _chart("Acceptance length, by context", list(acceptance.by_context), lengths, form=".2f"),
    ]
