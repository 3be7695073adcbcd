"""Measure the drafter's first guesses against the recorded tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.slots import Recorded, Slots
from eaglekit.diagnosis.evidence import Evidence


@torch.inference_mode()
def _guesses(model: DraftModel, data: Sequence[Recorded]) -> Iterator[tuple[int, float, int, int, bool]]:
    """For each slot: the row chosen, its probability, its id, the true token, and whether that can be drafted."""
    for batch in data:
        slots = Slots(model, batch)
        truth = slots.truth(batch.rounds, 0)
        for span in model.spans(len(truth)):
            chance, row = model.logits(slots.outputs[span]).float().softmax(-1).nan_to_num(0).max(-1)
            columns = (row, chance, model.ids[row], truth[span], model.rows[truth[span]] >= 0)
            yield from zip(*(column.tolist() for column in columns), strict=True)


def gather_evidence(model: DraftModel, picking: Sequence[Recorded], confirming: Sequence[Recorded]) -> Evidence:
    followers: dict[int, Counter[int]] = defaultdict(Counter)
    for row, _, _, truth, _ in _guesses(model, picking):
        followers[row][truth] += 1
    labels = {row: counts.most_common(1)[0][0] for row, counts in followers.items()}
    held_out = [
        (inside, chance, token == truth, labels.get(row, token) == truth)
        for row, chance, token, truth, inside in _guesses(model, confirming)
    ]
    return Evidence(*(sum(column) / len(held_out) for column in zip(*held_out, strict=True)))
