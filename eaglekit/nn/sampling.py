"""Choosing tokens. Each row of a batch has its own request's sampler."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.tensors import Array
from eaglekit.nn.device import Placement
from eaglekit.options import Sampling


class Stream(IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


@dataclass(frozen=True, slots=True)
class Sampler:
    """One request's settings and random numbers. There is a number for each output position, so that its answer
    depends on neither the batch, the number of processes, nor whether a drafter is running."""

    sampling: Sampling
    request: tuple[int, int]  # its conversation and turn

    def uniforms(self, stream: Stream, count: int) -> Array:
        """In (0, 1]."""
        return 1 - np.random.default_rng([self.sampling.seed, stream, *self.request]).random(count, np.float32)


def uniforms(samplers: Sequence[Sampler], stream: Stream, count: int, placement: Placement) -> Tensor:
    """[rows, count]."""
    return placement.sent(torch.from_numpy(np.stack([sampler.uniforms(stream, count) for sampler in samplers])))


def all_greedy(samplers: Sequence[Sampler]) -> bool:
    return all(sampler.sampling.greedy for sampler in samplers)


def tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    """The drafter's distribution: engines apply only the temperature to it."""
    if sampling.greedy:
        return torch.zeros_like(logits, dtype=torch.float32).scatter_(-1, logits.argmax(-1, keepdim=True), 1)
    return (logits.float() / sampling.temperature).softmax(-1)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """The target's, after temperature, top-k and top-p, in vLLM's order."""
    logits = logits.float()
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[..., -1:], -math.inf)
    probabilities = tempered(logits, sampling)
    if sampling.top_p < 1:
        ordered = probabilities.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1])).values
        kept = (ordered.cumsum(-1) - ordered < sampling.top_p).sum(-1, keepdim=True)
        probabilities = probabilities.masked_fill(probabilities < ordered.gather(-1, kept - 1), 0)
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    return probabilities


def by_row(probabilities: Callable[[Tensor, Sampling], Tensor], logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Apply `tempered` or `distribution` with each row's settings. Rows that share theirs take one call."""
    distinct = {sampler.sampling for sampler in samplers}
    if len(distinct) == 1:
        return probabilities(logits, distinct.pop())
    result = torch.empty_like(logits, dtype=torch.float32)
    for sampling in distinct:
        rows = [row for row, sampler in enumerate(samplers) if sampler.sampling == sampling]
        result[rows] = probabilities(logits[rows], sampling)
    return result


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the cumulative distribution of the last axis, which need not sum to one."""
    cumulative = weights.cumsum(-1)
    found = torch.searchsorted(cumulative, uniform[..., None] * cumulative[..., -1:])
    return found[..., 0].clamp(max=weights.shape[-1] - 1)


def choose(logits: Tensor, samplers: Sequence[Sampler], uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The target's tokens, and the probability with which each was chosen."""
    if all_greedy(samplers):
        return logits.max(-1).indices, torch.ones_like(uniform)
    probabilities = by_row(distribution, logits, samplers)
    tokens = draw(probabilities, uniform)
    return tokens, probabilities.gather(-1, tokens[..., None])[..., 0]


def is_kept(p: Tensor, q: Tensor, uniform: Tensor) -> Tensor:
    """With probability min(1, p / q), for the probabilities of the drafted tokens."""
    return uniform * q <= p


def leftover(p: Tensor, q: Tensor) -> Tensor:
    """What a token is drawn from after a rejection, up to a factor."""
    return (p - q).clamp(min=0)


def accept_sampled(
    drafts: Tensor, *, p: Tensor, q: Tensor, accepting: Tensor, drawing: Tensor
) -> tuple[Tensor, Tensor]:
    """Rejection sampling, which keeps the target's distribution p, [B, k + 1, V], whatever the drafter's q, [B, k, V].
    Gives the tokens that follow the root and each draft, valid up to the first rejection, and the count accepted."""
    at_drafts, after_last = p[:, :-1], p[:, -1:]
    drafted = drafts[..., None]
    kept = is_kept(at_drafts.gather(2, drafted)[..., 0], q.gather(2, drafted)[..., 0], accepting)
    redrawn = draw(torch.cat([leftover(at_drafts, q), after_last], dim=1), drawing)
    tokens = torch.cat([torch.where(kept, drafts, redrawn[:, :-1]), redrawn[:, -1:]], dim=1)
    return tokens, kept.cumprod(1).sum(1)
