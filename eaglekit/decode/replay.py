"""Replay a drafter on recorded answers. A draft matters only while all before it were right, so the true tokens can
stand in for the drafter's own, and no target is needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from eaglekit.decode.batching import halving
from eaglekit.decode.device import Place
from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.sampling import Stream, tempered, uniforms
from eaglekit.decode.settings import Settings
from eaglekit.decode.slots import Branches, Recorded, Slots
from eaglekit.decode.trace import Recording
from eaglekit.decode.tree import grow_tree
from eaglekit.progress import Progress, silent
from eaglekit.recipe.options import Decoding, Tree

Judge = Callable[[Tensor, Tensor, Tensor], Tensor]  # which drafts are right, from logits, true tokens and `output`
Runs = dict[tuple[int, int], list[int]]  # by request: for each slot, how many drafts from it would be accepted

_SLOTS_AT_ONCE = {True: 2048, False: 32768}  # by `on_cpu`
_TREE_NODES_AT_ONCE = {True: 4096, False: 32768}


def batches(recordings: Sequence[Recording], place: Place, most: int | None = None) -> Iterator[list[Recording]]:
    """By length, so that little is padded. An answer of one token has no round."""
    batch: list[Recording] = []
    for recording in sorted(recordings, key=lambda recording: recording.features.shape[1]):
        slots = (len(batch) + 1) * recording.features.shape[1]
        if batch and (slots > _SLOTS_AT_ONCE[place.on_cpu] or len(batch) == most):
            yield batch
            batch = []
        batch += [recording] if recording.answer.output_tokens > 1 else []
    if batch:
        yield batch


def _sampled_judge(model: DraftModel, batch: Recorded, settings: Settings) -> Judge:
    """Given that the output is y, a sampled draft was accepted with probability min(1, q(y) / p(y))."""
    chances = [recording.chances.array() for recording in batch.recordings if recording.chances]
    longest = max(map(len, chances))
    padded = torch.from_numpy(np.stack([np.pad(row, (0, longest - len(row))) for row in chances]))
    keys = [recording.answer.key for recording in batch.recordings]
    bars = uniforms(settings, Stream.ACCEPT, keys, longest, batch.place.device) * padded.to(batch.place.device)

    def judge(logits: Tensor, truth: Tensor, where: Tensor) -> Tensor:
        rows = model.rows[truth]
        drafted = tempered(logits, settings).gather(1, rows.clamp(min=0)[:, None])[:, 0]
        return (rows >= 0) & (drafted >= bars[where[:, 0], where[:, 1]])

    return judge


def chain_runs(model: DraftModel, batch: Recorded, depth: int, judge: Judge | None = None) -> Tensor:
    """For each slot where a round can start, its run of correct drafts. Only slots still right take another step."""
    slots = Slots(model, batch)
    outputs, states, branches = slots.outputs, slots.states, Branches(batch.rounds, {})
    runs = torch.zeros_like(batch.order)
    judge = judge or (lambda logits, truth, _: model.ids[logits.max(-1).indices] == truth)
    for step in range(depth):
        truth = slots.truth(branches.slots, step)
        where = torch.stack([batch.request[branches.slots], batch.output[branches.slots] + step], dim=1)
        right = [judge(model.logits(outputs[span]), truth[span], where[span]) for span in model.spans(len(truth))]
        kept = torch.cat(right).nonzero()[:, 0]
        branches = branches.keep(kept)
        runs[branches.slots] += 1
        if step + 1 == depth or not len(kept):
            break
        outputs, states = slots.advance(branches, step + 1, truth[kept, None], states[kept, None])
    return runs[batch.rounds]


def tree_runs(model: DraftModel, batch: Recorded, shape: Tree) -> Tensor:
    """For each slot where a round can start, how far the recorded tokens follow its tree."""
    slots = Slots(model, batch)
    width = min(shape.top_k, len(model.ids))
    likely = torch.cat([model.logits(slots.outputs[s]).topk(width).indices for s in model.spans(len(batch.rounds))])
    hopeful = (model.ids[likely] == slots.truth(batch.rounds, 0)[:, None]).any(1).nonzero()[:, 0]
    runs = torch.zeros_like(batch.rounds)
    for chosen in hopeful.split(max(1, _TREE_NODES_AT_ONCE[batch.place.on_cpu] // width)) if len(hopeful) else ():
        at = batch.rounds[chosen]
        expand = partial(slots.advance, Branches(at, {}))
        drafts = grow_tree(model, shape, slots.truth(at, -1), slots.outputs[chosen], slots.states[chosen], expand)
        truths = torch.stack([slots.truth(at, step) for step in range(shape.steps)])
        runs[chosen] = drafts.follow(shape.steps, lambda step, _, truths=truths: truths[step, :, None])[1]  # type: ignore[misc]
    return runs


def split_runs(batch: Recorded, values: Tensor) -> Runs:
    flat = iter(values.tolist())
    return {r.answer.key: [next(flat) for _ in range(r.answer.output_tokens - 1)] for r in batch.recordings}


@torch.inference_mode()
def replay(
    model: DraftModel,
    recordings: Sequence[Recording],
    boundaries: Sequence[int],
    settings: Settings,
    decoding: Decoding,
    depth: int,
    progress: Progress = silent,
    batch_size: int | None = None,
) -> Runs:
    runs: Runs = {recording.answer.key: [] for recording in recordings if recording.answer.output_tokens == 1}

    def run(chosen: Sequence[Recording]) -> None:
        batch = Recorded(chosen, boundaries, model.place)
        judge = _sampled_judge(model, batch, settings) if decoding.sample_drafts and not settings.greedy else None
        values = tree_runs(model, batch, decoding.tree) if decoding.tree else chain_runs(model, batch, depth, judge)
        runs.update(split_runs(batch, values))
        progress("Replaying", len(runs), len(recordings))

    halving(batches(recordings, model.place, batch_size), run, model.place)
    return runs
