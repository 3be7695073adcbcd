"""The drafter's cache in the live loop: one row for each request, as in an engine. It shares nothing with the replay's
cache, so that each checks the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from eaglekit.drafters.proposer import DraftStep, Images, Nodes, Observed, Proposer, State
from eaglekit.nn.attention import LayerAttention, attend, attend_by, store_only
from eaglekit.nn.cache_dtype import rounded
from eaglekit.nn.device import Placement
from eaglekit.nn.kv_cache import KVCache, Segment
from eaglekit.target.generate.prefill import Prefilled, plan_passes


def _step(model: Proposer, segments: Sequence[Segment], positions: Tensor, cache_dtype: str | None) -> DraftStep:
    def attend_in_layer(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        how = LayerAttention(layer, model.patterns[layer])
        return attend(
            segments, how, queries=queries, keys=rounded(keys, cache_dtype), values=rounded(values, cache_dtype)
        )

    def store(layer: int, keys: Tensor, values: Tensor) -> None:
        store_only(segments, layer, rounded(keys, cache_dtype), rounded(values, cache_dtype))

    return DraftStep(positions, attend_in_layer, partial(attend_by, segments), store=store)


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveCache:
    """The drafter's caches, as they stand in one round."""

    model: Proposer
    caches: KVCache
    cache_dtype: str | None
    last: Tensor  # [B]: the index of the token that the target chose last; the slot before it has been observed
    token: Tensor  # [B]: that token
    shift: Tensor  # [B]: see `Prefilled.shifts`
    bounds: Sequence[int]  # for each row, a number above `last` that the host knows

    def _step_at(self, segments: Sequence[Segment], indices: Tensor) -> DraftStep:
        positions = indices + self.shift[:, None] if self.model.uses_mrope else indices
        return _step(self.model, segments, positions.flatten(), self.cache_dtype)

    def extend(self, level: int, nodes: Nodes) -> DraftStep:
        indices = (self.last[:, None] - 1 + level).expand_as(nodes.tokens)
        if nodes.lineage is None:
            return self._step_at(self.caches.causal(indices, [bound + level for bound in self.bounds]), indices)
        rows, width, node_count = nodes.lineage.shape
        depth = (torch.arange(node_count, device=indices.device) // width).expand(rows, -1)
        return self._step_at(
            self.caches.tree(self.last, depth=depth, lineage=nodes.lineage, bounds=self.bounds), indices
        )

    def block(self, rows: int) -> tuple[Tensor, DraftStep]:
        return self.token, self.rewind(rows)

    def rewind(self, count: int) -> DraftStep:
        """For observing `count` slots from `last`. Their keys take the place of the drafts'."""
        indices = self.last[:, None] + torch.arange(count, device=self.last.device)
        return self._step_at(self.caches.causal(indices, [bound + count for bound in self.bounds]), indices)


def following_tokens(prompt: Tensor, first: Tensor) -> Tensor:
    """For each slot of a prompt. The last takes the first token of the answer."""
    return torch.cat([prompt[1:], first[None]])


def _prompt_images(image_token: int, tokens: Tensor, hidden_states: Tensor) -> Images:
    is_image = tokens == image_token
    is_image[-1] = False  # the answer's first token
    return Images(is_image, hidden_states[:, -1].roll(-1, 0))


def observe_prompts(
    model: Proposer,
    caches: KVCache,
    *,
    tokens: Sequence[Tensor],
    following: Sequence[Tensor],
    start: Prefilled,
    placement: Placement,
    cache_dtype: str | None,
) -> State:
    """Gives the state of each prompt's last slot."""
    multimodal = start.positions if model.uses_mrope else [None] * len(tokens)
    by_row = []
    if model.image_token is not None:
        by_row = [_prompt_images(model.image_token, *row) for row in zip(following, start.hidden_states, strict=True)]
    ends: dict[int, State] = {}
    for each in plan_passes(caches, list(map(len, tokens))):
        images = None
        if by_row:
            images = Images(each.gather([row.is_image for row in by_row]), each.gather([row.embeds for row in by_row]))
        step = _step(model, each.segments, each.positions(multimodal, placement), cache_dtype)
        observed = Observed(
            tokens=each.gather(tokens),
            following=each.gather(following),
            hidden_states=each.gather(start.hidden_states),
            images=images,
        )
        state = model.observe(observed, step)
        for (row, outputs), (_, hidden) in zip(each.split(state.outputs), each.split(state.hidden), strict=True):
            ends[row] = State(outputs[-1].clone(), hidden[-1].clone())
    states = [ends[row] for row in range(len(tokens))]
    return State(torch.stack([each.outputs for each in states]), torch.stack([each.hidden for each in states]))
