"""The evidence in a drafter's first guesses: how sure they are, how often right, and what they rest on."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from eaglekit.drafters.proposer import Proposer
from eaglekit.measure.diagnosis.evidence import Evidence
from eaglekit.measure.diagnosis.halves import Halves
from eaglekit.measure.diagnosis.scores import Slots, follow_the_truth, probability_of
from eaglekit.nn.device import inference

_FLOOR = 1e-5  # added to each probability


class _Guess(NamedTuple):
    row: int  # of the head
    probability: float
    token: int
    truth: int
    can_draft_truth: bool
    log_likelihood: float  # of the truth


def _guesses(model: Proposer, slots: Slots) -> list[_Guess]:
    guesses: list[_Guess] = []

    def note(truth: Tensor, outputs: Tensor) -> None:
        for part, logits in model.logits_in_parts(outputs):
            probability, row = logits.float().softmax(-1).nan_to_num(0).max(-1)
            true_row = model.head_rows[truth[part]]
            likelihood = (probability_of(true_row, logits) + _FLOOR).log()
            columns = (row, probability, model.token_ids[row], truth[part], true_row >= 0, likelihood)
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
    shuffled = _guesses(model, tuple(batch.with_shuffled_hidden_states() for batch in slots))
    pairs = zip(guesses, shuffled, strict=True)
    return fmean([ours.log_likelihood - other.log_likelihood for ours, other in pairs if ours.can_draft_truth] or [0])


@inference()
def gather_evidence(model: Proposer, halves: Halves, random_weights: tuple[str, ...]) -> Evidence:
    labels, held_out = _learn_labels(model, halves.picking[0]), halves.held_out[0]
    guesses = _guesses(model, held_out)
    return Evidence(
        in_vocabulary=fmean(guess.can_draft_truth for guess in guesses),
        confidence=fmean(guess.probability for guess in guesses),
        accuracy=fmean(guess.token == guess.truth for guess in guesses),
        relabelled_accuracy=fmean(labels.get(guess.row, guess.token) == guess.truth for guess in guesses),
        state_gain=_state_gain(model, held_out, guesses),
        random_weights=random_weights,
    )
