"""A report as headings, lines and tables of plain text, for the text, Markdown and HTML renderers to dress."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from eaglekit.engines.catalogue import spans
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Finding
from eaglekit.measure.answers import AnswersSummary
from eaglekit.measure.counters import Acceptance, length_of
from eaglekit.measure.measurement import LiveSummary
from eaglekit.methods import METHODS
from eaglekit.report.record import ConversionSummary, Diagnosis, DrafterSummary, EngineVerdict, Report

# Control characters, those that reorder or break a line, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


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
    return text if lines else text.replace("\n", "\\n").replace("\t", " ")


def verdict(report: Report) -> str:
    return ("passed", "failed", "could not run or decide")[report.exit_code]


def finding_details(finding: Finding) -> list[tuple[str, str]]:
    details = {
        "Expected": finding.expected,
        "Found": finding.found,
        "Consequence": finding.consequence,
        "Fix": finding.fix,
    }
    return [(label, text) for label, text in details.items() if text and finding.severity != "info"]


def _number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _drafter(drafter: DrafterSummary, *, full: bool) -> Iterator[Block]:
    title = METHODS[drafter.kind].title if drafter.kind in METHODS else drafter.kind
    yield Line(f"Drafter: {drafter.name} ({title}, {drafter.layout} layout)")
    if full:
        yield Table(("", "Value", "Source"), [(name, _shown(v.value), v.source) for name, v in drafter.values.items()])


def _conversion(conversion: ConversionSummary) -> Iterator[Block]:
    yield Heading("Changes")
    yield Table(("Transform", "What", "Why"), [(step.transform, step.what, step.why) for step in conversion.steps])
    if conversion.acceptance_length_after is not None:
        before, after = map(_number, (conversion.acceptance_length_before, conversion.acceptance_length_after))
        yield Line(f"Acceptance length: {before} before, {after} after.", strong=True)
    places = " and ".join(filter(None, (conversion.output, conversion.target_out)))
    yield Line(f"Wrote {places}." if conversion.written else f"Nothing was written to {places}.")


def _acceptance(acceptance: Acceptance) -> Iterator[Block]:
    low, high = acceptance.interval
    yield Heading("Acceptance")
    yield Line(
        f"Acceptance length {acceptance.acceptance_length:.3f} (95% interval {low:.3f} to {high:.3f})", strong=True
    )
    yield Line(
        f"That is 1 + {acceptance.accepted} accepted tokens / {acceptance.drafts} drafts, at k={acceptance.k} over "
        f"{len(acceptance.requests)} requests."
    )
    positions = zip(
        acceptance.accepted_per_position, acceptance.position_rates, acceptance.conditional_rates, strict=True
    )
    yield Table(
        ("Position", "Accepted", "Of all drafts", "If reached"),
        [
            (str(i), str(count), f"{rate:.1%}", _number(given, ".1%"))
            for i, (count, rate, given) in enumerate(positions, 1)
        ],
    )
    groups = {"Category": acceptance.by_category, "Context": acceptance.by_context, "Images": acceptance.by_images}
    for title, group in groups.items():
        if len(group) > 1:
            rows = [(name, str(counts.drafts), _number(counts.acceptance_length)) for name, counts in group.items()]
            yield Table((title, "Drafts", "Acceptance length"), rows)
    if len(acceptance.by_k) > 1:
        columns = 2 + (acceptance.draft_cost is not None)
        chains = [
            (str(c.k), _number(c.acceptance_length), _number(c.speedup, ".2f"))[:columns] for c in acceptance.by_k
        ]
        yield Table(("k", "Acceptance length", "Modelled speed-up")[:columns], chains)
    if acceptance.best_k:
        yield Line(
            f"Best k: {acceptance.best_k}, with a draft step costing {acceptance.draft_cost:.3f} of a target pass."
        )


def _logged(answers: AnswersSummary) -> Iterator[Block]:
    yield Line("The answers are logged. One token past the end of each is known; later drafts count as rejected.")
    if fit := answers.fit:
        yield Line(
            f"Fit: {fit.likeliest_share:.0%} of their tokens are the target's likeliest. Their surprise is "
            f"{fit.surprise:.2f} nats, and that of its own samples at most {fit.expected_surprise:.2f}."
        )


def _live(live: LiveSummary) -> Iterator[Block]:
    yield Heading("With and without the drafter")
    yield Line(
        f"{live.tokens_per_second:.0f} tokens/s with it and {live.plain_tokens_per_second:.0f} without "
        f"({live.speedup:.2f} times). {live.identical_share:.0%} of outputs are identical, and {live.near_ties} "
        f"part at a near-tie. Replay gives {_number(live.replayed_acceptance_length)}."
    )


def _diagnosis(diagnosis: Diagnosis) -> Iterator[Block]:
    yield Heading("Diagnosis")
    if not diagnosis.overrides:
        yield Line(
            f"None of {diagnosis.readings_tried} readings is clearly better than the drafter's own.", strong=True
        )
        return
    yield Table(("Repair", "Value"), [(name, _shown(value)) for name, value in diagnosis.overrides.items()])
    yield Table(
        ("Acceptance length", "Before", "After"),
        [
            ("All prompts", _number(diagnosis.acceptance_length_before), _number(diagnosis.acceptance_length_after)),
            ("Held-out prompts", _number(diagnosis.held_out_before), _number(diagnosis.held_out_after)),
        ],
    )


def _comparisons(report: Report) -> Iterator[Block]:
    if baseline := report.baseline:
        span = (
            f" (95% interval {baseline.interval[0]:+.1%} to {baseline.interval[1]:+.1%})" if baseline.interval else ""
        )
        yield Heading("Baseline")
        yield Line(
            f"{baseline.outcome.capitalize()}: {baseline.change:+.1%}{span} from {baseline.acceptance_length:.3f}, on "
            f"{baseline.prompts} paired prompts with a tolerance of {baseline.tolerance:.1%}."
        )
    if server := report.server:
        yield Heading("Server")
        rows = [
            ("Reference", _number(server.reference_length)),
            (f"{server.engine} {server.version or ''}", _number(server.acceptance_length)),
        ]
        yield Table(("", "Acceptance length"), rows)
        yield Line(
            f"{server.identical_share:.0%} of its outputs equal the reference's. "
            f"At fault: {server.blame or 'nothing found'}."
        )


def _engine_rows(engines: Sequence[EngineVerdict]) -> Iterator[tuple[str, str, str]]:
    """One for all the releases of an engine that have the same verdict."""
    groups: dict[tuple[str, str], list[EngineVerdict]] = {}
    for each in engines:
        groups.setdefault((each.engine.partition("@")[0], each.verdict), []).append(each)
    for (_, outcome), group in groups.items():
        codes = dict.fromkeys(code for each in group for code in each.codes)
        yield ", ".join(spans([each.engine for each in group])), outcome, " ".join(codes)


def _engines(report: Report) -> Iterator[Block]:
    engines = report.engines or ()
    yield Heading("Engines")
    yield Table(("Engine", "Verdict", "Findings"), list(_engine_rows(engines)))
    if commands := dict.fromkeys(engine.launch for engine in engines if engine.launch):
        yield Heading("Launch")
        yield from map(Command, commands)


def _children(report: Report) -> Iterator[Block]:
    rows = [
        (
            str(place),
            child.name or "",
            _number(length_of(child.acceptance)),
            " to ".join(map(_number, child.acceptance.interval)) if child.acceptance else "-",
            verdict(child),
        )
        for place, child in enumerate(report.reports or (), 1)
    ]
    yield Table(("#", "Drafter", "Acceptance length", "95% interval", "Result"), rows)


def _merged(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Once for all the engines of which it says the same."""
    engines: dict[Finding, list[str]] = {}
    for finding in findings:
        if not (finding.engine and finding.predicate):
            engines[finding] = []
            continue
        consequence = f"It {finding.verdict}." if finding.verdict != Verdict.FINE else finding.consequence
        without_subject = replace(finding, engine=None, message=finding.predicate, consequence=consequence)
        engines.setdefault(without_subject, []).append(finding.engine)
    for finding, names in engines.items():
        yield replace(finding, message=f"{' / '.join(spans(names))} {finding.message}") if names else finding


