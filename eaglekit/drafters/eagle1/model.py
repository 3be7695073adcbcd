"""EAGLE-1, with or without the norms that its variants add."""

from typing import cast

import torch
from torch import Tensor

from eaglekit.drafters.eagle1.config import Eagle1
from eaglekit.drafters.layers import Linear, norm_if
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.proposer import DraftStep, State
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target


class Eagle1Model(DraftModel):
    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter, target)
        method = cast("Eagle1", drafter.method)
        size, eps = drafter.hidden_size, drafter.rms_norm_eps
        self.feeds_back_output = method.norm_output
        self.embedding_norm = norm_if(method.embedding_norm, size, eps)
        self.fc = Linear(size + drafter.target_hidden_size, size, bias=method.fc_bias)
        self.norm = norm_if(method.final_norm, size, eps)

    def encode(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.flatten(1)

    def forward(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> State:
        hidden = self.fc(torch.cat([self.embedding_norm(embeds), hidden], dim=-1))
        hidden = self.run_layers(embeds, hidden, step)
        outputs = self.norm(hidden)
        return State(outputs, outputs if self.feeds_back_output else hidden)
