"""The sentences and tables that state a report's result, and what it is about."""

from collections.abc import Iterable, Iterator, Sequence

from eaglekit.drafters.alternatives import Lookup, Standalone
from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.mtp.assistant import Assistant
from eaglekit.engines.catalogue import spans
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Code, Finding, errors
from eaglekit.measure.answers import AnswersSummary
from eaglekit.measure.diagnosis.evidence import Cause
from eaglekit.measure.metrics import Acceptance
from eaglekit.measure.tally import LiveSummary, Stopping
from eaglekit.options import BUILT_IN
from eaglekit.report.formats.blocks import Block, Command, Line, Table, change_text, number
from eaglekit.report.formats.children import comparison_lines
from eaglekit.report.formats.speed import chain_table, lookup_line, speed_lines
from eaglekit.report.record import ConversionSummary, Diagnosis, DrafterSummary, EngineVerdict, NextStep, Report
from eaglekit.sampling import described

_OF_SPEED = (Code.SLOWER, Code.BELOW_FLOOR)  # beside any other error, a speed-up would mislead
_TITLES = {each.name: each.title for each in (Lookup, Standalone, Assistant)}
_STOPPED = {
    "decided": "every gate is decided",
    "precise": "the interval is narrow enough",
    "repeats": "further ones only repeat them",
}
_CAUSES = {
    Cause.MISREAD: "the files do not say how the drafter was trained",
    Cause.STALE_MAP: "the token map, d2t, is not the one that it was trained with",
    Cause.UNTRAINED: "the weights were never trained",
    Cause.OTHER_TARGET: "the drafter was trained for another target",
    Cause.UNFAMILIAR_TEXT: "this text is unfamiliar to the drafter",
    Cause.WEAK: "too little training, or a target that has changed since",
}


def length_line(report: Report, acceptance: Acceptance) -> Line:
    low, high = acceptance.interval
    tree = report.settings.get("tree")
    setting = f"tree {','.join(map(str, tree.values()))}" if tree else f"k={acceptance.k}"
    return Line(
        f"Acceptance length {acceptance.acceptance_length:.3f} (95% interval {low:.3f} to {high:.3f}), {setting}, "
        f"{len(acceptance.requests)} requests.",
        strong=True,
    )


def stopping_line(stopping: Stopping) -> Line:
    if stopping.reason == "exhausted":
        return Line(f"It did not stop early: all {stopping.available} prompts were used.")
    return Line(f"Stopped after {stopping.prompts} of {stopping.available} prompts: {_STOPPED[stopping.reason]}.")


def sampling_line(report: Report) -> Line:
    settings = report.settings
    text = f"Sampling: {described(settings)}"
    if "request_settings" in report.fingerprints:
        text += ", except where a record states its own"
    if settings.get("request_settings") and settings.get("prompts") != BUILT_IN:
        text += ", as stored, whatever the records state"
    asides = {
        "as_sglang": "as SGLang applies it",
        "sample_drafts": "sampled drafts",
        "kv_cache_dtype": f"KV cache in {settings.get('kv_cache_dtype')}",
    }
    said = [text, *(words for name, words in asides.items() if settings.get(name))]
    if settings.get("features") == "int8":
        said.append("from int8 features")
    return Line("; ".join(said) + ".")


def _sampling_of_targets(report: Report) -> Iterator[Line]:
    lines = {child.name: sampling_line(child) for child in report.reports or () if child.acceptance}
    if len(set(lines.values())) == 1:
        yield next(iter(lines.values()))
    else:
        yield from (Line(f"On {name}. {line.text}") for name, line in lines.items())


def passes_line(acceptance: Acceptance) -> Line:
    left_out = acceptance.passes - acceptance.drafts
    return Line(f"With the {left_out} passes that had no draft, a pass gives {acceptance.tokens_per_pass:.3f} tokens.")


def rates_line(acceptance: Acceptance) -> Line:
    return Line(f"Drafts accepted, by position: {', '.join(f'{rate:.0%}' for rate in acceptance.position_rates)}.")


