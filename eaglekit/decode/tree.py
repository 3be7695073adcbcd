"""EAGLE-2's dynamic draft tree, which is SGLang's too: widen the likeliest nodes, then keep the likeliest of all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.decode.draft_model import DraftModel
from eaglekit.recipe.options import Tree

# Runs the drafter on one level: its number, tokens [S, w], states [S, w, H], and which of the nodes run so far
# each one sees, [S, w, level * w]. Gives the head's inputs and the states to feed back, both [S * w, H].
Expand = Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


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


def _likeliest(model: DraftModel, outputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
    tops = [model.logits(outputs[span]).float().log_softmax(-1).topk(width) for span in model.spans(len(outputs))]
    return torch.cat([top.values for top in tops]), model.ids[torch.cat([top.indices for top in tops])]


def grow_tree(model: DraftModel, shape: Tree, roots: Tensor, outputs: Tensor, states: Tensor, expand: Expand) -> Drafts:
    """From the root tokens [S], and the drafter's outputs and states at their slots."""
    slots, width, place = len(roots), min(shape.top_k, len(model.ids)), model.place
    rows, own = (
        place.arange(slots)[:, None],
        torch.eye(width, dtype=torch.bool, device=place.device).expand(slots, -1, -1),
    )
    scores, tokens = _likeliest(model, outputs, width)
    # Every candidate so far, root first, as columns of score, token, parent and depth.
    none = torch.zeros_like(tokens[:, :1])
    columns = [
        (none.float(), roots[:, None], none - 1, none),
        (scores, tokens, none.expand(-1, width), none.expand(-1, width) + 1),
    ]
    nodes, states, lineage = 1 + place.arange(width).expand(slots, -1), states[:, None].expand(-1, width, -1), own
    for level in range(1, shape.steps):
        outputs, states = expand(level, tokens, states, lineage)
        gains, children = (part.view(slots, width * width) for part in _likeliest(model, outputs, width))
        totals = scores.repeat_interleave(width, 1) + gains
        columns.append((totals, children, nodes.repeat_interleave(width, 1), torch.full_like(children, level + 1)))
        scores, best = totals.topk(width)
        tokens, nodes = children.gather(1, best), 1 + width + (level - 1) * width * width + best
        states = states.view(slots, width, -1)[rows, best // width]
        lineage = torch.cat([lineage[rows, best // width], own], 2)
    scores, tokens, parents, depth = (torch.cat(column, 1) for column in zip(*columns, strict=True))
    # A child never outscores its parent, and a stable sort settles ties for the parent.
    kept = scores.sort(dim=1, descending=True, stable=True).indices[:, : shape.tokens].sort(1).values
    renumbered = torch.searchsorted(kept, parents.gather(1, kept))
    return Drafts(tokens.gather(1, kept), renumbered.masked_fill(kept == 0, -1), depth.gather(1, kept))
