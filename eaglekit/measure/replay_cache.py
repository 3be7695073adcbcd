"""The drafter's cache in a replay, where every slot drafts at once.

A slot's drafts attend to the observed keys up to that slot, and to their own chain or branch, as they would in an
engine's cache. The observed keys are held once for each request, and each slot's own keys apart from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from eaglekit.measure.replay_batch import ReplayBatch
from eaglekit.models.device import ByDevice
from eaglekit.models.layers import DraftStep
from eaglekit.models.proposer import Images, Nodes, Proposer, State
from eaglekit.runner.attention import tempered_queries
from eaglekit.runner.caches import additive_mask, within_pattern
from eaglekit.spec.drafter import Drafter

_SCORES_AT_ONCE = ByDevice(cpu=1 << 22, accelerator=1 << 28)  # bounds attention's memory at any context length


@dataclass(frozen=True, slots=True, kw_only=True)
class _Block:
    """The queries of some slots, padded to the same count for every request."""

    chosen: Tensor  # which of the slots these are
    request: Tensor  # for each of those, its row
    rank: Tensor  # and its place in the row
    queries: Tensor  # [requests, kv heads, count * w * group, d]
    mask: Tensor  # [requests, 1, count * w * group, longest]
    slot_shape: tuple[int, int]  # w and group

    def unpad(self, results: Tensor) -> Tensor:
        """From the shape of `queries` to [chosen, w, kv heads, group, d]."""
        by_slot = torch.unflatten(results, 2, (-1, *self.slot_shape))
        return by_slot[self.request, :, self.rank].transpose(1, 2)


class ObservedKeys:
    """For each layer, the keys and values of every slot, [requests, kv heads, longest, d]."""

    def __init__(self, drafter: Drafter, batch: ReplayBatch) -> None:
        self.batch = batch
        self.patterns = drafter.attention.patterns
        self.positions = batch.positions(multimodal=bool(drafter.attention.rope.sections))
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def _padded(self, flat: Tensor) -> Tensor:
        batch = self.batch
        _, num_heads, head_dim = flat.shape
        store = flat.new_zeros(len(batch.recordings), num_heads, batch.longest, head_dim)
        store[batch.request, :, batch.index] = flat
        return store

    def _mask(self, indices: Tensor, layer: int, level: int) -> Tensor:
        keys = self.batch.placement.arange(self.batch.longest)
        slots = indices[..., None]
        visible = within_pattern(keys <= slots, self.patterns[layer], queries=slots + level, keys=keys)
        return additive_mask(visible, self.batch.placement.dtype)

    def blocks(self, slots: Tensor, queries: Tensor, *, layer: int, level: int) -> Iterator[_Block]:
        """Pad queries [S, w, kv heads, group, d] by request, a bounded number for each at a time."""
        batch = self.batch
        _, width, num_kv_heads, group, _ = queries.shape
        requests = len(batch.recordings)
        request = batch.request[slots]
        rank = batch.placement.arange(len(slots)) - torch.searchsorted(request, request)
        most = int(rank.max()) + 1
        scores_for_a_rank = requests * batch.longest * width * num_kv_heads * group
        step = max(1, _SCORES_AT_ONCE.on(batch.placement) // scores_for_a_rank)
        for start in range(0, most, step):
            chosen = ((rank >= start) & (rank < start + step)).nonzero()[:, 0]
            places = (request[chosen], rank[chosen] - start)
            count = min(step, most - start)
            padded = queries.new_zeros(requests, count, *queries.shape[1:]).index_put_(places, queries[chosen])
            indices = rank.new_zeros(requests, count).index_put_(places, batch.index[slots[chosen]])
            yield _Block(
                chosen=chosen,
                request=places[0],
                rank=places[1],
                queries=padded.movedim(3, 1).flatten(2, 4),
                mask=self._mask(indices, layer, level).repeat_interleave(width * group, 1)[:, None],
                slot_shape=(width, group),
            )

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the keys and values of all slots. The queries are those of all, or only of those that start rounds."""
        batch = self.batch
        stores = self.layers[layer] = (self._padded(keys), self._padded(values))
        slots = batch.placement.arange(len(keys)) if len(queries) == len(keys) else batch.round_slots
        queries = tempered_queries(queries, batch.index[slots], self.patterns[layer])
        grouped = queries[:, None].unflatten(2, (keys.shape[1], -1))
        mixed = torch.empty_like(grouped)
        for block in self.blocks(slots, grouped, layer=layer, level=0):
            results = torch.nn.functional.scaled_dot_product_attention(block.queries, *stores, block.mask)
            mixed[block.chosen] = block.unpad(results)
        return mixed.flatten(1, 3)


