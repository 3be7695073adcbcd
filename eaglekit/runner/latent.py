"""Latent attention, as in DeepSeek and Kimi, over a cache of the latents themselves.

transformers expands each token's latent into a key and a value for every head, which is some forty times as large.
The same two matrices can instead be applied to the queries and to the results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Attend = Callable[..., Tensor]  # takes `queries`, `keys` and `values`, each [T, heads, d]


def has_latents(attention: Any) -> bool:
    expansion = getattr(attention, "kv_b_proj", None)
    return type(expansion) is nn.Linear and expansion.bias is None and hasattr(attention, "qk_nope_head_dim")


class LatentAttention:
    def __init__(self, attention: Any) -> None:
        self._attention = attention
        self._latents: list[Tensor] = []
        attention.kv_b_proj.register_forward_pre_hook(self._keep)

    def _keep(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._latents[:] = args[:1]

    @property
    def cell_size(self) -> int:
        size: int = 2 * self._attention.kv_b_proj.in_features + self._attention.qk_rope_head_dim
        return size

    def attend(self, attend: Attend, queries: Tensor, expanded_keys: Tensor) -> Tensor:
        plain_size = self._attention.qk_nope_head_dim  # the rest of a query or key is rotated
        by_head = self._attention.kv_b_proj.weight.unflatten(0, (queries.shape[1], -1))
        to_keys, to_values = by_head[:, :plain_size], by_head[:, plain_size:]
        latents = self._latents.pop().reshape(len(queries), 1, -1)
        absorbed = torch.einsum("thd,hdl->thl", queries[..., :plain_size], to_keys)
        mixed = attend(
            queries=torch.cat([absorbed, queries[..., plain_size:]], dim=-1),
            keys=torch.cat([latents, expanded_keys[:, :1, plain_size:]], dim=-1),
            values=latents,
        )
        return torch.einsum("thl,hdl->thd", mixed, to_values)
