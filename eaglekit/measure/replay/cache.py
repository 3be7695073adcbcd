"""The drafter's cache in a replay, where every slot drafts at once.

A slot's drafts attend to the observed keys up to that slot, and to their own chain or branch, as they would in an
engine's cache. The observed keys are held once for each request, and each slot's own keys apart from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from eaglekit.drafters.proposer import DraftStep, Images, Nodes, Observed, Proposer, State
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.mixing import OwnNodes, mix_by_request
from eaglekit.nn.attention import tempered_queries
from eaglekit.nn.buckets import round_down, round_up
from eaglekit.nn.cache_dtype import rounded
from eaglekit.nn.device import ByDevice
from eaglekit.nn.kv_cache import additive_mask, within_pattern
from eaglekit.nn.mixing import Mix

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

    def __init__(self, model: Proposer, batch: ReplayBatch, cache_dtype: str | None) -> None:
        self.cache_dtype = cache_dtype
        self.batch = batch
        self.patterns = model.patterns
        self.positions = batch.positions(multimodal=model.uses_mrope)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def _padded(self, flat: Tensor) -> Tensor:
        batch = self.batch
        _, num_heads, head_dim = flat.shape
        store = flat.new_zeros(len(batch.recordings), num_heads, batch.longest, head_dim)
        store[batch.request, :, batch.index] = flat
        return store

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Of all slots."""
        self.layers[layer] = (
            self._padded(rounded(keys, self.cache_dtype)),
            self._padded(rounded(values, self.cache_dtype)),
        )

    def mix(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mix: Mix) -> Tensor:
        self.layers[layer] = (self._padded(keys), self._padded(values))
        return mix_by_request(
            self.batch, self.layers[layer], self.batch.placement.arange(len(keys)), queries, mix, None
        )

    def _mask(self, indices: Tensor, layer: int, levels: Tensor, width: int) -> Tensor:
        """[requests, count * w, longest]."""
        keys = self.batch.placement.arange(self.batch.longest)
        slots = indices[..., None, None]
        visible = within_pattern(keys <= slots, self.patterns[layer], queries=slots + levels[:, None], keys=keys)
        return additive_mask(visible, self.batch.placement.dtype).expand(-1, -1, width, -1).flatten(1, 2)

    def blocks(self, slots: Tensor, queries: Tensor, *, layer: int, levels: Tensor) -> Iterator[_Block]:
        """Pad queries [S, w, kv heads, group, d] by request, a bounded number for each at a time.

        `levels` is [w], or [1] if they are alike: how far past its slot each query lies."""
        batch = self.batch
        _, width, num_kv_heads, group, _ = queries.shape
        requests = len(batch.recordings)
        request = batch.request[slots]
        rank = batch.placement.arange(len(slots)) - torch.searchsorted(request, request)
        most = round_up(int(rank.max()) + 1, batch.placement)
        scores_for_a_rank = requests * batch.longest * width * num_kv_heads * group
        step = max(1, _SCORES_AT_ONCE.on(batch.placement) // scores_for_a_rank)
        step = round_down(step, batch.placement)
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
                mask=self._mask(indices, layer, levels, width).repeat_interleave(group, 1)[:, None],
                slot_shape=(width, group),
            )

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store the keys and values of all slots. The queries are those of all, or only of those that start rounds."""
        batch = self.batch
        self.store(layer, keys, values)
        slots = batch.placement.arange(len(keys)) if len(queries) == len(keys) else batch.round_slots
        queries = tempered_queries(queries, batch.index[slots], self.patterns[layer])
        grouped = queries[:, None].unflatten(2, (keys.shape[1], -1))
        mixed: Tensor = grouped.new_empty(*grouped.shape[:-1], values.shape[-1])
        for block in self.blocks(slots, grouped, layer=layer, levels=batch.placement.arange(1)):
            results = torch.nn.functional.scaled_dot_product_attention(block.queries, *self.layers[layer], block.mask)
            mixed[block.chosen] = block.unpad(results)
        return mixed.flatten(1, 3)


def observe_batch(model: Proposer, batch: ReplayBatch, cache_dtype: str | None = None) -> tuple[State, ObservedKeys]:
    """Gives the state of each slot from which a round can start."""
    keys, following = ObservedKeys(model, batch, cache_dtype), batch.following_tokens()
    by_layer = [batch.hidden_states(layer_id) for layer_id in model.spec.layer_ids]
    hidden_states = torch.stack(by_layer, dim=1) if by_layer else following.new_empty(len(following), 0, 0)
    images = None
    if model.image_token is not None:
        is_in_prompt = batch.output_index <= 0
        images = Images((following == model.image_token) & is_in_prompt, by_layer[-1].roll(-1, 0))
    observed = Observed(tokens=batch.tokens(), following=following, hidden_states=hidden_states, images=images)
    return model.observe(
        observed, DraftStep(keys.positions, keys.attend, keys.mix, batch.round_slots, keys.store)
    ), keys


def _attend_block(block: _Block, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The mixed values, and the logarithm of the total weight behind them."""
    scores = (block.queries @ keys.float().transpose(2, 3)).add_(block.mask)
    peak = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)  # a window may hide every key
    weights = scores.sub_(peak).exp_()
    total = weights.sum(-1, keepdim=True)
    mixed = weights.to(values.dtype) @ values / total.clamp(min=1)
    return block.unpad(mixed), block.unpad(total.log() + peak)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Reach:
    """Where the w new nodes of each slot lie, and which of its nodes they see."""

    levels: Tensor  # [w], or [1] if they are alike: positions past the slot
    node_levels: Tensor  # [nodes]: the same, for all its nodes so far
    lineage: Tensor  # [S, w, nodes]

    def past(self, of_slots: Tensor) -> Tensor:
        """From the slots' positions, [..., S], to those of the new nodes, [..., S * w]."""
        positions = of_slots[..., None] + self.levels
        return positions.expand(*of_slots.shape, self.lineage.shape[1]).flatten(-2)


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
        arange = self.observed.batch.placement.arange
        levels, node_levels = arange(level, level + 1), 1 + arange(lineage.shape[2]) // width
        return self._step(_Reach(levels=levels, node_levels=node_levels, lineage=lineage))

    def block(self, rows: int) -> tuple[Tensor, DraftStep]:
        levels = self.observed.batch.placement.arange(1, rows + 1)
        lineage = (levels <= levels[:, None]).expand(len(self.slots), -1, -1)
        anchors = self.observed.batch.true_tokens(self.slots, -1)
        return anchors, self._step(_Reach(levels=levels, node_levels=levels, lineage=lineage))

    def _step(self, reach: _Reach) -> DraftStep:
        positions = reach.past(self.observed.positions[..., self.slots])
        return DraftStep(positions, partial(self._attend, reach=reach), partial(self._mix, reach=reach))

    def _store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        keys, values = (part.unflatten(0, (len(self.slots), len(part) // len(self.slots))) for part in (keys, values))
        if layer in self._own:
            earlier_keys, earlier_values = self._own[layer]
            keys = torch.cat([earlier_keys, keys], dim=1)
            values = torch.cat([earlier_values, values], dim=1)
        self._own[layer] = (keys, values)

    def _mix(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mix: Mix, *, reach: _Reach) -> Tensor:
        self._store(layer, keys, values)
        keys, values = self._own[layer]
        own = OwnNodes(
            keys=keys, values=values, lineage=reach.lineage, level=reach.levels, node_levels=reach.node_levels
        )
        return mix_by_request(self.observed.batch, self.observed.layers[layer], self.slots, queries, mix, own)

    def _attend_own(self, layer: int, queries: Tensor, reach: _Reach) -> tuple[Tensor, Tensor]:
        """Over each slot's own nodes. Gives what `_attend_block` does."""
        keys, values = self._own[layer]
        pattern, index = self.observed.patterns[layer], self.observed.batch.index[self.slots][:, None, None]
        lineage = torch.ones_like(reach.lineage) if pattern.bidirectional else reach.lineage
        visible = within_pattern(
            lineage, pattern, queries=index + reach.levels[:, None], keys=index + reach.node_levels
        )
        scores = torch.einsum("swkgd,snkd->swkgn", queries, keys.float())
        scores = scores + additive_mask(visible, torch.float32)[:, :, None, None]
        mixed = torch.einsum("swkgn,snkd->swkgd", scores.softmax(-1).to(values.dtype), values)
        return mixed, scores.logsumexp(-1, keepdim=True)

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, *, reach: _Reach) -> Tensor:
        """In two parts, over the slot's own nodes and over the observed keys, joined by their total weights. The
        scores are float32, as in fused kernels: near 20, bfloat16 would move a weight by 3%."""
        self._store(layer, rounded(keys, self.observed.cache_dtype), rounded(values, self.observed.cache_dtype))
        indices = reach.past(self.observed.batch.index[self.slots])
        queries = tempered_queries(queries, indices, self.observed.patterns[layer]).float() * queries.shape[-1] ** -0.5
        grouped = queries.unflatten(1, (keys.shape[1], -1)).unflatten(0, reach.lineage.shape[:2])
        mixed, own_total = self._attend_own(layer, grouped, reach)
        for block in self.observed.blocks(self.slots, grouped, layer=layer, levels=reach.levels):
            from_observed, observed_total = _attend_block(block, *self.observed.layers[layer])
            share = torch.sigmoid(observed_total - own_total[block.chosen])
            mixed[block.chosen] = (share * from_observed + (1 - share) * mixed[block.chosen]).to(mixed.dtype)
        return mixed.flatten(0, 1).flatten(1, 2)
