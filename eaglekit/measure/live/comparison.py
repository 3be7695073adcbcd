"""Decode with and without the drafter: count the live rounds, time both, and confirm that the outputs agree."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from eaglekit.drafters.alternatives import Lookup, lookup_for
from eaglekit.drafters.proposer import Proposer
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.measure.live.rereading import reread
from eaglekit.measure.live.speculator import Speculator
from eaglekit.measure.metrics import Rounds, length_of, summarise
from eaglekit.measure.replay.replayer import Replayer, counted_grammars
from eaglekit.measure.tally import LiveSummary, Measurement, Tally, combined
from eaglekit.nn.device import inference
from eaglekit.nn.overhead import Overhead
from eaglekit.nn.penalties import adjusted
from eaglekit.progress import Advanced, Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recording.local import LocalTarget
from eaglekit.target.check.sample import Differs, SelfCheck
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.prefill import prefill
from eaglekit.target.model import TargetModel
from eaglekit.target.session import Session
from eaglekit.trace.records import Recording

T = TypeVar("T")

# How far rounding can move two logits, as a share of the largest. Rounded activations turn the last bit of a sum
# into a whole step of their grid.
_NEAR_TIE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_NEAR_TIE_ROUNDED = 1e-1


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """The first output position at which the two chose different tokens."""

    conversation: int
    position: int
    gap: float  # between their logits
    near_tie: bool

    def __str__(self) -> str:
        return f"prompt {self.conversation + 1} at token {self.position + 1} (gap {self.gap:.2g})"


def _states_after(model: TargetModel, request: Request, output: Sequence[int]) -> Tensor:
    if not model.has_static_cache:
        return reread(model, [*request.tokens, *output], ())[0]
    start = prefill(model, [request], layer_ids=(), room=len(output) + 1)
    if not output:
        return start.states
    kv_slots = model.placement.arange(len(output)) + len(request.tokens)
    segments = start.caches.causal(kv_slots[None], [len(request.tokens) + len(output)])
    return model.forward(model.placement.integers(output), kv_slots + start.shifts, segments=segments, layer_ids=())[0]


def _logits_after(model: TargetModel, request: Request, output: Sequence[int]) -> Tensor:
    return adjusted(model.logits(_states_after(model, request, output)[-1:]), [request.sampler], [output])[0].float()


def _tolerance(model: TargetModel) -> float:
    quantization = model.target.quantization
    if quantization and quantization.rounds_activations:
        return _NEAR_TIE_ROUNDED
    return _NEAR_TIE[model.placement.dtype]


@inference()
def first_difference(model: TargetModel, request: Request, *, plain: Sequence[int], live: Sequence[int]) -> Difference:
    conversation = request.conversation.index
    shared_length = min(len(plain), len(live))
    position = next((index for index in range(shared_length) if plain[index] != live[index]), None)
    if position is None:  # one ended early
        return Difference(conversation=conversation, position=shared_length, gap=0.0, near_tie=False)
    logits = _logits_after(model, request, plain[:position])
    gap = float(logits.max() - min(logits[plain[position]], logits[live[position]]))
    near_tie = gap <= _tolerance(model) * float(logits.nan_to_num(neginf=0).abs().max())
    return Difference(conversation=conversation, position=position, gap=gap, near_tie=near_tie)


def difference_findings(differences: Sequence[Difference]) -> list[Finding]:
    findings = []
    if real := listing(difference for difference in differences if not difference.near_tie):
        message = f"Speculative and plain decoding part beyond a near-tie in the logits: {real}."
        findings.append(Finding(Code.OUTPUT_DIFFERS, message))
    if ties := listing(difference for difference in differences if difference.near_tie):
        message = f"Speculative and plain decoding part at a near-tie in the logits, which rounding decides: {ties}."
        findings.append(Finding(Code.OUTPUT_DIFFERS, message, "warning"))
    return findings


@dataclass(slots=True)
class Speed:
    tokens: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Comparison:
    """Of one worker's share."""

    tally: Tally = field(default_factory=Tally)  # the live rounds, and a replay of the plain answers
    lookup: Tally = field(default_factory=Tally)  # of n-gram lookup on those
    differences: list[Difference] = field(default_factory=list)
    of_self_check: Sequence[Finding] = ()
    identical: int = 0
    batch_size: int = 0
    speculative: Speed = field(default_factory=Speed)
    plain: Speed = field(default_factory=Speed)
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    is_timed: bool = True


def _require_live(model: TargetModel, requests: Sequence[Request], deployment: Deployment) -> None:
    on_its_own = [request for request in requests if not model.can_batch(request)]
    if on_its_own and (deployment.tree or any(request.images for request in on_its_own)):
        what = "a tree" if deployment.tree else "images"
        message = f"--live cannot run {what} on this {model.target.model_type} target, whose own cache cannot rewind."
        raise EaglekitError(Code.UNSUPPORTED, message, "Leave out --live: replay needs no rewinding.")


def _shortened(request: Request) -> Request:
    """To its first token and one step."""
    return replace(request, sampler=replace(request.sampler, sampling=replace(request.sampling, max_new_tokens=2)))


