"""An MTP head as a proposer.

Where each step has its own module, module j at slot t reads token t + 1 + j, which is not known when slot t is
observed. So it runs j slots behind: with token u + 1 it takes its slot u - j, and recalls from the cache what the
module before gave one token earlier. Every module then reads the newest token, and drafting is an ordinary chain.
"""

import copy
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.proposer import (
    Choose,
    DraftCache,
    DraftStep,
    Observed,
    Proposer,
    ProposerSpec,
    State,
    propose_chain,
)
from eaglekit.drafters.spec.cost import mtp_cost
from eaglekit.drafters.spec.drafter import FINAL, stream_ids
from eaglekit.drafters.spec.footprint import head_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import tensors as lazy
from eaglekit.io.formats.torch import to_torch
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.nn.device import Placement
from eaglekit.target.load.residency import linear_within, room_for_weights
from eaglekit.target.mtp.attention import Drafting, recall
from eaglekit.target.mtp.module import HeadModule
from eaglekit.target.mtp.weights import stored_weight


def head_layer_ids(target: Target, maths: Maths) -> tuple[int, ...]:
    return stream_ids(target) or ((FINAL,) if maths.normed_input else (target.num_layers,))


class HeadModel(Proposer):
    def __init__(
        self,
        spec: ProposerSpec,
        head: Head,
        target: Target,
        *,
        maths: Maths,
        placement: Placement,
        cache_dtype: str | None,
        takes_images: bool,
    ) -> None:
        for shard in head.shards:
            head.source.fetch(shard)
        stored = fold_quantized(head.stored(), head.model.quantization)
        count = head.layer_count if maths.per_step else 1
        room = room_for_weights(placement) / (2 * count)  # half is for the layers, and half for the output layers
        self._modules = [
            HeadModule(head, index, stored, maths=maths, placement=placement, cache_dtype=cache_dtype, room=room)
            for index in range(count)
        ]
        self._head, self._maths, self._placement = head, maths, placement
        self._streams = len(head_layer_ids(target, maths))
        self._embedding = to_torch(target.require("embedding")).to(placement.device)
        loaded = cache(lambda weight: linear_within(weight, placement, room))
        self._outputs = [loaded(self._output_weight(module, stored, target)) for module in self._modules]
        self.spec = spec
        self.patterns = [module.attention.pattern for module in self._modules]
        self.token_ids = self.head_rows = placement.arange(target.vocab_size)
        self.uses_mrope = takes_images
        self.image_token = target.image_token if takes_images else None

    def running(self, spec: ProposerSpec, maths: Maths) -> "HeadModel":
        """The same weights, by maths that differ only in the inputs, the last norm or what is fed back."""
        other = copy.copy(self)
        other.spec, other._maths = spec, maths
        other._modules = [module.running(maths) for module in self._modules]
        return other

    def _output_weight(self, module: HeadModule, stored: Mapping[str, lazy.Tensor], target: Target) -> lazy.Tensor:
        own = module.parts.output
        if own and self._maths.own_output and f"{own}weight" in stored:
            return stored_weight(stored, own, (target.vocab_size, target.hidden_size))
        return target.require("head")

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].to(self._placement.dtype)

    def _step(self, embeds: Tensor, states: Tensor, drafting: Drafting) -> State:
        """An output's last channel holds the number of its module."""
        count, rereads = len(self._modules), self._maths.rereads_target
        first, fed, results = min(drafting.level, count - 1), states, []
        for index in range(first, count):
            if index:
                fed = recall(drafting.step, count + index, states if rereads else fed, lag=index if rereads else 1)
            results.append(self._modules[index].run(embeds, fed, drafting))
            fed = results[-1].hidden
        return State(torch.nn.functional.pad(results[0].outputs, (0, 1), value=first), results[0].hidden)

    def observe(self, observed: Observed, step: DraftStep) -> State:
        embeds = self._embed(observed.following)
        if images := observed.images:
            embeds = torch.where(images.is_image[:, None], images.embeds, embeds)
        state = self._step(embeds, observed.hidden_states[:, : self._streams], Drafting(step, 0))
        if step.wanted is None:
            return state
        if not state.outputs.sum(dtype=torch.float32).isfinite():  # only a replay can afford to look
            message = f"The head of {self._head.model.name} computes NaN or infinite values."
            raise EaglekitError(Code.NOT_FINITE, message, "Check its weights, or use --dtype float32.")
        return state.select(step.wanted)

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        def advance(tokens: Tensor, hidden: Tensor, step: DraftStep, level: int) -> State:
            return self._step(self._embed(tokens), hidden, Drafting(step, level))

        propose_chain(state, k, choose, cache, advance)

    def logits(self, outputs: Tensor) -> Tensor:
        module = int(outputs[0, -1]) if len(set(self._outputs)) > 1 else 0
        logits: Tensor = self._outputs[module](outputs[:, :-1].contiguous())
        return logits


def head_spec(
    head: Head, target: Target, maths: Maths, cache_dtype: str | None, *, takes_images: bool = False
) -> ProposerSpec:
    def load(placement: Placement) -> Proposer:
        return HeadModel(
            spec, head, target, maths=maths, placement=placement, cache_dtype=cache_dtype, takes_images=takes_images
        )

    layer_ids = head_layer_ids(target, maths) + ((0,) if takes_images else ())
    footprint = head_footprint(head.model, target, head.layer_count if maths.per_step else 1)
    spec = ProposerSpec(load=load, layer_ids=layer_ids, cost=mtp_cost(head.model), footprint=footprint)
    return spec
