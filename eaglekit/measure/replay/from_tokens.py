"""Replays that need only the tokens: of n-gram lookup, and of a draft model."""

import operator
from itertools import takewhile

import torch
from torch import Tensor

from eaglekit.measure.lookup import NgramIndex
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.judges import Judge
from eaglekit.target.standalone import StandaloneModel
from eaglekit.trace.records import Recording


def looked_up(index: NgramIndex, recording: Recording, k: int) -> tuple[list[list[int]], list[int]]:
    """For each slot from which a round can start: its drafts, and how many of them are right."""
    answer, tokens = recording.answer, recording.tokens.array().tolist()
    known_counts = range(answer.prompt_tokens + 1, answer.prompt_tokens + answer.output_tokens)
    chains = [index.drafts(tokens, known, k) for known in known_counts]
    matches = (
        map(operator.eq, chain, tokens[known : known + k]) for chain, known in zip(chains, known_counts, strict=True)
    )
    return chains, [sum(takewhile(bool, each)) for each in matches]


def standalone_runs(model: StandaloneModel, batch: ReplayBatch, k: int, judge: Judge) -> Tensor:
    """While its drafts are right, it has read the true tokens. So one pass over those gives every round's states."""
    states = model.read([recording.tokens.array().tolist() for recording in batch.recordings])
    runs = torch.zeros_like(batch.index)
    slots = batch.round_slots
    for level in range(k):
        parts = model.logits_in_parts(states[batch.token_index[slots] + 1 + level])
        slots = slots[torch.cat([judge(logits, slots[part], level) for part, logits in parts])]
        if not len(slots):
            break
        runs[slots] += 1
    return runs[batch.round_slots]
