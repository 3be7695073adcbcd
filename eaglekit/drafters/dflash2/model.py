"""DFlash2."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaglekit.drafters.dflash.model import DFlashModel, among_best
from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.layers import DecoderLayer, Linear, Rotation
from eaglekit.drafters.proposer import DraftStep
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class Convolutions(nn.Module):
    """One before a sublayer and one after it. Both are causal along the block, with kernels that vary by row."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__()
        method, size = cast("DFlash2", drafter.method), drafter.hidden_size
        self.group_size = method.conv_group_size
        self.base_kernel = _parameter(2, method.conv_kernel_size, size)
        self.kernel_projection = Linear(size, 2 * method.conv_kernel_size * size // self.group_size)

    def kernels(self, inputs: Tensor, rows: int) -> tuple[Tensor, ...]:
        """For each side, [S, rows, lags, size]."""
        by_group = self.kernel_projection(inputs).view(len(inputs) // rows, rows, *self.base_kernel.shape[:2], -1)
        kernels: Tensor = self.base_kernel + by_group.repeat_interleave(self.group_size, dim=-1)
        return kernels.unbind(2)


def _convolved(inputs: Tensor, kernel: Tensor) -> Tensor:
    _, rows, lags, size = kernel.shape
    blocks = inputs.view(-1, rows, size)
    outputs = kernel[:, :, 0] * blocks
    for lag in range(1, min(lags, rows)):
        outputs = outputs + kernel[:, :, lag] * functional.pad(blocks[:, :-lag], (0, 0, lag, 0))
    return outputs.flatten(0, 1)


class ConvolvedLayer(DecoderLayer):
    def __init__(self, drafter: Drafter, layer: int) -> None:
        super().__init__(drafter, layer)
        self.attention_conv = Convolutions(drafter)
        self.mlp_conv = Convolutions(drafter)

    def forward(self, embeds: Tensor, hidden: Tensor, *, rotation: Rotation, step: DraftStep) -> Tensor:
        rows = embeds.shape[1]
        inputs = self.input_layernorm(hidden)
        before, after = self.attention_conv.kernels(inputs, rows)
        hidden = hidden + _convolved(self.self_attn(_convolved(inputs, before), rotation, step), after)
        inputs = self.post_attention_layernorm(hidden)
        before, after = self.mlp_conv.kernels(inputs, rows)
        return hidden + _convolved(self.mlp(_convolved(inputs, before)), after)


class CandidateSelector(nn.Module):
    def __init__(self, drafter: Drafter) -> None:
        super().__init__()
        rank = cast("DFlash2", drafter.method).selector_rank
        self.predecessor_codebook = _parameter(drafter.vocab_size, rank)
        self.successor_codebook = _parameter(drafter.vocab_size, rank)
        self.hidden_projection = Linear(drafter.hidden_size, rank)


class DFlash2Model(DFlashModel):
    method: DFlash2

    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter, target)
        self.candidate_selector = CandidateSelector(drafter)

    def make_layer(self, layer: int) -> nn.Module:
        return ConvolvedLayer(self.drafter, layer)

    def conditioned(self, outputs: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        selector = self.candidate_selector
        query = selector.predecessor_codebook[previous] * selector.hidden_projection(outputs)
        return torch.cat([outputs, query], dim=-1), memory

    def logits(self, outputs: Tensor) -> Tensor:
        outputs, query = outputs.tensor_split([self.drafter.hidden_size], dim=-1)
        rows, logits = among_best(super().logits(outputs).float(), self.method.selector_top_k)
        successors = self.candidate_selector.successor_codebook[self.token_ids[rows]]
        return logits.scatter_add_(1, rows, (successors @ query[:, :, None])[:, :, 0].float())
