"""Choosing tokens. Each request has random numbers of its own, one for each output position, so that its answer
depends on neither the batch, the number of processes, nor whether a drafter is running."""

import math
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from eaglekit.files.dtypes import Array
from eaglekit.models.device import Placement
from eaglekit.runner.answers import RequestKey
from eaglekit.runner.settings import Settings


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