def _timed(decode: Callable[[], T], overhead: Overhead) -> tuple[T, float]:
    began, earlier = time.perf_counter(), overhead.seconds
    answers = decode()
    return answers, time.perf_counter() - began - (overhead.seconds - earlier)


class Comparer:
    def __init__(
        self, source: LocalTarget, session: Session, proposer: Proposer | Lookup, deployment: Deployment
    ) -> None:
        model, encoder = session.model, session.encoder
        new_tokens = encoder.most_new_tokens(source.conversations)
        self._session = session
        self._speculator = Speculator(
            target=model, proposer=proposer, encoder=encoder, deployment=deployment, new_tokens=new_tokens
        )
        layer_ids = tuple(dict.fromkeys(self._speculator.layer_ids))
        self._lookup = lookup_for(source.options.decoding)
        generator = session.generator(layer_ids, deployment.max_k, new_tokens, least_room=self._speculator.room)
        self._generator = replace(generator, may_page=False)  # on the same kind of cache as the speculator
        self._replayer = Replayer(
            layer_ids=layer_ids,
            identity=source.identity,
            grammar_of=counted_grammars(source, deployment),
            deployment=deployment,
            placement=model.placement,
        )
        self._check = SelfCheck(model, layer_ids)
        self._result = Comparison(is_timed=model.has_static_cache)

    def _warm_up(self, requests: Sequence[Request]) -> None:
        """A first pass loads weights, and on a GPU the kernels and the memory for its shapes. Neither side pays."""
        short = list(map(_shortened, requests[:1] if self._session.model.placement.on_cpu else requests))
        replace(self._generator, lookahead=1).generate(short, lambda _: None)
        replace(self._speculator).run(short, lambda _: None)  # a copy, whose rounds are left out of the drafting cost

    def _compare_batch(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """Nothing is counted until nothing can run out of memory any more: the batch would then be run again."""
        model, encoder, result = self._session.model, self._session.encoder, self._result
        _require_live(model, requests, self._speculator.deployment)
        if result.is_timed and not result.tally.answers:
            self._warm_up(requests)
        plain = partial(self._generator.generate, requests, lambda done: advanced(done / 3))
        speculative = partial(self._speculator.run, requests, lambda done: advanced((len(requests) + 2 * done) / 3))
        recordings, plain_seconds = _timed(plain, self._generator.overhead)
        speculated, speculative_seconds = _timed(speculative, self._speculator.overhead)

        try:
            self._check.check_generated(requests, recordings)
        except Differs as error:  # the plain path has no rounds to time
            raise Differs(error.finding.message, "Leave out --live: a recording falls back to that pass.") from error
        tally = self._replayer.replay(self._speculator.proposer, recordings)
        identical = 0
        differences = []
        for request, recording, live in zip(requests, recordings, speculated, strict=True):
            drafted = tuple(live.drafted) if any(request.key in offers for offers in tally.offers.values()) else None
            answer = encoder.answer(request, live.tokens)
            tally.live_rounds.append(Rounds(answer, tuple(live.accepted), None, drafted, tally.skips_empty))
            if request.key in tally.tokens:
                tally.tokens[request.key] = request.tokens, live.tokens
            if live.tokens == recording.output_ids():
                identical += 1
            elif request.sampling.greedy:
                differences.append(first_difference(model, request, plain=recording.output_ids(), live=live.tokens))

        result.tally.add(tally)
        result.lookup.add(self._replayer.look_up(self._lookup, recordings))
        result.identical += identical
        result.batch_size = max(result.batch_size, len(requests))
        result.differences += differences
        result.speculative.tokens += sum(len(live.tokens) for live in speculated)
        result.speculative.seconds += speculative_seconds
        result.plain.tokens += sum(answer.output_tokens + self._generator.lookahead - 1 for answer in tally.answers)
        result.plain.seconds += plain_seconds
        return recordings

    def compare(self, conversations: Sequence[Conversation], progress: Progress) -> Comparison:
        # The live loop keeps to one batch, so both sides do.
        one_batch = self._generator.limits.for_verifying(self._speculator.room - self._speculator.new_tokens)
        self._session.run(
            conversations,
            self._compare_batch,
            limits=one_batch,
            check=self._check,
            label="Decoding",
            progress=progress,
        )
        self._result.of_self_check = self._check.findings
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
    rate = speculative.tokens / speculative.seconds if shares[0].is_timed else None
    plain_rate = plain.tokens / plain.seconds
    summary = LiveSummary(
        seconds=speculative.seconds,
        tokens_per_second=rate,
        plain_tokens_per_second=plain_rate,
        speedup=rate and rate / plain_rate,
        identical_share=sum(share.identical for share in shares) / len(tally.answers),
        near_ties=near_ties,
        differences=len(differences) - near_ties,
        replayed_acceptance_length=length_of(summarise(tally.replayed_rounds(depth), depth)),
        batch_size=max(share.batch_size for share in shares),
    )
    return Measurement(
        tally=tally,
        findings=(*difference_findings(differences), *(each for share in shares for each in share.of_self_check)),
        live=summary,
        drafting_cost=_drafting_cost(shares),
    )
