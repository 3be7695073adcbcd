"""Decode with and without the drafter: count the live rounds, time both, and confirm that the outputs agree."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eaglekit.findings import Code, EaglekitError
from eaglekit.measure.counters import Rounds, length_of, summarise
from eaglekit.measure.differences import Difference, difference_findings, first_difference
from eaglekit.measure.live import Speculator
from eaglekit.measure.measurement import LiveSummary, Measurement
from eaglekit.measure.replay import Replayer
from eaglekit.measure.tally import Tally, combined
from eaglekit.models.inference import inference
from eaglekit.models.proposer import Proposer
from eaglekit.progress import Advanced, Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Decoding
from eaglekit.runner.answers import Recording
from eaglekit.runner.prefill import prefill
from eaglekit.runner.requests import Request
from eaglekit.runner.session import Session
from eaglekit.runner.target_model import TargetModel


@dataclass(slots=True)
class Speed:
    tokens: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Comparison:
    """Of one worker's share."""

    tally: Tally = field(default_factory=Tally)  # the live rounds, and a replay of the plain answers
    differences: list[Difference] = field(default_factory=list)
    identical: int = 0
    speculative: Speed = field(default_factory=Speed)
    plain: Speed = field(default_factory=Speed)
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


def _require_rewinding(model: TargetModel, requests: Sequence[Request]) -> None:
    if not all(map(model.can_batch, requests)):
        why = "runs images only through its own cache" if model.rewinds else "keeps a state that cannot rewind"
        message = f"--live cannot run this {model.target.model_type} target, which {why}."
        raise EaglekitError(Code.UNSUPPORTED, message, "Leave out --live: replay needs no rewinding.")


@inference()
def _warm_up(model: TargetModel, request: Request) -> None:
    """The first pass loads kernels and weights, which neither side should pay for."""
    prefill(model, [request], boundaries=(), room=1)
    model.placement.wait()


class Comparer:
    def __init__(self, session: Session, proposer: Proposer, *, decoding: Decoding, max_k: int) -> None:
        model, encoder = session.model, session.encoder
        boundaries = tuple(dict.fromkeys(proposer.drafter.needed_boundaries(model.target)))
        self._session = session
        self._speculator = Speculator(target=model, proposer=proposer, encoder=encoder, decoding=decoding)
        self._generator = session.generator(boundaries, max_k, least_room=self._speculator.room)
        self._replayer = Replayer(
            boundaries=boundaries,
            settings=encoder.settings,
            decoding=decoding,
            max_k=max_k,
            placement=model.placement,
        )
        self._result = Comparison()

    def _compare_batch(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """Nothing is counted until nothing can run out of memory any more: the batch would then be run again."""
        model, encoder, result = self._session.model, self._session.encoder, self._result
        _require_rewinding(model, requests)
        if not result.tally.answers:
            _warm_up(model, requests[0])
        began = time.perf_counter()
        recordings = self._generator.generate(requests, lambda done: advanced(done / 3))
        between = time.perf_counter()
        speculated = self._speculator.run(requests, lambda done: advanced((len(requests) + 2 * done) / 3))
        ended = time.perf_counter()

        tally = self._replayer.replay(self._speculator.proposer, recordings)
        identical = 0
        differences = []
        for request, recording, live in zip(requests, recordings, speculated, strict=True):
            tally.live_rounds.append(Rounds(encoder.answer(request, live.tokens), tuple(live.accepted)))
            if request.key in tally.tokens:
                tally.tokens[request.key] = request.tokens, live.tokens
            if live.tokens == recording.output_ids():
                identical += 1
            elif encoder.settings.greedy:
                differences.append(first_difference(model, request, plain=recording.output_ids(), live=live.tokens))

        result.tally.add(tally)
        result.identical += identical
        result.differences += differences
        result.speculative.tokens += sum(len(live.tokens) for live in speculated)
        result.speculative.seconds += ended - between
        result.plain.tokens += sum(answer.output_tokens + self._generator.lookahead - 1 for answer in tally.answers)
        result.plain.seconds += between - began
        return recordings

    def compare(self, conversations: Sequence[Conversation], progress: Progress) -> Comparison:
        self._session.run(
            conversations,
            self._compare_batch,
            limits=replace(self._generator.limits, refills=0),  # the live loop keeps to one batch, so both sides do
            label="Decoding",
            progress=progress,
        )
        self._result.draft_seconds = self._speculator.draft_seconds
        self._result.verify_seconds = self._speculator.verify_seconds
        return self._result


def _side_by_side(speeds: Sequence[Speed]) -> Speed:
    """Workers' tokens add up, and the slowest sets the time."""
    return Speed(sum(speed.tokens for speed in speeds), max(speed.seconds for speed in speeds))


def _drafting_cost(shares: Sequence[Comparison]) -> float | None:
    verifying = sum(share.verify_seconds for share in shares)
    return sum(share.draft_seconds for share in shares) / verifying if verifying else None


def live_measurement(shares: Sequence[Comparison], depth: int) -> Measurement:
    tally = combined(share.tally for share in shares)
    differences = [difference for share in shares for difference in share.differences]
    near_ties = sum(difference.near_tie for difference in differences)
    speculative = _side_by_side([share.speculative for share in shares])
    plain = _side_by_side([share.plain for share in shares])
    rate = speculative.tokens / speculative.seconds
    plain_rate = plain.tokens / plain.seconds
    summary = LiveSummary(
        seconds=speculative.seconds,
        tokens_per_second=rate,
        plain_tokens_per_second=plain_rate,
        speedup=rate / plain_rate,
        identical_share=sum(share.identical for share in shares) / len(tally.answers),
        near_ties=near_ties,
        differences=len(differences) - near_ties,
        replayed_acceptance_length=length_of(summarise(tally.replayed_rounds(depth), depth)),
    )
    return Measurement(
        tally=tally,
        findings=tuple(difference_findings(differences)),
        live=summary,
        drafting_cost=_drafting_cost(shares),
    )
