"""The report as one page with no scripts and no outside resources."""

import html
from collections.abc import Iterator, Sequence
from importlib import resources

from eaglekit.findings import Finding
from eaglekit.report.document import Block, Command, Heading, Line, Table, blocks, finding_details, verdict, visible
from eaglekit.report.record import Report, Sample

_WIDTH, _HEIGHT, _TOP, _BOTTOM = 440, 200, 20, 26
_MARKS = {"a": "accepted", "r": "rejected", "t": "target"}


def _escaped(text: str, *, lines: bool = False) -> str:
    return html.escape(visible(text, lines=lines))


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"<h2>{_escaped(text)}</h2>"
        case Line(text, strong):
            return f'<p class="{"strong" if strong else "plain"}">{_escaped(text)}</p>'
        case Command(text):
            return f"<pre>{_escaped(text)}</pre>"
        case Table(headers, rows):
            head = "".join(f"<th>{_escaped(header)}</th>" for header in headers)
            body = "".join(f"<tr>{''.join(f'<td>{_escaped(cell)}</td>' for cell in row)}</tr>" for row in rows)
            return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        case Finding():
            details = "".join(f"<br><small>{name}: {_escaped(text)}</small>" for name, text in finding_details(block))
            label = f"<b>{block.severity} {block.code}</b>"
            return f'<p class="finding {block.severity}">{label} {_escaped(block.message)}{details}</p>'


def _chart(title: str, labels: Sequence[str], series: dict[str, Sequence[float | None]], form: str) -> str:
    """Bars from zero, one for each series under each label."""
    tallest = max((value for values in series.values() for value in values if value), default=1)
    slot, floor = _WIDTH / len(labels), _HEIGHT - _BOTTOM
    bar = min(52.0, 0.8 * slot / len(series))
    shapes = [f'<line x1="0" x2="{_WIDTH}" y1="{floor}" y2="{floor}"/>']
    for index, label in enumerate(labels):
        shapes.append(f'<text x="{(index + 0.5) * slot:.1f}" y="{_HEIGHT - 8}">{_escaped(label)}</text>')
        for place, (name, values) in enumerate(series.items()):
            if index < len(values) and (value := values[index]) is not None:
                x, height = (
                    (index + 0.5) * slot + (place - len(series) / 2) * bar,
                    (floor - _TOP) * max(value, 0) / tallest,
                )
                box = f'x="{x + 1:.1f}" y="{floor - height:.1f}" width="{bar - 2:.1f}" height="{height:.1f}"'
                shapes.append(f'<rect class="{name}" {box}/>')
                shapes.append(f'<text x="{x + bar / 2:.1f}" y="{floor - height - 5:.1f}">{value:{form}}</text>')
    legend = "".join(f'<span class="key {name}">{name}</span>' for name in series) if len(series) > 1 else ""
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{title}{legend}</figcaption>{svg}</figure>"


def _charts(report: Report) -> Iterator[str]:
    if acceptance := report.acceptance:
        rates: dict[str, Sequence[float | None]] = {"current": acceptance.position_rates}
        lengths: dict[str, Sequence[float | None]] = {
            "current": [c.acceptance_length for c in acceptance.by_context.values()]
        }
        if baseline := report.baseline:
            rates["baseline"] = baseline.position_rates
            lengths["baseline"] = [(baseline.by_context or {}).get(span) for span in acceptance.by_context]
        yield _chart("Drafts accepted, by position", [str(i + 1) for i in range(acceptance.k)], rates, ".0%")
        yield _chart("Acceptance length, by context", list(acceptance.by_context), lengths, ".2f")


def _sample(sample: Sample) -> str:
    pieces = zip(sample.pieces, sample.marks, strict=False)
    answer = "".join(f'<span class="{_MARKS[mark]}">{_escaped(piece, lines=True)}</span>' for piece, mark in pieces)
    return f'<blockquote>{_escaped(sample.question, lines=True)}</blockquote><p class="answer">{answer}</p>'


def _body(report: Report) -> Iterator[str]:
    if report.command == "run" and report.reports:
        for child in report.reports:
            yield f"<h1>{_escaped(child.name or '')}: {verdict(child)}</h1>"
            yield from _body(child)
        return
    charts = "".join(_charts(report))
    for block in blocks(report):
        if charts and isinstance(block, Table) and report.command != "run":
            yield f'<div class="charts">{charts}</div>'
            charts = ""
        yield _block(block)
    yield f'<div class="charts">{charts}</div>' if charts else ""
    if report.samples:
        yield '<h2>Sample answers</h2><p><span class="accepted">accepted draft</span> '
        yield '<span class="rejected">the target\'s token after a rejected draft</span> no draft checked</p>'
        yield from map(_sample, report.samples)


def render_html(report: Report) -> str:
    title = f"eaglekit {report.command}: {verdict(report)}"
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{title}</title><style>\n{style}</style></head><body>\n"
        f'<h1 class="{"passed" if report.passed else "failed"}">{title}</h1>\n'
        + "\n".join(_body(report))
        + "\n</body></html>\n"
    )
