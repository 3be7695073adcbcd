"""DFlash. Observing only stores keys and values; a round is then one pass over each slot's block."""

from typing import Any, cast

import torch
from torch import Tensor

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layers import Linear, RmsNorm
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.proposer import Choose, DraftCache, DraftStep, Observed, State
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target


class DFlashModel(DraftModel):
    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter, target)
        self.method = cast("DFlash", drafter.method)
        size, eps = drafter.hidden_size, drafter.rms_norm_eps
        self.fc = Linear(self.method.num_aux_layers * drafter.target_hidden_size, size)
        self.hidden_norm = RmsNorm(size, eps)
        self.norm = RmsNorm(size, eps)

    def encode(self, hidden_states: Tensor) -> Tensor:
        context: Tensor = self.hidden_norm(self.fc(hidden_states.flatten(1).to(self.dtype)))
        return context

    def observe(self, observed: Observed, step: DraftStep) -> State:
        """Its state is empty: the keys and values are all that it keeps."""
        assert step.store
        context, rotation = self.encode(observed.hidden_states), self.rotary_emb(step.positions, self.dtype)
        layer: Any
        for index, layer in enumerate(self.layers):
            step.store(index, *layer.self_attn.keys_and_values(context, rotation))
        nothing = context.new_empty(len(context if step.wanted is None else step.wanted), 0)
        return State(nothing, nothing)

    def forward(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> State:
        """`embeds` is [S, rows, size], and `hidden` the same with its rows one after another."""
        hidden = self.run_layers(embeds, hidden, step)
        return State(self.norm(hidden), hidden)

    def conditioned(self, outputs: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What `logits` takes for one row of each block, given the tokens before them; and what to remember for the
        next row. `memory` starts with no columns."""
        return outputs, memory

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        rows = self.method.rows_for(k)
        previous, step = cache.block(rows)
        masks = previous.new_full((len(previous), rows - 1), self.method.mask_token_id or 0)
        embeds = self.embed(torch.cat([previous[:, None], masks], dim=1))
        outputs = self(embeds, embeds.flatten(0, 1), step).outputs.unflatten(0, (-1, rows))[:, -k:]
        memory = state.hidden
        for level in range(k):
            inputs, memory = self.conditioned(outputs[:, level], previous, memory)
            nodes = choose(level, inputs)
            if nodes is None:
                return
            previous = nodes.tokens[:, 0]
            if nodes.kept is not None:
                outputs, memory = outputs[nodes.kept], memory[nodes.kept]


def among_best(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows of each slot's best logits, and logits that rule out every other row."""
    best, rows = logits.topk(min(count, logits.shape[-1]))
    return rows, torch.full_like(logits, -torch.inf).scatter_(1, rows, best)
