"""DSpark."""

from typing import cast

import torch
from torch import Tensor, nn

from eaglekit.drafters.dflash.model import DFlashModel, among_best
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.layers import Embedding, Linear
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target


class MarkovHead(nn.Module):
    def __init__(self, drafter: Drafter) -> None:
        super().__init__()
        method = cast("DSpark", drafter.method)
        rank, size = method.markov_rank, drafter.hidden_size
        self.kind = method.markov_head_type
        self.markov_w1 = Embedding(drafter.vocab_size, rank)
        self.markov_w2 = Linear(rank, drafter.draft_vocab_size)
        if self.kind == "gated":
            self.gate_proj = Linear(size + rank, rank, bias=True)
        if self.kind == "rnn":
            self.joint_proj = Linear(size + 2 * rank, 3 * rank, bias=True)

    def forward(self, outputs: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The input of `markov_w2`, and the new memory."""
        embeds = self.markov_w1(previous)
        if self.kind == "gated":
            return self.gate_proj(torch.cat([outputs, embeds], dim=-1)).sigmoid() * embeds, memory
        if self.kind == "rnn":
            memory = memory if memory.shape[1] else torch.zeros_like(embeds)
            gate, candidate, output = self.joint_proj(torch.cat([memory, embeds, outputs], dim=-1)).chunk(3, dim=-1)
            return output.tanh(), torch.lerp(candidate.tanh(), memory, gate.sigmoid())
        return embeds, memory


class DSparkModel(DFlashModel):
    method: DSpark

    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__(drafter, target)
        self.markov_head = MarkovHead(drafter) if self.method.markov_rank else None

    def conditioned(self, outputs: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if not self.markov_head:
            return outputs, memory
        low_rank, memory = self.markov_head(outputs, previous, memory)
        return torch.cat([outputs, low_rank], dim=-1), memory

    def logits(self, outputs: Tensor) -> Tensor:
        outputs, low_rank = outputs.tensor_split([self.drafter.hidden_size], dim=-1)
        logits = super().logits(outputs)
        if self.method.draft_top_k:
            _, logits = among_best(logits, self.method.draft_top_k)
        if self.markov_head:
            logits = logits.add(self.markov_head.markov_w2(low_rank), alpha=self.drafter.logit_scale)
        return logits
