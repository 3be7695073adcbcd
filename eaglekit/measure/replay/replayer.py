"""Replay a drafter on recorded answers. A draft matters only while all before it were right, so the true tokens can
stand in for the drafter's own, and no target is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from torch import Tensor

from eaglekit.drafters.alternatives import Lookup
from eaglekit.drafters.proposer import Proposer
from eaglekit.engines.alternatives import takes_earliest_match
from eaglekit.engines.deployment import Counting, Deployment
from eaglekit.findings import Code, EaglekitError
from eaglekit.measure.lookup import NgramIndex
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches, within_known
from eaglekit.measure.replay.cache import observe_batch
from eaglekit.measure.replay.from_tokens import looked_up, standalone_runs
from eaglekit.measure.replay.judges import argmax_judge, sampled_judge, valid_drafts
from eaglekit.measure.replay.memory import within_memory
from eaglekit.measure.replay.observation import Observation, reached_runs
from eaglekit.measure.tally import Runs, Tally, request_digests
from eaglekit.nn.device import Placement, inference
from eaglekit.nn.grammar import Grammar, Grammars
from eaglekit.progress import Progress, silent
from eaglekit.recording.source import TraceSource
from eaglekit.target.encode.tokenizer import stop_tokens
from eaglekit.target.generate.batching import run_halving
from eaglekit.target.standalone import StandaloneModel
from eaglekit.trace.identity import Identity
from eaglekit.trace.records import Recording, Trace

_SAMPLES = 6  # conversations whose text a report can show


@dataclass(frozen=True, slots=True, kw_only=True)
class Replayer:
    """Replays any drafter on recordings that were made for this deployment, at these layers."""

    layer_ids: tuple[int, ...]
    identity: Identity
    grammar_of: Callable[[int], Grammar | None]  # by conversation; None also where the engine counts every draft
    deployment: Deployment
    placement: Placement
    batch_size: int | None = None
    only_k: bool = False  # no shorter chain, where each would take a replay of its own

    def _depths(self, model: Proposer) -> Sequence[int]:
        if self.deployment.tree:
            return [self.deployment.tree.steps]
        if model.spec.one_replay_gives_every_k or self.only_k:
            return [self.deployment.max_k]
        return range(1, self.deployment.max_k + 1)

    def _observation(self, model: Proposer, batch: ReplayBatch) -> Observation:
        state, keys = observe_batch(model, batch, self.deployment.draft_cache_dtype)
        return Observation(model=model, batch=batch, state=state, keys=keys)

    def _offers(self, batch: ReplayBatch, observed: Callable[[], Observation], depth: int) -> Runs:
        """For the requests whose drafts a grammar cuts short. Sampled drafts are counted as the likeliest would be."""
        grammars = [self.grammar_of(recording.answer.conversation) for recording in batch.recordings]
        if not any(grammars) or self.deployment.tree:
            return {}
        return {
            recording.answer.key: valid_drafts(grammar, recording, chains)
            for grammar, (recording, chains) in zip(grammars, batch.by_request(observed().chains(depth)), strict=True)
            if grammar
        }

    def _runs(self, model: Proposer, batch: ReplayBatch, observed: Callable[[], Observation], k: int) -> Tensor:
        if tree := self.deployment.tree:
            return observed().tree_runs(tree)
        judge = sampled_judge(model, batch, self.identity) if self.deployment.is_drawing else argmax_judge(model, batch)
        if isinstance(model, StandaloneModel):
            return standalone_runs(model, batch, k, judge)
        if not model.spec.cost.drafts_in_one_pass:
            return observed().chain_runs(k, judge)
        ks = range(1, k + 1) if model.spec.one_replay_gives_every_k else [k]
        return reached_runs(batch, ks, partial(observed().chain_runs, k, judge))

    def _new_tally(self, recordings: Sequence[Recording], depths: Sequence[int]) -> Tally:
        answers = [recording.answer for recording in recordings]
        tally = Tally(answers, {depth: {answer.key: [] for answer in answers} for depth in depths})
        tally.offers = {depth: {} for depth in depths}
        tally.digests = request_digests(recordings, self.identity)
        tally.skips_empty = self.deployment.counting is Counting.NONEMPTY
        for recording in recordings:
            if recording.answer.conversation < _SAMPLES and not recording.answer.turn:
                tally.tokens[recording.answer.key] = recording.prompt_ids(), recording.output_ids()
        return tally

    def look_up(self, lookup: Lookup, recordings: Sequence[Recording]) -> Tally:
        depth, takes_earliest = self.deployment.max_k, takes_earliest_match(self.deployment)
        tally = self._new_tally(recordings, [depth])
        tally.skips_empty |= takes_earliest
        for recording in recordings:
            chains, runs = looked_up(NgramIndex(lookup, takes_earliest=takes_earliest), recording, depth)
            key, grammar = recording.answer.key, self.grammar_of(recording.answer.conversation)
            tally.runs[depth][key] = within_known(recording, runs)
            tally.offers[depth][key] = valid_drafts(grammar, recording, chains) if grammar else list(map(len, chains))
        return tally

    @inference()
    def replay(self, model: Proposer | Lookup, recordings: Sequence[Recording], progress: Progress = silent) -> Tally:
        if isinstance(model, Lookup):
            return self.look_up(model, recordings)
        tally = self._new_tally(recordings, self._depths(model))
        done = sum(answer.output_tokens == 1 for answer in tally.answers)

        def replay_batch(chosen: Sequence[Recording]) -> None:
            nonlocal done
            batch = ReplayBatch(chosen, self.layer_ids, self.placement)
            observed = cache(partial(self._observation, model, batch))
            for depth in self._depths(model):
                runs = batch.by_request(self._runs(model, batch, observed, depth))
                tally.runs[depth] |= {each.answer.key: within_known(each, own) for each, own in runs}
                tally.offers[depth] |= self._offers(batch, observed, depth)
            done += len(chosen)
            progress("Replaying", done, len(recordings))

        by_round = model.spec.cost.drafts_in_one_pass
        batches = plan_replay_batches(recordings, self.placement, self.batch_size, round_by_round=by_round)
        run_halving(within_memory(batches, model.spec.footprint, self.placement), replay_batch, self.placement)
        return tally


def counted_grammars(source: TraceSource, deployment: Deployment) -> Callable[[int], Grammar | None]:
    """By conversation. Only some releases' counters depend on a grammar, and only those need the tokenizer."""
    identity, target = source.identity, deployment.target
    if deployment.counting is Counting.ALL or not any(each.grammar for each in identity.samplings):
        return lambda _: None
    if source.tokenizer is None:
        message = f"{deployment.release.name} counts only the drafts that a grammar allows, which takes the tokenizer."
        raise EaglekitError(Code.BAD_OPTION, message, "Give --target beside the trace.")
    grammars, stops = Grammars(source.tokenizer, target.vocab_size), stop_tokens(target, source.tokenizer)

    def grammar_of(conversation: int) -> Grammar | None:
        own = identity.sampling_of(conversation)
        return own.grammar and grammars.start(own.grammar, stops.union(own.stop_token_ids), prompt=conversation)

    return grammar_of


def replayer_for(trace: Trace, deployment: Deployment, source: TraceSource) -> Replayer:
    if deployment.is_drawing and not trace.has_probabilities:
        message = "Sampling the drafts needs each token's probability, which neither a log nor a server gives."
        fix = "Let the local target generate the answers. Or measure the likeliest drafts, as vLLM draws them."
        raise EaglekitError(Code.BAD_OPTION, message, fix)
    return Replayer(
        layer_ids=trace.layer_ids,
        identity=trace.identity,
        grammar_of=counted_grammars(source, deployment),
        deployment=deployment,
        placement=source.replay_placement,
        batch_size=source.options.runtime.batch_size,
    )
