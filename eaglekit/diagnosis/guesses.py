"""Measure the drafter's first guesses against the recorded tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch

from eaglekit.diagnosis.evidence import Evidence
from eaglekit.diagnosis.likelihood import Slots
from eaglekit.measure.replay_cache import observe_batch
from eaglekit.models.proposer import Proposer


class _Guess(NamedTuple):
    row: int  # of the head
    probability: float
    token: int
    truth: int
    can_draft_truth: bool


@torch.inference_mode()
def _guesses(model: Proposer, slots: Slots) -> Iterator[_Guess]:
    for batch in slots:
        state, _ = observe_batch(model, batch)
        truth = batch.true_tokens(batch.round_slots, 0)
        for part, logits in model.logits_in_parts(state.outputs):
            probability, row = logits.float().softmax(-1).nan_to_num(0).max(-1)
            columns = (row, probability, model.token_ids[row], truth[part], model.head_rows[truth[part]] >= 0)
            yield from map(_Guess, *(column.tolist() for column in columns))


def _learn_labels(model: Proposer, slots: Slots) -> dict[int, int]:
    """For each row that was guessed, the token that most often came."""
    followers: dict[int, Counter[int]] = defaultdict(Counter)
    for guess in _guesses(model, slots):
        followers[guess.row][guess.truth] += 1
    return {row: counts.most_common(1)[0][0] for row, counts in followers.items()}


def gather_evidence(model: Proposer, picking: Slots, held_out: Slots) -> Evidence:
    labels = _learn_labels(model, picking)
    guesses = list(_guesses(model, held_out))
    return Evidence(
        in_vocabulary=fmean(guess.can_draft_truth for guess in guesses),
        confidence=fmean(guess.probability for guess in guesses),
        accuracy=fmean(guess.token == guess.truth for guess in guesses),
        relabelled_accuracy=fmean(labels.get(guess.row, guess.token) == guess.truth for guess in guesses),
    )
