"""The drafter's likelihood of the recorded tokens: a far finer signal than whether its argmax was right."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from eaglekit.decode.device import Place
from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.replay import batches
from eaglekit.decode.slots import Branches, Recorded, Slots
from eaglekit.decode.trace import Recording
from eaglekit.files.dtypes import Array
from eaglekit.files.tensors import map_blocks

_FLOOR = 1e-5  # added to each probability, so that a token outside one reading's vocabulary does not decide alone
_BLOCK = 16  # neighbouring tokens are not independent, so errors are estimated from blocks of them


def _shortened(recording: Recording, outputs: int) -> Recording:
    answer = replace(recording.answer, output_tokens=min(outputs, recording.answer.output_tokens))
    rows, _, width = recording.features.shape
    slots = answer.prompt_tokens + answer.output_tokens - 2
    features = map_blocks(recording.features, lambda block: block[:, :slots], shape=(rows, slots, width))
    return replace(recording, answer=answer, features=features)


def sample(recordings: Sequence[Recording], slots: int, boundaries: Sequence[int], place: Place) -> list[Recorded]:
    """About this many slots, from the shortest prompts, and from several answers however few."""
    chosen, left = [], slots
    for recording in sorted(recordings, key=lambda recording: recording.answer.prompt_tokens):
        if left > 0:
            chosen.append(_shortened(recording, max(slots // 3, 16)))
            left -= chosen[-1].answer.output_tokens - 1
    return [Recorded(batch, boundaries, place) for batch in batches(chosen, place)]


@torch.inference_mode()
def log_likelihoods(model: DraftModel, data: Sequence[Recorded], steps: int) -> Array:
    """For each slot, the mean over teacher-forced steps. Only a second step sees the state that is fed back."""
    scores = []
    for batch in data:
        slots, branches = Slots(model, batch), Branches(batch.rounds, {})
        outputs, states, total = slots.outputs, slots.states, torch.zeros_like(batch.rounds, dtype=torch.float32)
        for step in range(steps):
            if step:
                given = slots.truth(batch.rounds, step - 1)[:, None]
                outputs, states = slots.advance(branches, step, given, states[:, None])
            rows = model.rows[slots.truth(batch.rounds, step)]
            for span in model.spans(len(rows)):
                chance = model.logits(outputs[span]).float().softmax(-1).gather(1, rows[span].clamp(min=0)[:, None])
                total[span] += (chance[:, 0].nan_to_num(0) * (rows[span] >= 0) + _FLOOR).log()
        scores.append(total.cpu().numpy() / steps)
    return np.concatenate(scores)


def gain(better: Array, worse: Array) -> tuple[float, float]:
    """The mean gain in nats for each token, and its standard error."""
    differences = better - worse
    blocks = [block.mean() for block in np.array_split(differences, max(1, len(differences) // _BLOCK))]
    error = float(np.std(blocks, ddof=1)) / math.sqrt(len(blocks)) if len(blocks) > 1 else math.inf
    return float(differences.mean()), error
