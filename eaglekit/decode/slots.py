"""The drafter over recorded answers, with every slot in parallel.

Slot t pairs the feature at t with token t + 1, sits at position t, and predicts token t + 2. Its later steps attend
to step 0's keys up to t and to their own chain or branch, as they would in an engine's cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eaglekit.decode.attention import additive, tuned_queries, within_reach
from eaglekit.decode.device import Place
from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.trace import Recording
from eaglekit.drafter import Attention
from eaglekit.files.dtypes import Array
from eaglekit.files.tensors import from_array
from eaglekit.files.torch import to_torch

_SCORES_AT_ONCE = {True: 1 << 22, False: 1 << 28}  # by `on_cpu`; bounds attention's memory at any context length


def extend_positions(prompt: Array, length: int) -> Array:
    """Multimodal positions, [3, P], continued past the prompt: text counts on from the largest."""
    later = prompt.max() + 1 + np.arange(max(0, length - prompt.shape[1]))
    return np.concatenate([prompt, np.tile(later, (3, 1))], axis=1)[:, :length]


class Recorded:
    """A batch of recordings on the device, flat. It serves any number of drafters."""

    def __init__(self, recordings: Sequence[Recording], boundaries: Sequence[int], place: Place) -> None:
        self.recordings, self.boundaries, self.place = recordings, list(boundaries), place
        lengths = [recording.features.shape[1] for recording in recordings]
        tokens = [recording.tokens.array() for recording in recordings]
        request, order = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
        prompts = np.array([recording.answer.prompt_tokens for recording in recordings])
        starts = np.cumsum([0, *map(len, tokens)])
        self.longest = max(lengths)
        self.tokens = place.integers(np.concatenate(tokens))
        self.request, self.order = place.integers(request), place.integers(order)
        self.index = place.integers(starts[request] + order)  # of token t, in `tokens`
        self.output = place.integers(order + 2 - prompts[request])  # the output position that the slot predicts
        self.rounds = place.integers(np.flatnonzero(order >= prompts[request] - 1))  # slots where a round can start
        self._features: dict[int, Tensor] = {}

    def features(self, boundary: int) -> Tensor:
        if boundary not in self._features:
            row = self.boundaries.index(boundary)
            joined = np.concatenate([recording.features.read(row, row + 1)[0] for recording in self.recordings])
            self._features[boundary] = to_torch(from_array(joined)).to(self.place.device, self.place.dtype)
        return self._features[boundary]

    def positions(self, *, multimodal: bool) -> Tensor:
        if not multimodal or not any(recording.positions for recording in self.recordings):
            return self.order
        prompts = [r.positions.array() if r.positions else np.zeros((3, 1), np.int32) for r in self.recordings]
        lengths = (recording.features.shape[1] for recording in self.recordings)
        return self.place.integers(np.concatenate(list(map(extend_positions, prompts, lengths)), axis=1))


@dataclass(slots=True)
class Branches:
    """The slots still being drafted from, and for each layer the keys and values of their later steps."""

    slots: Tensor  # [S], into the flat batch
    own: dict[int, tuple[Tensor, Tensor]]  # each [S, nodes, kv heads, d]

    def keep(self, kept: Tensor) -> "Branches":
        return Branches(self.slots[kept], {layer: (k[kept], v[kept]) for layer, (k, v) in self.own.items()})


class Slots:
    """Runs step 0 on construction, leaving `outputs` and `states` for the slots where a round can start."""

    def __init__(self, model: DraftModel, batch: Recorded) -> None:
        self.model, self.batch = model, batch
        self._context: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, each [requests, kv heads, longest, d]
        self._positions = batch.positions(multimodal=bool(model.drafter.rope.sections))
        following = batch.tokens[batch.index + 1]
        embeds = model.embed(following)
        if model.image_token is not None:
            pictured = (following == model.image_token) & (batch.output <= 0)
            embeds = torch.where(pictured[:, None], batch.features(0).roll(-1, 0), embeds)
        states = model.project(torch.stack([batch.features(tap) for tap in model.drafter.boundaries], dim=1))
        self.outputs, self.states = model.step(embeds, states, self._positions, self._attend_first, batch.rounds)

    def _blocks(self, slots: Tensor, queries: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor, Tensor]]:
        """Pad queries [S, w, heads, d] by request, a bounded number for each at a time. Gives their indices, their
        places in the block, the block [requests, kv heads, count * w * group, d], and its slots [requests, count]."""
        batch, kv_heads = self.batch, self.model.drafter.kv_heads
        request, requests = batch.request[slots], len(batch.recordings)
        rank = batch.place.arange(len(slots)) - torch.searchsorted(request, request)
        most = int(rank.max()) + 1
        step = max(1, _SCORES_AT_ONCE[batch.place.on_cpu] // (requests * batch.longest * queries[0, ..., 0].numel()))
        for start in range(0, most, step):
            chosen = ((rank >= start) & (rank < start + step)).nonzero()[:, 0]
            at, count = (request[chosen], rank[chosen] - start), min(step, most - start)
            block = queries.new_zeros(requests, count, *queries.shape[1:]).index_put_(at, queries[chosen])
            order = rank.new_zeros(requests, count).index_put_(at, batch.order[slots[chosen]])
            folded = block.unflatten(3, (kv_heads, -1)).movedim(3, 1).flatten(2, 4)
            yield chosen, at, folded, order

    def _mask(self, order: Tensor, level: int, reach: Attention, repeats: int) -> Tensor:
        """[requests, 1, count * repeats, longest]."""
        keys = self.batch.place.arange(self.batch.longest)
        visible = within_reach(keys <= order[..., None], order[..., None] + level, keys, reach)
        return additive(visible, self.batch.place.dtype).repeat_interleave(repeats, 1)[:, None]

    def _attend_first(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch, reach = self.batch, self.model.drafter.attention[layer]
        stores = [
            new.new_zeros(len(batch.recordings), new.shape[1], batch.longest, new.shape[2]) for new in (keys, values)
        ]
        for store, new in zip(stores, (keys, values), strict=True):
            store[batch.request, :, batch.order] = new
        self._context[layer] = (stores[0], stores[1])
        slots = batch.rounds if layer == self.model.drafter.layers - 1 else batch.place.arange(len(keys))
        queries = tuned_queries(queries, batch.order[slots], reach)
        mixed, group = torch.empty_like(queries), queries.shape[1] // keys.shape[1]
        for chosen, (request, rank), block, order in self._blocks(slots, queries[:, None]):
            mask = self._mask(order, 0, reach, group)
            result = torch.nn.functional.scaled_dot_product_attention(block, stores[0], stores[1], mask)
            mixed[chosen] = result.unflatten(2, (-1, group))[request, :, rank].flatten(1, 2)
        return mixed

    def _attend_later(self, branches: Branches, level: int, lineage: Tensor, layer: int, *qkv: Tensor) -> Tensor:
        reach, (slots, width, nodes) = self.model.drafter.attention[layer], lineage.shape
        order = self.batch.order[branches.slots]
        queries = tuned_queries(qkv[0], (order + level).repeat_interleave(width), reach) * qkv[0].shape[-1] ** -0.5
        queries, keys, values = (part.unflatten(0, (slots, width)) for part in (queries, *qkv[1:]))
        if layer in branches.own:
            keys, values = (torch.cat(pair, 1) for pair in zip(branches.own[layer], (keys, values), strict=True))
        branches.own[layer] = (keys, values)
        # Attention in two parts, over the slot's own nodes and over step 0's keys, joined by their log-sum-exps.
        levels = 1 + self.batch.place.arange(nodes) // width
        visible = within_reach(lineage, order[:, None, None] + level, order[:, None, None] + levels, reach)
        grouped = queries.unflatten(2, (keys.shape[2], -1))  # [S, w, kv heads, group, d]
        own = (
            torch.einsum("swkgd,snkd->swkgn", grouped, keys).float()
            + additive(visible, torch.float32)[:, :, None, None]
        )
        mixed = torch.einsum("swkgn,snkd->swkgd", own.softmax(-1).to(values.dtype), values)
        own_total, (context_keys, context_values) = own.logsumexp(-1, keepdim=True), self._context[layer]
        for chosen, (request, rank), block, block_order in self._blocks(branches.slots, queries):
            shape = (-1, width, grouped.shape[3])
            scores = (block @ context_keys.transpose(2, 3)).add_(
                self._mask(block_order, level, reach, width * shape[2])
            )
            peak = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)  # a window may hide them all
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True, dtype=torch.float32)
            parts = (weights @ context_values / total.clamp(min=1), total.log() + peak)
            result, log_total = (part.unflatten(2, shape)[request, :, rank].transpose(1, 2) for part in parts)
            share = torch.sigmoid(log_total - own_total[chosen])
            mixed[chosen] = (share * result + (1 - share) * mixed[chosen]).to(mixed.dtype)
        return mixed.flatten(0, 1).flatten(1, 2)

    def advance(
        self, branches: Branches, level: int, tokens: Tensor, states: Tensor, lineage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One more step for tokens [S, w] and states [S, w, H]. Without a lineage, each slot holds a chain."""
        seen = tokens.new_ones(len(tokens), 1, level, dtype=torch.bool) if lineage is None else lineage
        positions = (self._positions[..., branches.slots] + level).repeat_interleave(tokens.shape[1], -1)
        return self.model.step(
            self.model.embed(tokens.flatten()),
            states.flatten(0, 1),
            positions,
            lambda layer, *qkv: self._attend_later(branches, level, seen, layer, *qkv),
        )

    def truth(self, slots: Tensor, step: int) -> Tensor:
        """The recorded token that this step of these slots should draft."""
        return self.batch.tokens[self.batch.index[slots] + 2 + step]
