"""The indexers of sparse attention, which choose the keys that each query attends to.

transformers' own take a whole sequence and its cache. These take its place in the layer: they use its weights, keep
the tokens' queries and keys for the draft cache, and hand the layer a choice that nothing reads.
"""

import sys
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from eaglekit.nn.mixing import best_of


class Indexer(ABC):
    queries: Tensor  # [T, heads, d], of the current pass
    keys: Tensor  # [T, 1, d]

    def __init__(self, module: Any) -> None:
        self._module = module
        self._family = sys.modules[type(module).__module__]
        module.forward = self.keep

    @abstractmethod
    def keep(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def choose(self, queries: Tensor, keys: Tensor, visible: Tensor, *, indices: Tensor, key_indices: Tensor) -> Tensor:
        """Narrow `visible` to [B, kv heads or 1, Q, L]. The queries are [B, Q, heads, d], and the keys [B, L, d]."""


class TokenIndexer(Indexer):
    """DeepSeek's and GLM's. A query's last channel is the weight of its head."""

    def keep(self, hidden_states: Tensor, *_: Any, **given: Any) -> Tensor:
        module, rotated = self._module, self._module.qk_rope_head_dim
        queries = module.wq_b(given["q_resid"]).unflatten(-1, (module.n_heads, -1))
        keys = module.k_norm(module.wk(hidden_states))[:, :, None]
        pairs_neighbours = module.config.model_type == "glm_moe_dsa"
        rotate = self._family.apply_rotary_pos_emb_interleave if pairs_neighbours else self._family.apply_rotary_pos_emb
        turned = rotate(queries[..., :rotated], keys[..., :rotated], *given["position_embeddings"], unsqueeze_dim=2)
        weights = module.weights_proj(hidden_states.to(module.weights_proj.weight.dtype)).to(queries.dtype)
        self.queries = torch.cat([turned[0], queries[..., rotated:], weights[..., None]], dim=-1)[0]
        self.keys = torch.cat([turned[1], keys[..., rotated:]], dim=-1)[0]
        return hidden_states.new_zeros(1, 1, 1, dtype=torch.long)

    def choose(self, queries: Tensor, keys: Tensor, visible: Tensor, *, indices: Tensor, key_indices: Tensor) -> Tensor:
        by_head = torch.einsum("bqhd,bld->bqhl", queries[..., :-1].float(), keys.float()).relu_()
        scores = torch.einsum("bqhl,bqh->bql", by_head, queries[..., -1].float())
        return (visible & best_of(scores.masked_fill_(~visible, -torch.inf), self._module.index_topk))[:, None]


class BlockIndexer(Indexer):
    """MiniMax's. Each kv head takes the nearest blocks of keys, and those whose best key scores highest."""

    def keep(self, hidden_states: Tensor, *given: Any, **_: Any) -> tuple[None, Tensor]:
        module, size = self._module, self._module.head_dim
        queries = module.q_norm(module.q_proj(hidden_states).unflatten(-1, (-1, size)))
        keys = module.k_norm(module.k_proj(hidden_states)[:, :, None])
        cos, sin = (table[..., :size] for table in given[0])
        (self.queries,), (self.keys,) = self._family.apply_rotary_pos_emb(queries, keys, cos, sin, unsqueeze_dim=2)
        return None, hidden_states.new_zeros(1, 1, 1, 1, dtype=torch.long)

    def choose(self, queries: Tensor, keys: Tensor, visible: Tensor, *, indices: Tensor, key_indices: Tensor) -> Tensor:
        module = self._module
        blocks = key_indices // module.block_size
        is_near = indices // module.block_size - blocks < module.local_blocks
        scores = torch.einsum("bqhd,bld->bhql", queries.float(), keys.float())
        scores = scores.masked_fill_(is_near[:, None], torch.inf).masked_fill_(~visible[:, None], -torch.inf)
        block_of_key = blocks[:, None].expand_as(scores)
        by_block = scores.new_full((*scores.shape[:-1], int(blocks.max()) + 1), -torch.inf)
        by_block.scatter_reduce_(-1, block_of_key, scores, "amax")
        return visible[:, None] & best_of(by_block, module.topk_blocks).gather(-1, block_of_key)


def take_over_indexer(attention: Any) -> Indexer | None:
    if not (module := getattr(attention, "indexer", None)):
        return None
    return BlockIndexer(module) if hasattr(module, "block_size") else TokenIndexer(module)
