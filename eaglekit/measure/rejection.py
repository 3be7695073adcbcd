"""Rejection sampling, which keeps the target's distribution p whatever the drafter's q."""

import torch
from torch import Tensor

from eaglekit.runner.sampling import draw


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