def _provenance(report: Report) -> Iterator[Block]:
    revisions = {name: part.revision for name, part in (("drafter", report.drafter), ("target", report.target)) if part}
    sections = {
        "Settings": report.settings,
        "Revisions": revisions,
        "Fingerprints": report.fingerprints,
        "Versions": report.versions,
    }
    for title, values in sections.items():
        if stated := [f"{name}={_shown(value)}" for name, value in values.items() if value not in (None, {}, [])]:
            yield Line(f"{title}: {', '.join(stated)}")


def blocks(report: Report) -> Iterator[Block]:
    if report.reports:
        for child in report.reports if report.command == "run" else ():
            yield Heading(f"{child.name}: {verdict(child)}")
            yield from blocks(child)
        yield Heading("Drafters")
        yield from _children(report)
    yield from _drafter(report.drafter, full=report.command == "inspect") if report.drafter else ()
    if report.target:
        yield Line(f"Target: {report.target.name} ({report.target.model_type}, {report.target.layers} layers)")
    if (trace := report.trace) and trace.path:
        action = "Replayed" if trace.reused else "Recorded"
        yield Line(
            f"{action} {trace.path}: {trace.requests} requests, {trace.bytes / 1e6:.0f} MB, k up to {trace.max_k}."
        )
    yield from _logged(report.answers) if report.answers and report.answers.logged else ()
    yield from _conversion(report.conversion) if report.conversion else ()
    yield from _acceptance(report.acceptance) if report.acceptance and not report.reports else ()
    yield from _live(report.live) if report.live else ()
    yield from _diagnosis(report.diagnosis) if report.diagnosis else ()
    yield from _comparisons(report)
    if report.findings and not (report.reports and report.command == "run"):
        yield Heading("Findings")
        yield from _merged(report.findings)
    yield from _engines(report) if report.engines else ()
    yield from map(Line, report.notes)
    if report.settings:
        yield Heading("To reproduce")
    yield from _provenance(report)
