"""How well a drafter predicts the recorded tokens, and what a difference between two such scores shows.

Likelihood is a far finer signal than whether the argmax was right. It is taken at the temperature that suits each
hypothesis best, since one that only makes the drafter less sure of itself changes no draft."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Proposer
from eaglekit.io.tensors import Array
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.cache import ReplayCache, observe_batch
from eaglekit.nn.device import inference

Slots = tuple[ReplayBatch, ...]  # a sample of a trace

_FLOOR = 1e-3  # added to each probability, so that a few hopeless tokens do not decide alone
_OCTAVES = np.linspace(-1, 2, 7)  # the logits are scaled by two to these powers, and in between by interpolation
_INTERPOLATION = np.vander(np.linspace(-1, 2, 121), len(_OCTAVES)) @ np.linalg.inv(np.vander(_OCTAVES))

# In nats for each token:
_NOISE = 0.004
_LEAST_GAIN = 0.03  # for a change to be part of a repair
_MATERIAL_GAIN = 0.06  # a fault of this size must be ruled out before a drafter is called sound
_MATERIAL_DRAFTS = 0.03  # the same in accepted drafts for each slot


@dataclass(frozen=True)
class Scores:
    """One row for each slot."""

    by_scale: Array  # the log-likelihood at each of _OCTAVES, as a mean over teacher-forced steps
    accepted: Array  # how many of those steps in a row were right
    conversation: Array
    is_held_out: Array

    @cached_property
    def likelihood(self) -> Array:
        best: Array = self.by_scale @ _INTERPOLATION[np.argmax(_INTERPOLATION @ self.by_scale.mean(0))]
        return best


def joined(parts: Sequence[Scores]) -> Scores:
    return Scores(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Scores)))


def follow_the_truth(model: Proposer, batch: ReplayBatch, steps: int, see: Callable[[Tensor, Tensor], None]) -> None:
    """`see` gets each step's true tokens and the head's inputs. A block is as long as it was in training."""

    def choose(level: int, outputs: Tensor) -> Nodes | None:
        truth = batch.true_tokens(batch.round_slots, level)
        see(truth, outputs)
        return Nodes(truth[:, None]) if level + 1 < steps else None

    state, keys = observe_batch(model, batch)
    k = max(steps, model.spec.trained_k or 0)
    model.propose(state, k, choose, ReplayCache(keys, batch.round_slots))


def probability_of(rows: Tensor, logits: Tensor) -> Tensor:
    """For each slot, that of its row of the head. Row -1 stands for a token that cannot be drafted."""
    return logits.float().softmax(-1).gather(1, rows.clamp(min=0)[:, None])[:, 0].nan_to_num(0) * (rows >= 0)


def _score_batch(model: Proposer, batch: ReplayBatch, steps: int, *, held_out: bool) -> Scores:
    total = batch.round_slots.new_zeros(len(batch.round_slots), len(_OCTAVES), dtype=torch.float32)
    is_right, accepted = torch.ones_like(batch.round_slots), torch.zeros_like(batch.round_slots)

    def add(truth: Tensor, outputs: Tensor) -> None:
        rows = model.head_rows[truth]
        for part, logits in model.logits_in_parts(outputs):
            by_scale = [probability_of(rows[part], logits * 2**octave) for octave in _OCTAVES.tolist()]
            total[part] += (torch.stack(by_scale, dim=1) + _FLOOR).log()
            is_right[part] *= model.likeliest(logits) == truth[part]
        accepted.add_(is_right)

    follow_the_truth(model, batch, steps, add)
    answers = [recording.answer for recording in batch.recordings]
    conversation = np.repeat([each.conversation for each in answers], [each.output_tokens - 1 for each in answers])
    return Scores(total.cpu().numpy() / steps, accepted.cpu().numpy(), conversation, np.full(len(total), held_out))


@inference()
def score(model: Proposer, slots: Slots, steps: int, *, held_out: bool) -> Scores:
    """Only a second step sees the state that is fed back."""
    return joined([_score_batch(model, batch, steps, held_out=held_out) for batch in slots])


class Gain(NamedTuple):
    """For each slot."""

    mean: float
    error: float

    def plus(self, errors: float) -> float:
        return self.mean + errors * self.error


def gain(differences: Array, conversation: Array) -> Gain:
    """The slots of one conversation are not independent. But a few conversations may agree by chance, so the error is
    never less than that of independent slots."""
    deviations = differences - differences.mean()
    _, index = np.unique(conversation, return_inverse=True)
    sums = np.bincount(index, deviations)
    variance = max(sums @ sums * len(sums) / max(len(sums) - 1, 1), deviations @ deviations)
    return Gain(float(differences.mean()), math.sqrt(variance) / len(differences))


@dataclass(frozen=True, slots=True)
class Comparison:
    """What one hypothesis gains on another."""

    likelihood: Gain
    accepted: Gain
    held_out: float  # the gain in likelihood on the held-out prompts alone

    @property
    def may_help(self) -> bool:
        return self.likelihood.plus(2) > _LEAST_GAIN

    @property
    def may_matter(self) -> bool:
        return self.likelihood.plus(2) > _MATERIAL_GAIN and self.accepted.plus(2) > _MATERIAL_DRAFTS

    @property
    def is_clear(self) -> bool:
        """Enough to go on from."""
        return self.likelihood.plus(-2) > 0 and self.likelihood.mean > _NOISE

    @property
    def is_shown(self) -> bool:
        """Enough to advise."""
        is_certain = self.likelihood.plus(-3) > 0 and self.likelihood.mean > _LEAST_GAIN
        return is_certain and self.held_out > _LEAST_GAIN / 2 and self.accepted.plus(-1) > 0


def compare(challenger: Scores, holder: Scores) -> Comparison:
    """On the same slots."""
    differences = challenger.likelihood - holder.likelihood
    return Comparison(
        gain(differences, holder.conversation),
        gain(challenger.accepted - holder.accepted, holder.conversation),
        float(differences[holder.is_held_out].mean()) if holder.is_held_out.any() else 0.0,
    )
