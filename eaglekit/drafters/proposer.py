"""The one interface through which the live loop, replay, trees and diagnosis run a drafter.

A proposer first *observes* the target: slot t pairs the target's features at t with token t + 1. From any slot it can
then *propose* tokens t + 2 onwards. The caller supplies the way to choose them, and the cache that holds the keys.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from eaglekit.drafters.layers import DecoderLayer, DraftStep, Embedding, Linear, Rotary
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP

_LOGITS_AT_ONCE = 1 << 25


@dataclass(frozen=True, slots=True)
class State:
    """Of T slots; each is [T, hidden size]."""

    outputs: Tensor  # what the head reads
    hidden: Tensor  # what the next step is fed

    def select(self, slots: Tensor) -> "State":
        return State(self.outputs[slots], self.hidden[slots])


@dataclass(frozen=True, slots=True)
class Images:
    """The target's own embeddings, for the observed tokens that stand for an image."""

    is_image: Tensor  # [T]
    embeds: Tensor  # [T, hidden size]


@dataclass(frozen=True, slots=True)
class Nodes:
    """The drafts of one level that are to be continued: w of them from each of S slots."""

    tokens: Tensor  # [S, w]
    parents: Tensor | None = None  # [S * w]: the row of the level before that each follows; None if they line up
    kept: Tensor | None = None  # [S]: which of the earlier slots these are, if some have dropped out
    lineage: Tensor | None = None  # [S, w, nodes so far]: those that each one sees; None for a chain


# Given a level, counted from 0, and the head's inputs there. None ends the drafting.
Choose = Callable[[int, Tensor], Nodes | None]


class DraftCache(Protocol):
    def extend(self, level: int, nodes: Nodes) -> DraftStep:
        """Make room for these nodes, which lie `level` positions past their slots."""

    def block(self, rows: int) -> tuple[Tensor, DraftStep]:
        """Make room for so many rows after each slot. Also gives the slots' tokens, which are the blocks' anchors."""


class Proposer(nn.Module, ABC):
    """It drafts one token a step. A method that drafts otherwise overrides `propose`."""

    token_ids: Tensor  # the target's id for each row of the head
    head_rows: Tensor  # the head's row for each target id; -1 outside the draft vocabulary
    dtype: torch.dtype = torch.float32  # what it computes in; the embedding may be stored in another

    def __init__(self, drafter: Drafter, target: Target) -> None:
        super().__init__()
        self.drafter = drafter
        self.image_token = target.image_token if drafter.takes_images_of(target) else None
        has_head = HEAD in drafter.weights
        ids = drafter.token_ids() if has_head else np.arange(target.vocab_size)
        embedding_rows = drafter.weights[EMBEDDING].rows if EMBEDDING in drafter.weights else target.vocab_size
        self.embed_tokens = Embedding(embedding_rows, drafter.hidden_size)
        self.layers = nn.ModuleList(self.make_layer(layer) for layer in range(drafter.num_layers))
        self.rotary_emb = Rotary(drafter.attention.rope, drafter.attention.head_dim)
        self.lm_head = Linear(drafter.hidden_size, len(ids))
        if has_head and TOKEN_MAP in drafter.weights:
            self.register_buffer(TOKEN_MAP, torch.empty(len(ids), dtype=torch.long, device="meta"))

        is_known = ids < target.vocab_size
        rows = np.full(target.vocab_size, -1)
        rows[ids[is_known]] = np.flatnonzero(is_known)
        self.register_buffer("head_rows", torch.from_numpy(rows), persistent=False)
        # Rows of the drafter's own padding draft the target's last id, which is padding or as good as never chosen.
        self.register_buffer("token_ids", torch.from_numpy(np.minimum(ids, target.vocab_size - 1)), persistent=False)

    def make_layer(self, layer: int) -> nn.Module:
        return DecoderLayer(self.drafter, layer)

    @abstractmethod
    def encode(self, features: Tensor) -> Tensor:
        """From the target's features, [T, boundaries, size], to states like those that it feeds itself."""

    @abstractmethod
    def forward(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> State:
        """One step for T slots."""

    def run_layers(self, embeds: Tensor, hidden: Tensor, step: DraftStep) -> Tensor:
        """Only the last layer may leave out the slots that are not wanted."""
        rotation = self.rotary_emb(step.positions, self.dtype)
        *earlier, last = self.layers
        for layer in earlier:
            hidden = layer(embeds, hidden, rotation=rotation, step=replace(step, wanted=None))
        outputs: Tensor = last(embeds, hidden, rotation=rotation, step=step)
        return outputs

    def embed(self, tokens: Tensor) -> Tensor:
        embeds: Tensor = self.embed_tokens(tokens)
        return embeds.to(self.dtype)

    def observe(self, tokens: Tensor, features: Tensor, step: DraftStep, images: Images | None = None) -> State:
        """`features` is [T, boundaries, size], and `tokens` holds the token that follows each."""
        embeds = self.embed(tokens)
        if images:
            embeds = torch.where(images.is_image[:, None], images.embeds, embeds)
        state: State = self(embeds, self.encode(features[:, : len(self.drafter.method.boundaries)]), step)
        return state

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        """Draft k levels from observed slots. `choose` sees each level, and keeps what its caller needs."""
        for level in range(k):
            nodes = choose(level, state.outputs)
            if nodes is None or level + 1 == k:
                return
            hidden = state.hidden if nodes.parents is None else state.hidden[nodes.parents]
            state = self(self.embed(nodes.tokens.flatten()), hidden, cache.extend(level + 1, nodes))

    def logits(self, outputs: Tensor) -> Tensor:
        """Over the head's rows."""
        logits: Tensor = self.lm_head(outputs)
        return logits if self.drafter.logit_scale == 1 else logits * self.drafter.logit_scale

    def logits_in_parts(self, outputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For as many slots at a time as fit comfortably in memory."""
        count = max(1, _LOGITS_AT_ONCE // len(self.token_ids))
        for start in range(0, len(outputs), count):
            slots = slice(start, start + count)
            yield slots, self.logits(outputs[slots])

    def likeliest(self, logits: Tensor) -> Tensor:
        """The target's id of each slot's best row."""
        return self.token_ids[logits.max(-1).indices]
