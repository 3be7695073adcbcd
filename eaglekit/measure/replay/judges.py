"""Which drafts a replay accepts, and how many of them an engine would count under a grammar."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from eaglekit.drafters.proposer import Proposer
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.nn.grammar import Grammar
from eaglekit.nn.sampling import Sampler, Stream, uniforms
from eaglekit.trace.identity import Identity
from eaglekit.trace.records import Recording

# Which drafts are accepted, given their logits, their slots and their level.
Judge = Callable[[Tensor, Tensor, int], Tensor]


def argmax_judge(model: Proposer, batch: ReplayBatch) -> Judge:
    return lambda logits, slots, level: model.likeliest(logits) == batch.true_tokens(slots, level)


def sampled_judge(model: Proposer, batch: ReplayBatch, identity: Identity) -> Judge:
    """Given that the output is y, a sampled draft was accepted with probability min(1, q(y) / p(y))."""
    placement, answers = batch.placement, [recording.answer for recording in batch.recordings]
    samplers = [Sampler(identity.sampling_of(answer.conversation), answer.key) for answer in answers]
    longest = max(recording.tokens.rows - recording.answer.prompt_tokens for recording in batch.recordings)
    p = np.ones((len(answers), longest), np.float32)
    for row, recording in zip(p, batch.recordings, strict=True):
        if recording.probabilities:
            row[: recording.probabilities.rows] = recording.probabilities.array()
    least_q = uniforms(samplers, Stream.ACCEPT, longest, placement) * placement.sent(torch.from_numpy(p))
    stated = [0 if sampler.sampling.greedy else sampler.sampling.temperature for sampler in samplers]
    temperatures = placement.sent(torch.from_numpy(np.array(stated, np.float32)))
    is_likeliest = argmax_judge(model, batch)

    def judge(logits: Tensor, slots: Tensor, level: int) -> Tensor:
        request = batch.request[slots]
        rows, temperature = model.head_rows[batch.true_tokens(slots, level)], temperatures[request]
        tempered = (logits.float() / torch.where(temperature > 0, temperature, 1)[:, None]).softmax(-1)
        q = tempered.gather(1, rows.clamp(min=0)[:, None])[:, 0]
        is_kept = (rows >= 0) & (q >= least_q[request, batch.output_index[slots] + level])
        return torch.where(temperature > 0, is_kept, is_likeliest(logits, slots, level))

    return judge


def valid_drafts(grammar: Grammar, recording: Recording, chains: Sequence[Sequence[int]]) -> list[int]:
    """For each slot from which a round can start, how many of its drafts the grammar takes."""
    output = recording.output_ids()
    if grammar.valid_length(output) < len(output):  # a logged answer that was not written under it
        return list(map(len, chains))
    return [grammar.valid_length([*output[:known], *chain]) - known for known, chain in enumerate(chains, 1)]
