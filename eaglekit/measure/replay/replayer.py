"""Replay a drafter on recorded answers. A draft matters only while all before it were right, so the true tokens can
stand in for the drafter's own, and no target is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Proposer, State
from eaglekit.engines.deployment import Counting, Deployment
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Array
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches, within_known
from eaglekit.measure.replay.cache import ObservedKeys, ReplayCache, observe_batch
from eaglekit.measure.replay.judges import Judge, argmax_judge, sampled_judge, valid_drafts
from eaglekit.measure.tally import Runs, Tally, request_digests
from eaglekit.measure.tree import grow_tree, tree_width
from eaglekit.nn.device import ByDevice, Placement, inference
from eaglekit.nn.grammar import Grammar, Grammars
from eaglekit.options import Tree
from eaglekit.progress import Progress, silent
from eaglekit.recording.source import TraceSource
from eaglekit.target.encode.tokenizer import stop_tokens
from eaglekit.target.generate.batching import run_halving
from eaglekit.trace.identity import Identity
from eaglekit.trace.records import Recording, Trace

_UNKNOWN = -1

_SAMPLES = 6  # conversations whose text a report can show
_TREE_NODES_AT_ONCE = ByDevice(cpu=4096, accelerator=32768)


def reached_runs(batch: ReplayBatch, ks: Sequence[int], runs_of: Callable[[Tensor], Tensor]) -> Tensor:
    """A run for each of the batch's `round_slots`, which is 0 where no chain of any of these lengths comes.

    `runs_of` gives those of some rounds, by their ascending places among the `round_slots`."""
    counts = [recording.answer.output_tokens - 1 for recording in batch.recordings]
    most_known = np.concatenate(
        [within_known(recording, [max(ks)] * count) for recording, count in zip(batch.recordings, counts, strict=True)]
    )
    # Each request walks its rounds once for each k.
    ends = np.tile(np.cumsum(counts), len(ks))
    places = ends - np.tile(counts, len(ks))
    lengths = np.repeat(ks, len(counts))
    runs: Array = np.full(sum(counts), _UNKNOWN)
    while len(places):
        wanted = np.unique(places[runs[places] == _UNKNOWN])
        if len(wanted):
            runs[wanted] = np.minimum(runs_of(batch.placement.integers(wanted)).tolist(), most_known[wanted])
        places = places + np.minimum(runs[places], lengths) + 1
        places, ends, lengths = (column[places < ends] for column in (places, ends, lengths))
    return batch.placement.integers(runs.clip(min=0))


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """A drafter that has observed a batch. Each method gives one run for each slot where a round can start."""

    model: Proposer
    batch: ReplayBatch
    state: State
    keys: ObservedKeys

    def chain_runs(self, k: int, judge: Judge, rounds: Tensor | None = None) -> Tensor:
        """Only the slots that are still right draft another token. `rounds` chooses some of the `round_slots`."""
        batch = self.batch
        runs = torch.zeros_like(batch.index)
        state = self.state if rounds is None else self.state.select(rounds)
        slots = first_slots = batch.round_slots if rounds is None else batch.round_slots[rounds]

        def follow_while_right(level: int, outputs: Tensor) -> Nodes | None:
            nonlocal slots
            verdicts = [judge(logits, slots[part], level) for part, logits in self.model.logits_in_parts(outputs)]
            kept = torch.cat(verdicts).nonzero()[:, 0]
            if not len(kept):
                return None
            slots = slots[kept]
            runs[slots] += 1
            return Nodes(batch.true_tokens(slots, level)[:, None], parents=kept, kept=kept)

        self.model.propose(state, k, follow_while_right, ReplayCache(self.keys, slots))
        return runs[first_slots]

    def chains(self, k: int) -> Tensor:
        """[rounds, k]: the likeliest drafts from each slot, right or wrong."""
        levels = []

        def follow_own(_level: int, outputs: Tensor) -> Nodes:
            levels.append(torch.cat([self.model.likeliest(part) for _, part in self.model.logits_in_parts(outputs)]))
            return Nodes(levels[-1][:, None])

        self.model.propose(self.state, k, follow_own, ReplayCache(self.keys, self.batch.round_slots))
        return torch.stack(levels, dim=1)

    def _hopeful(self, width: int) -> Tensor:
        """The rounds whose first level holds the true token. No other's tree need be grown."""
        rows = [logits.topk(width).indices for _, logits in self.model.logits_in_parts(self.state.outputs)]
        truth = self.batch.true_tokens(self.batch.round_slots, 0)
        return (self.model.token_ids[torch.cat(rows)] == truth[:, None]).any(1).nonzero()[:, 0]

    def _follow_trees(self, rounds: Tensor, shape: Tree) -> Tensor:
        slots = self.batch.round_slots[rounds]
        drafts = grow_tree(
            self.model,
            shape,
            roots=self.batch.true_tokens(slots, -1),
            state=self.state.select(rounds),
            cache=ReplayCache(self.keys, slots),
        )
        _, accepted = drafts.follow(shape.steps, lambda level, _: self.batch.true_tokens(slots, level)[:, None])
        return accepted

    def tree_runs(self, shape: Tree) -> Tensor:
        """How far the recorded tokens follow each slot's tree."""
        width = tree_width(self.model, shape)
        hopeful = self._hopeful(width)
        runs = torch.zeros_like(self.batch.round_slots)
        at_once = max(1, _TREE_NODES_AT_ONCE.on(self.batch.placement) // width)
        for start in range(0, len(hopeful), at_once):
            rounds = hopeful[start : start + at_once]
            runs[rounds] = self._follow_trees(rounds, shape)
        return runs


@dataclass(frozen=True, slots=True, kw_only=True)
class Replayer:
    """Replays any drafter on recordings that were made for this deployment, at these layers."""

    layer_ids: tuple[int, ...]
    identity: Identity
    grammar_of: Callable[[int], Grammar | None]  # by conversation; None also where the engine counts every draft
    deployment: Deployment
    placement: Placement
    batch_size: int | None = None

    def _depths(self, model: Proposer) -> Sequence[int]:
        if self.deployment.tree:
            return [self.deployment.tree.steps]
        if model.spec.one_replay_gives_every_k:
            return [self.deployment.max_k]
        return range(1, self.deployment.max_k + 1)

    def _offers(self, observation: Observation, depth: int) -> Runs:
        """For the requests whose drafts a grammar cuts short. Sampled drafts are counted as the likeliest would be."""
        batch = observation.batch
        grammars = [self.grammar_of(recording.answer.conversation) for recording in batch.recordings]
        if not any(grammars) or self.deployment.tree:
            return {}
        return {
            recording.answer.key: valid_drafts(grammar, recording, chains)
            for grammar, (recording, chains) in zip(grammars, batch.by_request(observation.chains(depth)), strict=True)
            if grammar
        }

    def _runs_by_depth(self, observation: Observation) -> dict[int, Tensor]:
        model, batch = observation.model, observation.batch
        if tree := self.deployment.tree:
            return {tree.steps: observation.tree_runs(tree)}
        judge = sampled_judge(model, batch, self.identity) if self.deployment.is_drawing else argmax_judge(model, batch)
        if not model.spec.drafts_in_one_pass:
            return {k: observation.chain_runs(k, judge) for k in self._depths(model)}
        gives_every_k = model.spec.one_replay_gives_every_k
        return {
            k: reached_runs(batch, range(1, k + 1) if gives_every_k else [k], partial(observation.chain_runs, k, judge))
            for k in self._depths(model)
        }

    @inference()
    def replay(self, model: Proposer, recordings: Sequence[Recording], progress: Progress = silent) -> Tally:
        answers = [recording.answer for recording in recordings]
        tally = Tally(answers, {depth: {answer.key: [] for answer in answers} for depth in self._depths(model)})
        tally.digests = request_digests(recordings, self.identity)
        tally.skips_empty = self.deployment.counting is Counting.NONEMPTY
        for recording in recordings:
            if recording.answer.conversation < _SAMPLES and not recording.answer.turn:
                tally.tokens[recording.answer.key] = recording.prompt_ids(), recording.output_ids()
        done = sum(answer.output_tokens == 1 for answer in answers)

        def replay_batch(chosen: Sequence[Recording]) -> None:
            nonlocal done
            batch = ReplayBatch(chosen, self.layer_ids, self.placement)
            state, keys = observe_batch(model, batch, self.deployment.draft_cache_dtype)
            observation = Observation(model=model, batch=batch, state=state, keys=keys)
            for depth, runs in self._runs_by_depth(observation).items():
                tally.offers.setdefault(depth, {}).update(self._offers(observation, depth))
                tally.runs[depth] |= {each.answer.key: within_known(each, own) for each, own in batch.by_request(runs)}
            done += len(chosen)
            progress("Replaying", done, len(recordings))

        by_round = model.spec.drafts_in_one_pass
        batches = plan_replay_batches(recordings, self.placement, self.batch_size, round_by_round=by_round)
        run_halving(batches, replay_batch, self.placement)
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
    if deployment.is_drawing and (trace.identity.settings.is_logged or "server" in trace.details):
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
