"""Choosing tokens. Each request has random numbers of its own, one for each output position, so that its answer
depends on neither the batch, the number of processes, nor whether a drafter is running."""

import math
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.tensors import Array
from eaglekit.nn.device import Placement
from eaglekit.trace.identity import Settings
from eaglekit.trace.records import RequestKey


class Stream(IntEnum):
    TARGET = 0
    DRAFT = 1
    ACCEPT = 2


def uniforms_of(settings: Settings, stream: Stream, key: RequestKey, count: int) -> Array:
    """One request's, in (0, 1]."""
    return 1 - np.random.default_rng([settings.seed, stream, *key]).random(count, np.float32)


def uniforms(
    settings: Settings, stream: Stream, keys: Iterable[RequestKey], *, count: int, placement: Placement
) -> Tensor:
    """[requests, count]."""
    return placement.sent(torch.from_numpy(np.stack([uniforms_of(settings, stream, key, count) for key in keys])))


def tempered(logits: Tensor, settings: Settings) -> Tensor:
    """The drafter's distribution: engines apply only the temperature to it."""
    return (logits.float() / settings.temperature).softmax(-1)


def distribution(logits: Tensor, settings: Settings) -> Tensor:
    """The target's, after temperature, top-k and top-p, in vLLM's order."""
    logits = logits.float()
    if 0 < settings.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[..., -1:], -math.inf)
    probabilities = tempered(logits, settings)
    if settings.top_p < 1:
        ordered = probabilities.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1])).values
        kept = (ordered.cumsum(-1) - ordered < settings.top_p).sum(-1, keepdim=True)
        probabilities = probabilities.masked_fill(probabilities < ordered.gather(-1, kept - 1), 0)
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
    return probabilities


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Invert the cumulative distribution of the last axis, which need not sum to one."""
    cumulative = weights.cumsum(-1)
    found = torch.searchsorted(cumulative, uniform[..., None] * cumulative[..., -1:])
    return found[..., 0].clamp(max=weights.shape[-1] - 1)


def choose(logits: Tensor, settings: Settings, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The target's tokens, and the probability with which each was chosen."""
    if settings.greedy:
        return logits.max(-1).indices, torch.ones_like(uniform)
    probabilities = distribution(logits, settings)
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
    """For drafts [B, k] from q [B, k, V], against p [B, k + 1, V], with two sets of uniform numbers. Gives the tokens
    that follow the root and each draft, valid up to the first rejection, and the count accepted."""
    at_drafts, after_last = p[:, :-1], p[:, -1:]
    drafted = drafts[..., None]
    kept = is_kept(at_drafts.gather(2, drafted)[..., 0], q.gather(2, drafted)[..., 0], accepting)
    redrawn = draw(torch.cat([leftover(at_drafts, q), after_last], dim=1), drawing)
    tokens = torch.cat([torch.where(kept, drafts, redrawn[:, :-1]), redrawn[:, -1:]], dim=1)
    return tokens, kept.cumprod(1).sum(1)
