"""What a request does to the target's logits before a token is chosen: bias, penalties and a grammar's mask."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.tensors import Array
from eaglekit.nn.sampling import Sampler


def edits_logits(samplers: Sequence[Sampler]) -> bool:
    return any(sampler.sampling.needs_history or sampler.sampling.logit_bias for sampler in samplers)


def _barred(sampler: Sampler, output: Sequence[int]) -> list[int]:
    return sorted(sampler.stops) if len(output) < sampler.sampling.min_tokens else []


def _edits(sampler: Sampler, output: Sequence[int]) -> Array:
    """[4, tokens]: the ids that change; what is added to each; its repetition penalty; and what is added after that.

    vLLM adds the bias first and the other penalties last. SGLang does the reverse."""
    sampling = sampler.sampling
    written, counts = np.unique(np.asarray(output, np.int64), return_counts=True)
    repeated = written if sampling.as_sglang else np.union1d(written, sampler.prompt_vocabulary)
    biased = np.array([token for token, _ in sampling.logit_bias], np.int64)
    barred = np.array(_barred(sampler, output), np.int64)
    tokens = np.unique(np.concatenate([repeated, biased, barred]))
    bias, factor, penalty = np.zeros(len(tokens)), np.ones(len(tokens)), np.zeros(len(tokens))
    bias[tokens.searchsorted(biased)] = [value for _, value in sampling.logit_bias]
    factor[tokens.searchsorted(repeated)] = sampling.repetition_penalty
    penalty[tokens.searchsorted(written)] = -sampling.frequency_penalty * counts - sampling.presence_penalty
    penalty[tokens.searchsorted(barred)] = -math.inf
    return np.stack([tokens, penalty, factor, bias] if sampling.as_sglang else [tokens, bias, factor, penalty])


def _penalise(logits: Tensor, edits: dict[int, Array]) -> None:
    rows = np.repeat(list(edits), [each.shape[1] for each in edits.values()])
    joined = np.concatenate(list(edits.values()), axis=1)
    places = tuple(torch.from_numpy(np.stack([rows, joined[0].astype(np.int64)])).to(logits.device))
    before, factor, after = torch.from_numpy(joined[1:].astype(np.float32)).to(logits.device)
    values = logits[places] + before
    logits[places] = torch.where(values > 0, values / factor, values * factor) + after


def adjusted(logits: Tensor, samplers: Sequence[Sampler], outputs: Sequence[Sequence[int]]) -> Tensor:
    """`logits` is [N, vocabulary]. Each row has its request's sampler, and the output tokens that it follows."""
    if not edits_logits(samplers):
        return logits
    logits = logits.to(torch.float32, copy=True)
    rows = list(enumerate(zip(samplers, outputs, strict=True)))
    edits = {row: _edits(sampler, output) for row, (sampler, output) in rows if edits_logits([sampler])}
    _penalise(logits, edits)
    masks = {
        row: sampler.grammar.allowed(output, _barred(sampler, output))
        for row, (sampler, output) in rows
        if sampler.grammar
    }
    if allowed := {row: mask for row, mask in masks.items() if mask is not None}:
        ruled_out = ~torch.stack(list(allowed.values())).to(logits.device)
        logits[list(allowed)] = logits[list(allowed)].masked_fill(ruled_out, -math.inf)
    return logits
