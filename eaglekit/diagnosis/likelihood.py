"""The drafter's likelihood of the recorded tokens: a far finer signal than whether its argmax was right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eaglekit.files.dtypes import Array
from eaglekit.files.tensors import map_blocks
from eaglekit.measure.replay_batch import ReplayBatch, plan_replay_batches
from eaglekit.measure.replay_cache import ReplayCache, observe_batch
from eaglekit.models.device import Placement
from eaglekit.models.inference import inference
from eaglekit.models.proposer import Nodes, Proposer
from eaglekit.runner.answers import Recording

Slots = Sequence[ReplayBatch]  # a sample of a trace

_FLOOR = 1e-5  # added to each probability, so that a token outside one hypothesis's vocabulary does not decide alone
_BLOCK = 16  # neighbouring tokens are not independent, so errors are estimated from blocks of them


class Gain(NamedTuple):
    """In nats for each token."""

    mean: float
    error: float


def _shortened(recording: Recording, output_tokens: int) -> Recording:
    answer = replace(recording.answer, output_tokens=min(output_tokens, recording.answer.output_tokens))
    rows, _, hidden_size = recording.features.shape
    slots = answer.prompt_tokens + answer.output_tokens - 2
    features = map_blocks(recording.features, lambda block: block[:, :slots], shape=(rows, slots, hidden_size))
    return replace(recording, answer=answer, features=features)


def sample_slots(
    recordings: Sequence[Recording], count: int, *, boundaries: Sequence[int], placement: Placement
) -> Slots:
    """About this many, from the shortest prompts, and from several answers however few."""
    chosen = []
    left = count
    for recording in sorted(recordings, key=lambda recording: recording.answer.prompt_tokens):
        if left > 0:
            chosen.append(_shortened(recording, max(count // 3, 16)))
            left -= chosen[-1].answer.output_tokens - 1
    return [ReplayBatch(batch, boundaries, placement) for batch in plan_replay_batches(chosen, placement)]


def follow_the_truth(model: Proposer, batch: ReplayBatch, steps: int, see: Callable[[Tensor, Tensor], None]) -> None:
    """`see` gets each step's true tokens and the head's inputs. A block is as long as it was in training."""

    def choose(level: int, outputs: Tensor) -> Nodes | None:
        truth = batch.true_tokens(batch.round_slots, level)
        see(truth, outputs)
        return Nodes(truth[:, None]) if level + 1 < steps else None

    state, keys = observe_batch(model, batch)
    k = max(steps, model.drafter.method.trained_k or 0)
    model.propose(state, k, choose, ReplayCache(keys, batch.round_slots))


def _batch_log_likelihoods(model: Proposer, batch: ReplayBatch, steps: int) -> Tensor:
    total = torch.zeros_like(batch.round_slots, dtype=torch.float32)

    def score(truth: Tensor, outputs: Tensor) -> None:
        rows = model.head_rows[truth]
        for part, logits in model.logits_in_parts(outputs):
            probability = logits.float().softmax(-1).gather(1, rows[part].clamp(min=0)[:, None])[:, 0]
            total[part] += (probability.nan_to_num(0) * (rows[part] >= 0) + _FLOOR).log()

    follow_the_truth(model, batch, steps, score)
    return total


@inference()
def log_likelihoods(model: Proposer, slots: Slots, steps: int) -> Array:
    """For each slot, the mean over teacher-forced steps. Only a second step sees the state that is fed back."""
    return np.concatenate([_batch_log_likelihoods(model, batch, steps).cpu().numpy() / steps for batch in slots])


def gain(better: Array, worse: Array) -> Gain:
    differences = better - worse
    block_count = len(differences) // _BLOCK
    if block_count < 2:
        return Gain(float(differences.mean()), math.inf)
    blocks = [block.mean() for block in np.array_split(differences, block_count)]
    return Gain(float(differences.mean()), float(np.std(blocks, ddof=1)) / math.sqrt(block_count))
