"""What every report is made of: plain text in a few shapes, for the text, Markdown and HTML renderers to dress."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from eaglekit.engines.catalogue import spans
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Finding

# Control characters, those that reorder or break a line, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?%?")


@dataclass(frozen=True, slots=True)
class Heading:
    text: str


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    strong: bool = False


@dataclass(frozen=True, slots=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True, slots=True)
class Command:
    text: str


Block = Heading | Line | Table | Command | Finding


def visible(text: str, *, lines: bool = False) -> str:
    """Users' text with nothing left in it that a terminal or parser would act on."""
    text = _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    text = re.sub(r"#(?=#(vso)?\[)", r"#\\", text)  # CI systems take `##[` for a command anywhere in a line
    return text if lines else text.replace("\n", "\\n").replace("\t", " ")


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def shown(value: object) -> str:
    """A value of a config or a setting, in words."""
    if isinstance(value, dict):
        return " ".join(f"{name}={shown(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        separator = "; " if any(isinstance(item, dict) for item in value) else ", "
        return separator.join(map(shown, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _is_said(value: str, message: str) -> bool:
    numbers = set(_NUMBER.findall(value))
    if numbers:
        return numbers <= set(_NUMBER.findall(message)) and (value in message or len(numbers) == 1)
    return value == "nothing" or value in message


def finding_details(finding: Finding) -> list[tuple[str, str]]:
    """Without the values that its message holds."""
    if finding.severity == "info":
        return []
    values = {"Expected": finding.expected, "Found": finding.found}
    details = {label: value for label, value in values.items() if value and not _is_said(value, finding.message)}
    details |= {"Consequence": finding.consequence, "Fix": finding.fix}
    return [(label, text) for label, text in details.items() if text]


def merged(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Once for all the engines of which it says the same."""
    engines: dict[Finding, list[str]] = {}
    for finding in findings:
        if not (finding.engine and finding.predicate):
            engines[finding] = []
            continue
        consequence = (
            Verdict(str(finding.verdict)).said_of("It") if finding.verdict != Verdict.FINE else finding.consequence
        )
        without_subject = replace(finding, engine=None, message=finding.predicate, consequence=consequence)
        engines.setdefault(without_subject, []).append(finding.engine)
    for finding, names in engines.items():
        yield replace(finding, message=f"{' / '.join(spans(names))} {finding.message}") if names else finding


def change_text(change: float, interval: tuple[float, float] | None) -> str:
    return f"{change:+.1%} ({interval[0]:+.1%} to {interval[1]:+.1%})" if interval else f"{change:+.1%}"
