"""Attention that a layer defines for itself, over whatever a cache lets its queries see."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Seen:
    """For Q queries in each of B rows. The keys that one query sees ascend by their index in the sequence."""

    keys: Tensor  # [B, kv heads, L, d]
    values: Tensor
    visible: Tensor  # [B, Q, L]: the query's own token, and all that lead to it
    query_indices: Tensor  # [B, Q, 1]
    key_indices: Tensor  # [B or 1, 1, L]

    @property
    def distance(self) -> Tensor:
        return self.query_indices - self.key_indices


Mix = Callable[[Tensor, Seen], Tensor]  # from queries, [B, Q, ...], to results, [B, Q, ...]


def earlier_values(lag: int) -> Mix:
    """Gives each token the value of the one `lag` before it. A token without one gets any."""

    def mix(_: Tensor, seen: Seen) -> Tensor:
        places = (seen.visible & (seen.distance == lag)).to(torch.uint8).argmax(-1, keepdim=True)
        return seen.values[:, 0].take_along_dim(places, 1)

    return mix


def softmax_mix(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The queries, [B, Q, heads, d], are scaled already. `visible` is [B, kv heads or 1, Q, L]. The scores are
    float32, as in fused kernels."""
    scores = torch.einsum("bqkgd,bkld->bkgql", queries.unflatten(2, (keys.shape[1], -1)).float(), keys.float())
    scores = scores.masked_fill_(~visible[:, :, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(keys.shape[1], -1, 1, 1))
    return torch.einsum("bkgql,bkld->bqkgd", scores.sub_(total).exp_().to(values.dtype), values).flatten(2, 3)


def best_of(scores: Tensor, count: int) -> Tensor:
    """Marks the highest scores along the last dimension. Among equal ones the earlier win."""
    order = scores.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order, True)
