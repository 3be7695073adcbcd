"""EAGLE-3."""

from typing import cast

import torch
from torch import Tensor, nn

from eaglekit.drafters.eagle3.config import Eagle3
from eaglekit.drafters.layers import DecoderLayer, Linear, RmsNorm, norm_if
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.proposer import DraftStep, State
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target


class JoiningLayer(DecoderLayer):
    """The first layer. Its attention reads the token's embedding beside the state."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter, 0)
        self.norm_before_residual = cast("Eagle3", drafter.method).norm_before_residual
        self.hidden_norm = RmsNorm(drafter.hidden_size, drafter.rms_norm_eps)

    def attention_inputs(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)
        inputs = torch.cat([self.input_layernorm(embeds), normed], dim=-1)
        return inputs, normed if self.norm_before_residual else hidden


class Eagle3Model(DraftModel):
    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter, target)
        self.method = method = cast("Eagle3", drafter.method)
        eps, state_size = drafter.rms_norm_eps, drafter.target_hidden_size
        if method.num_aux_layers:
            self.input_norm = norm_if(method.norm_before_fc, method.num_aux_layers * state_size, eps)
            self.fc_norm = nn.ModuleList(norm_if(method.fc_norm, state_size, eps) for _ in range(method.num_aux_layers))
            self.fc = Linear(method.num_aux_layers * state_size, drafter.hidden_size, bias=method.fc_bias)
        self.norm = norm_if(method.final_norm, drafter.hidden_size, eps)

    def make_layer(self, layer: int) -> nn.Module:
        return DecoderLayer(self.drafter, layer) if layer else JoiningLayer(self.drafter)

    def encode(self, hidden_states: Tensor) -> Tensor:
        joined = hidden_states.flatten(1)
        if not self.method.num_aux_layers:
            return joined
        joined = self.input_norm(joined)
        if self.method.fc_norm:
            by_layer = joined.chunk(self.method.num_aux_layers, dim=-1)
            joined = torch.cat([norm(state) for norm, state in zip(self.fc_norm, by_layer, strict=True)], dim=-1)
        hidden: Tensor = self.fc(joined)
        return hidden

    def forward(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> State:
        hidden = self.run_layers(embeds, hidden, step)
        outputs = self.norm(hidden)
        return State(outputs, outputs if self.method.norm_output else hidden)