def observe_batch(model: Proposer, batch: ReplayBatch) -> tuple[State, ObservedKeys]:
    """Gives the state of each slot from which a round can start."""
    observed = ObservedKeys(model.drafter, batch)
    tokens = batch.following_tokens()
    images = None
    if model.image_token is not None:
        is_in_prompt = batch.output_index <= 0
        images = Images((tokens == model.image_token) & is_in_prompt, batch.features(0).roll(-1, 0))
    features = torch.stack([batch.features(boundary) for boundary in model.drafter.method.boundaries], dim=1)
    step = DraftStep(observed.positions, observed.attend, wanted=batch.round_slots)
    return model.observe(tokens, features, step, images), observed


def _attend_block(block: _Block, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The mixed values, and the logarithm of the total weight behind them."""
    scores = (block.queries @ keys.transpose(2, 3)).add_(block.mask)
    peak = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)  # a window may hide every key
    weights = scores.sub_(peak).exp_()
    total = weights.sum(-1, keepdim=True, dtype=torch.float32)
    mixed = weights @ values / total.clamp(min=1)
    return block.unpad(mixed), block.unpad(total.log() + peak)


class ReplayCache:
    """Drafting from some of the observed slots."""

    def __init__(self, observed: ObservedKeys, slots: Tensor) -> None:
        self.observed = observed
        self.slots = slots
        self._own: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, each [S, nodes, kv heads, d]

    def extend(self, level: int, nodes: Nodes) -> DraftStep:
        if nodes.kept is not None:
            self.slots = self.slots[nodes.kept]
            self._own = {layer: (keys[nodes.kept], values[nodes.kept]) for layer, (keys, values) in self._own.items()}
        count, width = nodes.tokens.shape
        lineage = nodes.lineage
        if lineage is None:
            lineage = nodes.tokens.new_ones(count, 1, level, dtype=torch.bool)
        positions = (self.observed.positions[..., self.slots] + level).repeat_interleave(width, -1)
        return DraftStep(positions, partial(self._attend, level=level, lineage=lineage))

    def _store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        keys = keys.unflatten(0, (len(self.slots), -1))
        values = values.unflatten(0, (len(self.slots), -1))
        if layer in self._own:
            earlier_keys, earlier_values = self._own[layer]
            keys = torch.cat([earlier_keys, keys], dim=1)
            values = torch.cat([earlier_values, values], dim=1)
        self._own[layer] = (keys, values)

    def _attend_own(self, layer: int, queries: Tensor, *, level: int, lineage: Tensor) -> tuple[Tensor, Tensor]:
        """Over each slot's own nodes. Gives what `_attend_block` does."""
        batch = self.observed.batch
        keys, values = self._own[layer]
        _, width, nodes = lineage.shape
        index = batch.index[self.slots][:, None, None]
        node_levels = 1 + batch.placement.arange(nodes) // width
        visible = within_pattern(
            lineage, self.observed.patterns[layer], queries=index + level, keys=index + node_levels
        )
        scores = torch.einsum("swkgd,snkd->swkgn", queries, keys).float()
        scores = scores + additive_mask(visible, torch.float32)[:, :, None, None]
        mixed = torch.einsum("swkgn,snkd->swkgd", scores.softmax(-1).to(values.dtype), values)
        return mixed, scores.logsumexp(-1, keepdim=True)

    def _attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, *, level: int, lineage: Tensor
    ) -> Tensor:
        """In two parts, over the slot's own nodes and over the observed keys, joined by their total weights."""
        count, width, _ = lineage.shape
        self._store(layer, keys, values)
        indices = (self.observed.batch.index[self.slots] + level).repeat_interleave(width)
        queries = tempered_queries(queries, indices, self.observed.patterns[layer]) * queries.shape[-1] ** -0.5
        grouped = queries.unflatten(1, (keys.shape[1], -1)).unflatten(0, (count, width))
        mixed, own_total = self._attend_own(layer, grouped, level=level, lineage=lineage)
        for block in self.observed.blocks(self.slots, grouped, layer=layer, level=level):
            from_observed, observed_total = _attend_block(block, *self.observed.layers[layer])
            share = torch.sigmoid(observed_total - own_total[block.chosen])
            mixed[block.chosen] = (share * from_observed + (1 - share) * mixed[block.chosen]).to(mixed.dtype)
        return mixed.flatten(0, 1).flatten(1, 2)
