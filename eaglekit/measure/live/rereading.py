"""Checking drafts on a target whose own cache cannot be rewound, such as one with recurrent layers.

Each round reads every request again from its start. The rounds are an engine's, but their time says nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eaglekit.nn.kv_cache import new_kv_cache
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.prefill import Prefilled
from eaglekit.target.model import TargetModel


def reread(model: TargetModel, tokens: Sequence[int], layer_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Gives what `TargetModel.stack` does."""
    with model.capturing(layer_ids):
        return model.stack(model.read_whole({"input_ids": model.placement.integers([tokens])}, ()), layer_ids)


def reread_prompts(
    model: TargetModel, requests: Sequence[Request], *, layer_ids: Sequence[int], room: int
) -> Prefilled:
    """In place of `prefill`. Its caches stay empty."""
    states, hidden_states = zip(*(reread(model, request.tokens, layer_ids) for request in requests), strict=True)
    return Prefilled(
        caches=new_kv_cache([len(request.tokens) for request in requests], room, model.placement),
        states=torch.stack([each[-1] for each in states]),
        hidden_states=list(hidden_states),
        positions=[None] * len(requests),
        shifts=model.placement.integers([0] * len(requests)),
    )


def reread_chains(
    model: TargetModel, texts: Sequence[Sequence[int]], chains: Tensor, layer_ids: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The same for the nodes of each chain, [B, nodes], whose first node is the last token of its text."""
    nodes = chains.shape[1]
    read = (reread(model, [*text[:-1], *chain], layer_ids) for text, chain in zip(texts, chains.tolist(), strict=True))
    states, hidden_states = zip(*((final[-nodes:], hidden[-nodes:]) for final, hidden in read), strict=True)
    return torch.cat(states), torch.cat(hidden_states)
