"""One drafter's way through `validate`: which reading to measure, and the report of what was counted."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from eaglekit.api.static import open_drafter
from eaglekit.api.summaries import (
    Model,
    as_argument,
    drafter_fingerprint,
    drafter_summary,
    engine_verdicts,
    served_name,
)
from eaglekit.api.traces import Ask
from eaglekit.decode.comparison import Comparison
from eaglekit.decode.counters import Acceptance, Counted, length_of
from eaglekit.decode.device import Place
from eaglekit.decode.settings import Identity
from eaglekit.drafter import Drafter
from eaglekit.engines.reading import Deployment, Profile, Verdict
from eaglekit.findings import Code, Finding, Severity, listing
from eaglekit.gate.baseline import Baseline, baseline_finding, compare_pairs, pairs_of
from eaglekit.gate.floors import check_floors
from eaglekit.layouts.read import Trained
from eaglekit.recipe.options import Decoding, Gates, Overrides
from eaglekit.report.record import LiveSummary, Report, Sample
from eaglekit.rules.drafter import unmeasurable
from eaglekit.rules.engine import no_engine, read_as, survey
from eaglekit.target import Target


@dataclass(frozen=True, slots=True)
class Candidate:
    report: Report  # of the static checks
    trained: Trained | None = None
    measured: Drafter | None = None  # the reading to run, if there is one


@dataclass(frozen=True, slots=True)
class EngineChoice:
    measured: Sequence[Profile] = ()  # the worst of these readings is run; with none, the drafter as trained
    also_required: Sequence[Profile] = ()
    if_unserved: Severity | None = "warning"  # with no engine chosen: how grave it is that none would serve the files


def open_candidate(draft: Model, overrides: Overrides, target: Target, engines: EngineChoice, ask: Ask) -> Candidate:
    trained, findings = open_drafter(draft, overrides, target, download=True)
    deployment = Deployment(trained.drafter, target, ask.serving)
    profiles = (*engines.measured, *engines.also_required)
    readings = [read_as(profile, trained.checkpoint, deployment, general=findings) for profile in profiles]
    fatal = {finding.code for finding in unmeasurable(findings)}
    measured = None if fatal else trained.drafter
    if readings and not fatal & {Code.WRONG_TARGET, Code.NOT_FINITE, Code.TENSOR_SHAPE}:
        chosen = readings[: len(engines.measured)]
        measured = max(chosen, key=lambda reading: list(Verdict).index(reading.verdict)).drafter
        findings += [finding for reading in readings for finding in reading.findings]
    elif not fatal and engines.if_unserved:
        readings = survey(trained.checkpoint, deployment, findings)
        findings += no_engine(readings, engines.if_unserved)
    paths = as_argument(target.name), served_name(trained.checkpoint.source, draft)
    report = Report(
        command="validate",
        name=str(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft),
        engines=engine_verdicts(readings, deployment, *paths, ask.decoding.depth) or None,
        fingerprints={"drafter": drafter_fingerprint(trained)},
    )
    return Candidate(report, trained, measured)


def report_settings(identity: Identity, decoding: Decoding, place: Place, **others: object) -> dict[str, Any]:
    """In JSON's terms, so that a stored report compares equal."""
    drafting = {
        "k": decoding.depth,
        "tree": decoding.tree and asdict(decoding.tree),
        "sample_drafts": decoding.sample_drafts,
    }
    values = drafting | asdict(identity.settings) | {"prompt_count": len(identity.prompts), "device": place.device.type}
    plain: dict[str, Any] = json.loads(json.dumps(values | others, default=str))
    return plain


def samples_of(counted: Counted, depth: int) -> tuple[Sample, ...]:
    return tuple(
        Sample(
            request.answer.question,
            request.answer.pieces,
            ("t" + "".join("a" * count + ("t" if count == depth else "r") for count in request.accepted))[
                : len(request.answer.pieces)
            ],
        )
        for request in sorted(counted.live or counted.rounds(depth), key=lambda r: r.answer.key)
        if request.answer.question is not None
    )


def gated(report: Report, gates: Gates, baseline: Baseline | None) -> Report:
    findings, comparison = list(check_floors(report.acceptance, gates)), None
    if baseline and report.acceptance:
        comparison = compare_pairs(baseline.pairs, pairs_of(report.acceptance), gates.tolerance)
        comparison = replace(comparison, position_rates=baseline.position_rates, by_context=baseline.by_context)
        findings += filter(None, [baseline_finding(comparison)])
    return replace(report, findings=(*report.findings, *findings), baseline=comparison)


def live_summary(shares: Sequence[Comparison], replayed: Acceptance | None) -> tuple[LiveSummary, list[Finding]]:
    """Workers run side by side, so their tokens add up and the slowest sets the time."""
    seconds, plain_seconds = max(share.seconds for share in shares), max(share.plain_seconds for share in shares)
    speed, plain_speed = sum(s.tokens for s in shares) / seconds, sum(s.plain_tokens for s in shares) / plain_seconds
    differences = [difference for share in shares for difference in share.differences]
    findings = []
    for near, what in (
        (False, "beyond a near-tie in the logits"),
        (True, "at a near-tie in the logits, which rounding decides"),
    ):
        if alike := [difference for difference in differences if difference.near_tie == near]:
            places = listing(f"prompt {d.conversation + 1} at token {d.position + 1} (gap {d.gap:.2g})" for d in alike)
            message = f"Speculative and plain decoding part {what}: {places}."
            findings.append(Finding(Code.OUTPUT_DIFFERS, message, "warning" if near else "error"))
    ties = sum(difference.near_tie for difference in differences)
    identical = sum(share.identical for share in shares) / sum(len(share.rounds) for share in shares)
    length = length_of(replayed)
    return LiveSummary(
        seconds, speed, plain_speed, speed / plain_speed, identical, ties, len(differences) - ties, length
    ), findings
