"""EAGLE-2's dynamic draft tree, which is SGLang's too: widen the likeliest nodes, then keep the likeliest of all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.drafters.proposer import DraftCache, Nodes, Proposer, State
from eaglekit.options import Tree


@dataclass(frozen=True, slots=True)
class Drafts:
    """Each is [S, nodes]. Node 0 is the root, the last token chosen; parents come before their children."""

    tokens: Tensor
    parents: Tensor
    depth: Tensor

    def lineage(self, steps: int) -> Tensor:
        """[S, nodes, nodes]: each node and its ancestors."""
        slots, nodes = self.tokens.shape
        node = torch.arange(nodes, device=self.tokens.device).expand(slots, nodes)
        marks = torch.zeros(slots, nodes, nodes, dtype=torch.bool, device=node.device)
        for _ in range(steps + 1):
            marks.scatter_(2, node[..., None], True)
            node = self.parents.clamp(min=0).gather(1, node)
        return marks

    def follow(self, steps: int, wanted: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Walk down while a child holds the token `wanted` after this many steps at this node. Gives the nodes
        passed, [S, steps + 1] with the last repeated, and the count of accepted drafts."""
        path = [torch.zeros_like(self.tokens[:, :1])]
        accepted = torch.zeros_like(self.tokens[:, 0])
        for step in range(steps):
            matches = (self.parents == path[-1]) & (self.tokens == wanted(step, path[-1]))
            found = matches.any(1) & (accepted == step)
            path.append(torch.where(found[:, None], matches.int().argmax(1, keepdim=True), path[-1]))
            accepted = accepted + found
        return torch.cat(path, 1), accepted


def tree_width(model: Proposer, shape: Tree) -> int:
    return min(shape.top_k, len(model.token_ids))


class _Grower:
    """Chooses each level's nodes for S slots, and keeps every candidate. A score is a path's log-probability."""

    def __init__(self, model: Proposer, width: int, roots: Tensor) -> None:
        self.model = model
        self.width = width
        zero = torch.zeros_like(roots[:, None])
        # The candidates, in parts of [S, count], the root first.
        self.scores = [zero.float()]
        self.tokens = [roots[:, None]]
        self.parents = [zero - 1]
        self.depth = [zero]
        # The nodes being widened: their numbers among the candidates, their scores, and the nodes that each sees.
        self.frontier = zero
        self.frontier_scores = zero.float()
        self.lineage = roots.new_zeros(len(roots), 1, 0, dtype=torch.bool)

    def _likeliest_children(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Their log-probabilities and tokens, each [S, frontier * width]."""
        tops = [logits.float().log_softmax(-1).topk(self.width) for _, logits in self.model.logits_in_parts(outputs)]
        gains = torch.cat([top.values for top in tops])
        tokens = self.model.token_ids[torch.cat([top.indices for top in tops])]
        return gains.view(len(self.frontier), -1), tokens.view(len(self.frontier), -1)

    def __call__(self, level: int, outputs: Tensor) -> Nodes:
        slot_count, frontier_size = self.frontier.shape
        first_number = sum(part.shape[1] for part in self.tokens)
        gains, tokens = self._likeliest_children(outputs)
        scores = self.frontier_scores.repeat_interleave(self.width, 1) + gains
        self.scores.append(scores)
        self.tokens.append(tokens)
        self.parents.append(self.frontier.repeat_interleave(self.width, 1))
        self.depth.append(torch.full_like(tokens, level + 1))

        self.frontier_scores, best = scores.topk(self.width)
        self.frontier = first_number + best
        slot = torch.arange(slot_count, device=best.device)[:, None]
        parent = best // self.width
        itself = torch.eye(self.width, dtype=torch.bool, device=best.device).expand(slot_count, -1, -1)
        self.lineage = torch.cat([self.lineage[slot, parent], itself], dim=2)
        return Nodes(tokens.gather(1, best), parents=(slot * frontier_size + parent).flatten(), lineage=self.lineage)

    def likeliest(self, count: int) -> Drafts:
        # A child never outscores its parent, and a stable sort settles ties for the parent.
        ranked = torch.cat(self.scores, 1).sort(dim=1, descending=True, stable=True).indices
        kept = ranked[:, :count].sort(1).values
        tokens, parents, depth = (
            torch.cat(parts, 1).gather(1, kept) for parts in (self.tokens, self.parents, self.depth)
        )
        renumbered = torch.searchsorted(kept, parents).masked_fill(kept == 0, -1)
        return Drafts(tokens, renumbered, depth)


def grow_tree(model: Proposer, shape: Tree, *, roots: Tensor, state: State, cache: DraftCache) -> Drafts:
    """From the root tokens, [S], and the drafter's state at their slots."""
    grower = _Grower(model, tree_width(model, shape), roots)
    model.propose(state, shape.steps, grower, cache)
    return grower.likeliest(shape.tokens)
