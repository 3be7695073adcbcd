"""Why is acceptance low? Pick the best reading on half of the prompts, and confirm it on the other half."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from eaglekit.decode.counters import Acceptance, Counted, acceptance_of, length_of, summarise
from eaglekit.decode.device import Place
from eaglekit.decode.draft_model import Loader
from eaglekit.decode.replay import replay
from eaglekit.decode.trace import Recording, Trace, check_coverage
from eaglekit.diagnosis.evidence import LOW_LENGTH, Evidence, explain_evidence
from eaglekit.diagnosis.guesses import gather_evidence
from eaglekit.diagnosis.likelihood import gain, log_likelihoods, sample
from eaglekit.diagnosis.readings import Reading, Readings
from eaglekit.diagnosis.search import Search
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.layouts.read import Trained
from eaglekit.progress import Progress
from eaglekit.recipe.options import Decoding, Overrides
from eaglekit.rules.drafter import spread_taps

_LEAST_CONFIRMED_GAIN = 0.015  # nats for each token, and three standard errors, on the held-out prompts
_LEAST_SLOTS = 32


@dataclass(frozen=True, slots=True)
class Outcome:
    changes: Reading  # empty for a drafter that is best left alone
    overrides: Overrides
    before: Acceptance | None  # None where the files' own reading cannot run
    after: Acceptance | None
    held_out_before: float | None
    held_out_after: float | None
    likelihood_gain: float | None
    readings_tried: int
    evidence: Evidence
    findings: tuple[Finding, ...]


def _starting_point(trained: Trained, trace: Trace, static: Sequence[Finding]) -> Reading:
    """The least change after which the drafter runs at all."""
    codes = {finding.code for finding in static}
    start: dict[str, object] = {}
    if Code.TAPS_INVALID in codes:
        held = [boundary for boundary in trace.boundaries if boundary >= 0]
        spread = spread_taps(trained.drafter.tap_count, trace.target.layers)
        start["taps"] = spread if trace.lacking(spread) == [] else tuple(held[: len(spread)]) or spread
    return start | ({"head": "target"} if Code.HEAD_MISSING in codes else {})


def _halves(trace: Trace) -> list[list[Recording]]:
    halves = [[r for r in trace.recordings if r.answer.conversation % 2 == half] for half in (0, 1)]
    if min(sum(recording.answer.output_tokens - 1 for recording in half) for half in halves) < _LEAST_SLOTS:
        message = "There are too few prompts or tokens to pick a reading on some and confirm it on others."
        raise EaglekitError(Code.UNDECIDED, message, "Use at least 16 prompts of 64 new tokens.")
    return halves


def _measure(search: Search, reading: Reading, trace: Trace, decoding: Decoding) -> tuple[Acceptance | None, float]:
    """Acceptance on all the prompts, and its length on the held-out ones."""
    max_k = _longest_chain(decoding, trace)
    runs = replay(search.model(reading), trace.recordings, trace.boundaries, trace.identity.settings, decoding, max_k)
    counted = Counted([recording.answer for recording in trace.recordings], runs)
    rounds = [request for request in counted.rounds(decoding.depth) if request.answer.conversation % 2]
    held_out = summarise(rounds, decoding.depth, decoding.depth)
    return acceptance_of(counted, decoding, max_k, None), length_of(held_out) or 1.0


def _longest_chain(decoding: Decoding, trace: Trace) -> int:
    """Longer chains than k are replayed only when they are asked about."""
    return decoding.lookahead(decoding.depth if decoding.draft_cost is None else trace.max_k)


def _helps(before: Acceptance | None, after: Acceptance | None) -> bool:
    """A reading that only makes a broken drafter less sure of itself is likelier, but no repair."""
    was, now = length_of(before) or 1.0, length_of(after) or 1.0
    return now > was * (1.005 if now >= LOW_LENGTH else 1.05)


def diagnose_drafter(
    trained: Trained,
    given: Overrides,
    static: Sequence[Finding],
    trace: Trace,
    decoding: Decoding,
    place: Place,
    progress: Progress,
) -> Outcome:
    readings, start = Readings(trained, trace.target, given, trace.boundaries), _starting_point(trained, trace, static)
    check_coverage(trace, readings.drafter(start).boundaries, _longest_chain(decoding, trace))
    picking, confirming = _halves(trace)
    slots = sum(recording.answer.output_tokens - 1 for recording in picking)
    sizes = (min(192, max(96, slots // 8)), *([768] if slots > 1536 else []), 2560)
    samples = [sample(picking, size, trace.boundaries, place) for size in sizes]
    held_out = sample(confirming, sizes[-1], trace.boundaries, place)
    search = Search(readings, Loader(trace.target, place), samples, min(2, trace.max_k), progress)

    required = {**start, **readings.without_missing_norms()}
    best = search.race(readings.map_coordinate(), required)
    evidence = gather_evidence(search.model(best), samples[-1], held_out)
    # The target's head would hide a stale map without restoring the drafter.
    best = search.climb(list(readings.coordinates(keep_head=evidence.stale_map)), best)
    picked = replace(trace, recordings=tuple(picking))
    best = search.settled(search.polished(best), lambda r: length_of(_measure(search, r, picked, decoding)[0]) or 1.0)
    best = search.pruned(best, required)
    before, held_before = _measure(search, start, trace, decoding)
    after, held_after, gained = before, held_before, None
    if best != start:
        gained, error = gain(*(log_likelihoods(search.model(r), held_out, search.steps) for r in (best, start)))
        repaired, held_repaired = _measure(search, best, trace, decoding)
        if gained > max(_LEAST_CONFIRMED_GAIN, 3 * error) and _helps(before, repaired):
            after, held_after = repaired, held_repaired
            evidence = gather_evidence(search.model(best), samples[-1], held_out)
        else:
            best, gained = start, None
    findings = tuple(explain_evidence(evidence, after.acceptance_length if after else 1.0))
    return Outcome(
        changes=best,
        overrides=readings.overrides(best),
        before=None if start else before,
        after=after,
        held_out_before=None if start else held_before,
        held_out_after=held_after,
        likelihood_gain=gained,
        readings_tried=len(search.tried),
        evidence=evidence,
        findings=findings,
    )
