"""Measure the drafter's first guesses against the recorded tokens."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from eaglekit.diagnosis.evidence import Evidence
from eaglekit.diagnosis.likelihood import Slots, follow_the_truth, log_likelihoods
from eaglekit.models.inference import inference
from eaglekit.models.proposer import Proposer
from eaglekit.rules.noise import random_weights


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
    shuffled = log_likelihoods(model, [batch.with_shuffled_features() for batch in slots], 1)
    return float((as_recorded - shuffled)[can_draft].mean()) if any(can_draft) else 0.0


@inference()
def gather_evidence(model: Proposer, picking: Slots, held_out: Slots) -> Evidence:
    labels = _learn_labels(model, picking)
    guesses = _guesses(model, held_out)
    return Evidence(
        in_vocabulary=fmean(guess.can_draft_truth for guess in guesses),
        confidence=fmean(guess.probability for guess in guesses),
        accuracy=fmean(guess.token == guess.truth for guess in guesses),
        relabelled_accuracy=fmean(labels.get(guess.row, guess.token) == guess.truth for guess in guesses),
        state_gain=_state_gain(model, held_out, guesses),
        random_weights=random_weights(model.drafter),
    )
