"""The drafter's likelihood of the recorded tokens: a far finer signal than whether its argmax was right."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Proposer
from eaglekit.io.tensors import Array, map_blocks
from eaglekit.measure.diagnosis.evidence import Evidence
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches
from eaglekit.measure.replay.cache import ReplayCache, observe_batch
from eaglekit.nn.device import Placement, inference
from eaglekit.trace.records import Recording

Slots = Sequence[ReplayBatch]  # a sample of a trace

_FLOOR = 1e-5  # added to each probability, so that a token outside one hypothesis's vocabulary does not decide alone
_BLOCK = 16  # neighbouring tokens are not independent, so errors are estimated from blocks of them


class Gain(NamedTuple):
    """In nats for each token."""

    mean: float
    error: float


def _shortened(recording: Recording, output_tokens: int) -> Recording:
    answer = replace(recording.answer, output_tokens=min(output_tokens, recording.answer.output_tokens))
    rows, _, hidden_size = recording.hidden_states.shape
    slots = answer.prompt_tokens + answer.output_tokens - 2
    hidden_states = map_blocks(
        recording.hidden_states, lambda block: block[:, :slots], shape=(rows, slots, hidden_size)
    )
    return replace(recording, answer=answer, hidden_states=hidden_states)


def sample_slots(
    recordings: Sequence[Recording], count: int, *, layer_ids: Sequence[int], placement: Placement
) -> Slots:
    """About this many, from the shortest prompts, and from several answers however few."""
    chosen = []
    left = count
    for recording in sorted(recordings, key=lambda recording: recording.answer.prompt_tokens):
        if left > 0:
            chosen.append(_shortened(recording, max(count // 3, 16)))
            left -= chosen[-1].answer.output_tokens - 1
    return [ReplayBatch(batch, layer_ids, placement) for batch in plan_replay_batches(chosen, placement)]


def follow_the_truth(model: Proposer, batch: ReplayBatch, steps: int, see: Callable[[Tensor, Tensor], None]) -> None:
    """`see` gets each step's true tokens and the head's inputs. A block is as long as it was in training."""

    def choose(level: int, outputs: Tensor) -> Nodes | None:
        truth = batch.true_tokens(batch.round_slots, level)
        see(truth, outputs)
        return Nodes(truth[:, None]) if level + 1 < steps else None

    state, keys = observe_batch(model, batch)
    k = max(steps, model.spec.trained_k or 0)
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


class _Guess(NamedTuple):
    row: int  # of the head
    probability: float
    token: int
    truth: int
    can_draft_truth: bool


def _guesses(model: Proposer, slots: Slots) -> list[_Guess]:
    guesses: list[_Guess] = []

    def note(truth: Tensor, outputs: Tensor) -> None:
        for part, logits in model.logits_in_parts(outputs):
            probability, row = logits.float().softmax(-1).nan_to_num(0).max(-1)
            columns = (row, probability, model.token_ids[row], truth[part], model.head_rows[truth[part]] >= 0)
            guesses.extend(map(_Guess, *(column.tolist() for column in columns)))

    for batch in slots:
        follow_the_truth(model, batch, 1, note)
    return guesses


def _learn_labels(model: Proposer, slots: Slots) -> dict[int, int]:
    """For each row that was guessed, the token that most often came."""
    followers: dict[int, Counter[int]] = defaultdict(Counter)
    for guess in _guesses(model, slots):
        followers[guess.row][guess.truth] += 1
    return {row: counts.most_common(1)[0][0] for row, counts in followers.items()}


def _state_gain(model: Proposer, slots: Slots, guesses: list[_Guess]) -> float:
    """Over the tokens that it can draft."""
    can_draft = [guess.can_draft_truth for guess in guesses]
    as_recorded = log_likelihoods(model, slots, 1)
    shuffled = log_likelihoods(model, [batch.with_shuffled_hidden_states() for batch in slots], 1)
    return float((as_recorded - shuffled)[can_draft].mean()) if any(can_draft) else 0.0


@inference()
def gather_evidence(model: Proposer, picking: Slots, held_out: Slots, random_weights: tuple[str, ...]) -> Evidence:
    labels = _learn_labels(model, picking)
    guesses = _guesses(model, held_out)
    return Evidence(
        in_vocabulary=fmean(guess.can_draft_truth for guess in guesses),
        confidence=fmean(guess.probability for guess in guesses),
        accuracy=fmean(guess.token == guess.truth for guess in guesses),
        relabelled_accuracy=fmean(labels.get(guess.row, guess.token) == guess.truth for guess in guesses),
        state_gain=_state_gain(model, held_out, guesses),
        random_weights=random_weights,
    )
