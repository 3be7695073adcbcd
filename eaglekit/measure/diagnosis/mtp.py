"""Why is an MTP head's acceptance low? Its files have one reading, but it may have been trained by other maths."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache

from eaglekit.drafters.checks.noise import is_noise
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.proposer import Proposer
from eaglekit.engines.catalogue import RELEASES, spans
from eaglekit.engines.mtp.maths import served_maths
from eaglekit.findings import Code, Finding, listing
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.diagnosis.evidence import Cause, Outcome, explain_evidence, likeliest_cause
from eaglekit.measure.diagnosis.halves import MOST_SLOTS, confirmed_gain, halves, trial
from eaglekit.measure.diagnosis.likelihood import gather_evidence, log_likelihoods, sample_slots
from eaglekit.measure.heads import spec_of
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.options import BUILT_IN, Overrides
from eaglekit.progress import Progress
from eaglekit.recording.source import TraceSource
from eaglekit.target.mtp.model import head_layer_ids
from eaglekit.trace.records import Trace

_OPEN_FLAGS = ("normed_input", "state_first", "zero_first", "last_norm", "normed_feedback")
_LEAST_GAIN = 0.01  # nats for each token, that a change must earn on the prompts that pick it
_PICKING_SLOTS = 768


def _neighbours(maths: Maths, head: Head, trace: Trace, k: int) -> Iterator[Maths]:
    """With one flag flipped, and as any release runs it."""
    flipped = [replace(maths, **{flag: not getattr(maths, flag)}) for flag in _OPEN_FLAGS]
    for other in (*flipped, *(served_maths(release, head, k) for release in RELEASES)):
        if other and not trace.lacking(head_layer_ids(trace.target, other)):
            yield other


def _random_weights(head: Head) -> tuple[str, ...]:
    stored = fold_quantized(head.stored(), head.model.quantization)
    return tuple(name for start in head.parts(0).projections if is_noise(stored[name := f"{start}weight"]))


def _other_maths(candidate: Candidate, best: Maths, before: float, after: float) -> Finding:
    assert candidate.head
    assert candidate.head.maths
    own, deployment = asdict(candidate.head.maths), candidate.deployment
    changes = ", ".join(f"{flag}={str(is_on).lower()}" for flag, is_on in asdict(best).items() if is_on != own[flag])
    alike = [each.name for each in RELEASES if served_maths(each, candidate.head.named, deployment.k) == best]
    message = (
        f"The head was trained otherwise than {deployment.release.name} runs it. "
        f"With {changes}, acceptance length rises from {before:.3f} to {after:.3f}."
    )
    fix = f"Serve it with {listing(spans(alike))}." if alike else "No release runs it so. Train it as the engine does."
    return Finding(Code.BETTER_READING, message, fix=fix)


def diagnose_mtp(candidate: Candidate, trace: Trace, source: TraceSource, progress: Progress) -> Outcome:
    """Gemma 4's assistant has only one way to run, so only the evidence is gathered."""
    head, deployment, placement = candidate.head, candidate.deployment, source.replay_placement
    assert candidate.spec
    trace.require(candidate.spec.layer_ids, deployment.max_k)
    replayer, steps = replayer_for(trace, deployment, source), min(2, deployment.max_k)
    first_half, second_half = halves(trace)
    picking = sample_slots(first_half, _PICKING_SLOTS, layer_ids=trace.layer_ids, placement=placement)
    held_out = sample_slots(second_half, MOST_SLOTS, layer_ids=trace.layer_ids, placement=placement)
    held_out_keys = {recording.answer.key for recording in second_half}

    def load(maths: Maths | None) -> Proposer:
        spec = spec_of(head.named, maths, deployment, source) if head and maths else candidate.spec
        return spec.load(placement)  # type: ignore[union-attr]

    @cache
    def score(maths: Maths) -> float:
        progress("Trying other maths", score.cache_info().currsize, score.cache_info().currsize + len(_OPEN_FLAGS))
        return float(log_likelihoods(load(maths), picking, steps).mean())

    best = start = head.maths if head else None
    while head and best:
        rival = max(_neighbours(best, head.named, trace, deployment.k), key=score)
        if score(rival) < score(best) + _LEAST_GAIN:
            break
        best = rival

    model = load(start)
    before = after = trial(replayer, model, trace.recordings, held_out_keys)
    better = model if best == start else load(best)
    likelihood_gain = None if best == start else confirmed_gain(better, model, held_out, steps)
    if likelihood_gain and (other := trial(replayer, better, trace.recordings, held_out_keys)).improves_on(before):
        model, after = better, other
    evidence = gather_evidence(model, picking, held_out, _random_weights(head.named) if head else ())
    evidence = replace(evidence, is_everyday_text=trace.details.get("prompts") == BUILT_IN)
    misread = [_other_maths(candidate, best, before.length, after.length)] if best and after is not before else []
    return Outcome(
        cause=Cause.MISREAD if misread else likeliest_cause(evidence, after.length),
        is_repair=False,
        overrides=Overrides(),
        before=before.acceptance,
        after=after.acceptance,
        held_out_before=before.held_out_length,
        held_out_after=after.held_out_length,
        likelihood_gain=likelihood_gain if misread else None,
        hypotheses_tried=max(1, score.cache_info().currsize),
        evidence=evidence,
        findings=(*misread, *explain_evidence(evidence, after.length)),
    )
