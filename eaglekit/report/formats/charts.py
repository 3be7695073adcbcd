"""The charts of the HTML report, laid out in pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eaglekit.measure.estimate import Estimate
from eaglekit.report.formats.children import short_name
from eaglekit.report.formats.speed import hardware
from eaglekit.report.record import Report

_TOP_MARGIN = 20
_WIDEST_BAR = 52.0
_AXIS_WIDTH = 70
_LABEL_WIDTH = 8  # of one character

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
class Point:
    series: str
    x: float
    y: float
    interval: tuple[float, float]  # as two values of y
    title: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    legend: list[str]
    bars: list[Bar] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    rules: list[float] = field(default_factory=list)  # across it, at these values of y
    width: int = 440
    height: int = 200
    floor: int = 174


def _chart(title: str, categories: Sequence[str], series: Mapping[str, Sequence[float | None]], form: str) -> Chart:
    """Bars from zero, one for each series in each category."""
    chart = Chart(title, legend=list(series) if len(series) > 1 else [])
    tallest = max((value for values in series.values() for value in values if value), default=1)
    spacing = chart.width / max(1, len(categories))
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


def _places(children: Sequence[Report]) -> list[float]:
    """From 0 to 1: by their steps where those rise, and otherwise evenly."""
    steps = [child.step for child in children if child.step is not None]
    if len(steps) < len(children) or steps != sorted(set(steps)):
        steps = list(range(len(children)))
    return [(step - steps[0]) / (steps[-1] - steps[0] or 1) for step in steps]


def _by_step(report: Report) -> Chart:
    """Each checkpoint's acceptance length, with its own interval. The scale does not begin at zero."""
    measured = [(child, child.acceptance) for child in report.reports or () if child.acceptance]
    has_steps = all(child.step is not None for child, _ in measured)
    title = f"Acceptance length, by {'step' if has_steps else 'checkpoint'}"
    chart = Chart(title, legend=["best", "tied", "other"], width=900, height=260, floor=234)
    lowest = min(acceptance.interval[0] for _, acceptance in measured)
    highest = max(acceptance.interval[1] for _, acceptance in measured)

    def y_of(length: float) -> float:
        share = (length - lowest) / (highest - lowest or 1)
        return round(chart.floor - 10 - share * (chart.floor - 10 - _TOP_MARGIN), 1)

    for length in (lowest, (lowest + highest) / 2, highest):
        chart.labels.append(Label(f"{length:.2f}", 18, y_of(length) + 4))
    free_from = 0.0
    for (child, acceptance), place in zip(measured, _places([child for child, _ in measured]), strict=True):
        x = round(_AXIS_WIDTH + place * (chart.width - 2 * _AXIS_WIDTH), 1)
        outcome = child.standing.outcome if child.standing else ""
        name = short_name(child, report)
        chart.points.append(
            Point(
                series={"reference": "best", "tied": "tied"}.get(outcome, "other"),
                x=x,
                y=y_of(acceptance.acceptance_length),
                interval=(y_of(acceptance.interval[0]), y_of(acceptance.interval[1])),
                title=f"{name}: {acceptance.acceptance_length:.3f}",
            )
        )
        label = str(child.step) if has_steps else name[-16:]
        half_width = _LABEL_WIDTH * (len(label) + 1) / 2
        if x - half_width >= free_from:
            chart.labels.append(Label(label, x, chart.height - 8))
            free_from = x + half_width
    return chart


def _by_load(estimate: Estimate) -> Chart:
    """The speed-up of the best k, with its range. The loads lie on a logarithmic axis, and the scale begins at zero."""
    title = f"Estimated speed-up on {hardware(estimate)}, by requests at once"
    chart = Chart(title, legend=["pays", "slower"], width=900, height=260, floor=234)
    highest = max(1.0, *(load.high for load in estimate.by_load))

    def y_of(speedup: float) -> float:
        return round(chart.floor - speedup / highest * (chart.floor - _TOP_MARGIN), 1)

    chart.rules.append(y_of(1))
    chart.labels.append(Label("1.00", 18, y_of(1) - 4))
    for load in estimate.by_load:
        place = math.log(load.concurrency) / (math.log(estimate.by_load[-1].concurrency) or 1)
        x = round(_AXIS_WIDTH + place * (chart.width - 2 * _AXIS_WIDTH), 1)
        said = f"{load.speedup:.2f}" + (f", k={load.best_k}" if load.best_k else "")
        interval = (y_of(load.low), y_of(load.high))
        chart.points.append(Point("pays" if load.best_k else "slower", x, y_of(load.speedup), interval, said))
        chart.labels.extend([Label(str(load.concurrency), x, chart.height - 8), Label(said, x, y_of(load.high) - 6)])
    return chart


def charts_of(report: Report) -> list[Chart]:
    acceptance, baseline = report.acceptance, report.baseline
    of_load = [_by_load(report.estimate)] if report.estimate and report.estimate.by_load else []
    if not acceptance:
        return of_load
    if report.comparison:
        return [_by_step(report), *of_load] if report.comparison.of == "checkpoints" else of_load
    rates: Series = {"current": acceptance.position_rates}
    lengths: Series = {"current": [counts.acceptance_length for counts in acceptance.by_context.values()]}
    if baseline:
        rates["baseline"] = baseline.position_rates
        lengths["baseline"] = [(baseline.by_context or {}).get(span) for span in acceptance.by_context]
    positions = [str(position) for position in range(1, acceptance.k + 1)]
    return [
        _chart("Drafts accepted, by position", positions, rates, form=".0%"),
        _chart("Acceptance length, by context", list(acceptance.by_context), lengths, form=".2f"),
        *of_load,
    ]
