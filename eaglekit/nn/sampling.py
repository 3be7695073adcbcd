"""Choosing tokens. Each row of a batch has its own request's sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.tensors import Array
from eaglekit.nn.device import Placement
from eaglekit.nn.grammar import Grammar
from eaglekit.sampling import Sampling


class Stream(IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


@dataclass(frozen=True, slots=True, eq=False)
class Sampler:
    """One request's settings and random numbers. There is a number for each output position, so that its answer
    depends on neither the batch, the number of processes, nor whether a drafter is running."""

    sampling: Sampling
    request: tuple[int, int]  # its conversation and turn
    stops: frozenset[int] = frozenset()  # the tokens that end its answer
    prompt_vocabulary: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # for a repetition penalty
    grammar: Grammar | None = None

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


def _min_p(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.min_p:
        return probabilities
    return probabilities.masked_fill(probabilities < sampling.min_p * probabilities.amax(-1, keepdim=True), 0)


def _top_k(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if not 0 < sampling.top_k < probabilities.shape[-1]:
        return probabilities
    return probabilities.masked_fill(probabilities < probabilities.topk(sampling.top_k).values[..., -1:], 0)


def _top_p(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Of the weight that is left. No more than top-k tokens are kept in the end, so only those are sorted."""
    if sampling.top_p == 1:
        return probabilities
    size = probabilities.shape[-1]
    ordered = probabilities.topk(min(sampling.top_k or size, size)).values
    wanted = sampling.top_p * probabilities.sum(-1, keepdim=True)
    kept = (ordered.cumsum(-1) - ordered < wanted).sum(-1, keepdim=True)
    return probabilities.masked_fill(probabilities < ordered.gather(-1, kept - 1), 0)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """The target's, after the temperature and the filters, in the engine's order."""
    probabilities = tempered(logits, sampling)
    if sampling.greedy:
        return probabilities
    for narrowed in (_top_p, _top_k, _min_p) if sampling.as_sglang else (_min_p, _top_k, _top_p):
        probabilities = narrowed(probabilities, sampling)
    return probabilities / probabilities.sum(-1, keepdim=True)


def by_row(probabilities: Callable[[Tensor, Sampling], Tensor], logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Apply `tempered` or `distribution` with each row's settings. Rows that share theirs take one call."""
    groups: dict[object, list[int]] = {}
    for row, sampler in enumerate(samplers):
        own = sampler.sampling
        groups.setdefault((own.temperature, own.top_p, own.top_k, own.min_p), []).append(row)
    if len(groups) == 1:
        return probabilities(logits, samplers[0].sampling)
    result = torch.empty_like(logits, dtype=torch.float32)
    for rows in groups.values():
        result[rows] = probabilities(logits[rows], samplers[rows[0]].sampling)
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