def position_table(acceptance: Acceptance) -> Table:
    columns = zip(
        acceptance.accepted_per_position, acceptance.position_rates, acceptance.conditional_rates, strict=True
    )
    rows = [
        (str(position), str(count), f"{rate:.1%}", number(if_reached, ".1%"))
        for position, (count, rate, if_reached) in enumerate(columns, 1)
    ]
    return Table(("Position", "Accepted", "Of all drafts", "If reached"), rows)


def acceptance_details(acceptance: Acceptance) -> Iterator[Block]:
    yield Line(f"The length is 1 + {acceptance.accepted} accepted tokens / {acceptance.drafts} drafts.")
    if acceptance.draft_cost is not None:
        yield Line(f"A draft step is taken to cost {acceptance.draft_cost:.3f} of a pass of the target.")
    yield position_table(acceptance)
    yield from chain_table(acceptance)
    groups = {"Category": acceptance.by_category, "Context": acceptance.by_context, "Images": acceptance.by_images}
    for title, group in groups.items():
        if len(group) > 1:
            rows = [(name, str(counts.drafts), number(counts.acceptance_length)) for name, counts in group.items()]
            yield Table((title, "Drafts", "Acceptance length"), rows)


def logged_lines(answers: AnswersSummary) -> Iterator[Block]:
    yield Line("The answers are logged. One token past the end of each is known; later drafts count as rejected.")
    if fit := answers.fit:
        yield Line(
            f"Likelihood check: {fit.likeliest_share:.0%} of their tokens are the target's likeliest. Their negative "
            f"log-likelihood is {fit.surprise:.2f} nats, and that of its own samples at "
            f"most {fit.expected_surprise:.2f}."
        )


def live_line(live: LiveSummary) -> Line:
    speeds = "It is not timed, since this target reads each request again in every round. "
    if live.tokens_per_second:
        speeds = (
            f"{live.tokens_per_second:.0f} tokens/s with the drafter and {live.plain_tokens_per_second:.0f} without, "
            f"in batches of {live.batch_size}. "
        )
    return Line(
        f"{speeds}"
        f"{live.identical_share:.0%} of outputs are identical, and {live.near_ties} part at a near-tie. "
        f"Replay gives {number(live.replayed_acceptance_length)}."
    )


def gate_lines(report: Report) -> Iterator[Line]:
    """Against a baseline, and against a server."""
    if baseline := report.baseline:
        yield Line(
            f"Baseline {baseline.outcome}: {change_text(baseline.change, baseline.interval)} from "
            f"{baseline.acceptance_length:.3f}, on {baseline.prompts} paired prompts with a tolerance of "
            f"{baseline.tolerance:.1%}."
        )
    if server := report.server:
        engine = " ".join(filter(None, (server.engine, server.version)))
        yield Line(
            f"The server ({engine}) gives {number(server.acceptance_length)}, and the reference "
            f"{number(server.reference_length)}. {server.identical_share:.0%} of their outputs are equal. "
            f"At fault: {server.blame or ('nothing found' if report.passed else 'unknown')}."
        )


def verdict(report: Report) -> str:
    return ("passed", "failed", "could not run or decide")[report.exit_code]


def method_title(drafter: DrafterSummary) -> str:
    return (
        METHODS[drafter.method].title
        if drafter.method in METHODS
        else _TITLES.get(drafter.method, drafter.kind.upper())
    )


def served_by(engines: Sequence[EngineVerdict] | None) -> list[str]:
    return spans([each.engine for each in engines or () if each.verdict == Verdict.FINE])


def _diagnosis_line(diagnosis: Diagnosis, findings: Iterable[Finding]) -> Line:
    if diagnosis.cause:
        return Line(f"Most likely cause: {_CAUSES[diagnosis.cause]}.", strong=True)
    if any(finding.code is Code.UNDECIDED for finding in errors(findings)):
        return Line("No cause is named: the prompts are too few to tell.", strong=True)
    return Line(f"No fault found: none of {diagnosis.readings_tried} readings is clearly better than its own.", True)


