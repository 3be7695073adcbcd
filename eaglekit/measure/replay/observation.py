"""A drafter that has observed a batch, and the runs of right drafts that it then makes from each slot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Proposer, State
from eaglekit.io.tensors import Array
from eaglekit.measure.replay.batch import ReplayBatch, within_known
from eaglekit.measure.replay.cache import ObservedKeys, ReplayCache
from eaglekit.measure.replay.judges import Judge
from eaglekit.measure.replay.memory import spare_bytes
from eaglekit.measure.tree import grow_tree, tree_width
from eaglekit.nn.device import ByDevice
from eaglekit.options import Tree

_UNKNOWN = -1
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
        footprint, placement = self.model.spec.footprint, self.batch.placement
        node_bytes = footprint.drafting_bytes(placement.dtype.itemsize, tokens=1, outputs=0) * shape.steps
        node_bytes += footprint.per_output * placement.dtype.itemsize
        nodes = min(_TREE_NODES_AT_ONCE.on(placement), spare_bytes(footprint, placement) / max(1, node_bytes))
        at_once = max(1, int(nodes) // width)
        for start in range(0, len(hopeful), at_once):
            rounds = hopeful[start : start + at_once]
            runs[rounds] = self._follow_trees(rounds, shape)
        return runs
