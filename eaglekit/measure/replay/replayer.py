"""Replay a drafter on recorded answers. A draft matters only while all before it were right, so the true tokens can
stand in for the drafter's own, and no target is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Proposer, State
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Array
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches, within_known
from eaglekit.measure.replay.cache import ObservedKeys, ReplayCache, observe_batch
from eaglekit.measure.tally import Tally, request_digests
from eaglekit.measure.tree import grow_tree, tree_width
from eaglekit.nn.device import ByDevice, Placement, inference
from eaglekit.nn.sampling import Sampler, Stream, tempered, uniforms
from eaglekit.options import Sampling, Tree
from eaglekit.progress import Progress, silent
from eaglekit.recording.source import TraceSource
from eaglekit.target.generate.batching import run_halving
from eaglekit.trace.records import Recording, Trace

_UNKNOWN = -1

# Which drafts are accepted, given their logits, their slots and their level.
Judge = Callable[[Tensor, Tensor, int], Tensor]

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


def _argmax_judge(model: Proposer, batch: ReplayBatch) -> Judge:
    return lambda logits, slots, level: model.likeliest(logits) == batch.true_tokens(slots, level)


def _sampled_judge(model: Proposer, batch: ReplayBatch, sampling: Sampling) -> Judge:
    """Given that the output is y, a sampled draft was accepted with probability min(1, q(y) / p(y))."""
    by_request = [recording.probabilities.array() for recording in batch.recordings if recording.probabilities]
    longest = max(map(len, by_request))
    p = batch.placement.sent(torch.from_numpy(np.stack([np.pad(row, (0, longest - len(row))) for row in by_request])))
    samplers = [Sampler(sampling, recording.answer.key) for recording in batch.recordings]
    least_q = uniforms(samplers, Stream.ACCEPT, longest, batch.placement) * p

    def judge(logits: Tensor, slots: Tensor, level: int) -> Tensor:
        rows = model.head_rows[batch.true_tokens(slots, level)]
        q = tempered(logits, sampling).gather(1, rows.clamp(min=0)[:, None])[:, 0]
        return (rows >= 0) & (q >= least_q[batch.request[slots], batch.output_index[slots] + level])

    return judge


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
    deployment: Deployment
    placement: Placement
    batch_size: int | None = None

    def _depths(self, model: Proposer) -> Sequence[int]:
        if self.deployment.tree:
            return [self.deployment.tree.steps]
        if model.spec.one_replay_gives_every_k:
            return [self.deployment.max_k]
        return range(1, self.deployment.max_k + 1)

    def _runs_by_depth(self, model: Proposer, batch: ReplayBatch) -> dict[int, Tensor]:
        state, keys = observe_batch(model, batch)
        observation = Observation(model=model, batch=batch, state=state, keys=keys)
        if tree := self.deployment.tree:
            return {tree.steps: observation.tree_runs(tree)}
        if self.deployment.sample_drafts and not self.deployment.settings.sampling.greedy:
            judge = _sampled_judge(model, batch, self.deployment.settings.sampling)
        else:
            judge = _argmax_judge(model, batch)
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
        tally.digests = request_digests(recordings, self.deployment.settings)
        for recording in recordings:
            if recording.answer.conversation < _SAMPLES and not recording.answer.turn:
                tally.tokens[recording.answer.key] = recording.prompt_ids(), recording.output_ids()
        done = sum(answer.output_tokens == 1 for answer in answers)

        def replay_batch(chosen: Sequence[Recording]) -> None:
            nonlocal done
            batch = ReplayBatch(chosen, self.layer_ids, self.placement)
            for depth, runs in self._runs_by_depth(model, batch).items():
                tally.runs[depth] |= {each.answer.key: within_known(each, own) for each, own in batch.by_request(runs)}
            done += len(chosen)
            progress("Replaying", done, len(recordings))

        by_round = model.spec.drafts_in_one_pass
        batches = plan_replay_batches(recordings, self.placement, self.batch_size, round_by_round=by_round)
        run_halving(batches, replay_batch, self.placement)
        return tally


def replayer_for(trace: Trace, deployment: Deployment, source: TraceSource) -> Replayer:
    if deployment.sample_drafts and not (deployment.settings.sampling.greedy or trace.has_probabilities):
        message = "--sample-drafts needs each token's probability, which neither a log nor a server gives."
        raise EaglekitError(Code.BAD_OPTION, message, "Leave it out, or let the local target generate the answers.")
    return Replayer(
        layer_ids=trace.layer_ids,
        deployment=deployment,
        placement=source.replay_placement,
        batch_size=source.options.runtime.batch_size,
    )