def _conversion_lines(conversion: ConversionSummary) -> Iterator[Line]:
    places = " and ".join(filter(None, dict.fromkeys((conversion.output, conversion.target_out))))
    yield Line(f"Wrote {places}." if conversion.written else "Nothing was written.", strong=True)
    if conversion.acceptance_length_after is not None:
        before, after = map(number, (conversion.acceptance_length_before, conversion.acceptance_length_after))
        yield Line(f"Acceptance length: {before} before, {after} after.", strong=True)


def _result_lines(report: Report) -> Iterator[Line]:
    if report.diagnosis:
        yield _diagnosis_line(report.diagnosis, report.findings)
    if report.conversion:
        yield from _conversion_lines(report.conversion)
    if report.forecast:
        yield Line("Nothing was written.", strong=True)
        yield from map(Line, report.forecast.sentences())
    if (trace := report.trace) and report.command == "record":
        action = "Kept" if trace.reused else "Recorded"
        size = f"{trace.requests} requests, {trace.bytes / 1e6:.0f} MB, k up to {trace.max_k}"
        yield Line(f"{action} {trace.path}: {size}.", strong=True)
    if report.comparison:
        yield from comparison_lines(report, report.comparison)
    if report.comparison and report.comparison.of == "targets":
        for child in report.reports or ():
            if child.stopping:
                yield Line(f"On {child.name}. {stopping_line(child.stopping).text}")
        yield from _sampling_of_targets(report)
        return
    if report.acceptance:
        yield length_line(report, report.acceptance)
    if report.stopping:
        yield stopping_line(report.stopping)
    if report.acceptance or (report.trace and report.command == "record"):
        yield sampling_line(report)
    if report.acceptance and report.acceptance.passes != report.acceptance.drafts:
        yield passes_line(report.acceptance)
    is_of_speed = (
        report.passed or not report.acceptance or all(each.code in _OF_SPEED for each in errors(report.findings))
    )
    if is_of_speed and not report.diagnosis:
        yield from speed_lines(report)
    yield from lookup_line(report)
    if report.live:
        yield live_line(report.live)
    yield from gate_lines(report)


def results_around(report: Report, failures: Iterable[Finding]) -> list[Block]:
    """A diagnosis begins with its cause, and any other failure with its errors."""
    results = list(_result_lines(report))
    leading = 1 if report.diagnosis else 0
    return [*results[:leading], *failures, *results[leading:]]


def subject_lines(report: Report) -> Iterator[Line]:
    """What the children of a comparison differ in is in its table."""
    varying = report.comparison.of if report.comparison else None
    if (drafter := report.drafter) and varying not in ("drafters", "checkpoints"):
        layout = f", {drafter.layout} layout" if drafter.layout else ""
        yield Line(f"Drafter: {drafter.name} ({method_title(drafter)}{layout})")
    if drafter and drafter.target:
        yield Line(f"Made for: {drafter.target}")
    if (target := report.target) and varying != "targets":
        yield Line(f"Target: {target.name} ({target.model_type}, {target.layers} layers)")


def engine_table(engines: Sequence[EngineVerdict]) -> Table:
    """One row for all the releases of an engine that have the same verdict."""
    groups: dict[tuple[str, str], list[EngineVerdict]] = {}
    for each in engines:
        groups.setdefault((each.engine.partition("@")[0], each.verdict), []).append(each)
    rows = []
    for (_, outcome), group in groups.items():
        codes = dict.fromkeys(code for each in group for code in each.codes)
        rows.append((", ".join(spans([each.engine for each in group])), outcome, " ".join(codes)))
    return Table(("Engine", "Verdict", "Findings"), rows)


def step_blocks(steps: Sequence[NextStep]) -> Iterator[Block]:
    for index, step in enumerate(steps):
        yield Line(f"{'Or' if index else 'Next'}, {step.purpose}:")
        yield Command(step.command)
