"""The one interface to what is measured. The live loop, replay, trees and diagnosis know nothing else of it.

A proposer first *observes* the target: slot t pairs the target's hidden states at t with token t + 1. From any slot it
can then *propose* tokens t + 2 onwards. The caller supplies the way to choose them, and the KV cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from eaglekit.drafters.spec.cost import NO_WEIGHTS, DraftCost
from eaglekit.drafters.spec.footprint import LOGITS_AT_ONCE, Footprint
from eaglekit.nn.device import Placement
from eaglekit.nn.float16 import Float16
from eaglekit.nn.mixing import Mix
from eaglekit.nn.patterns import AttentionPattern

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer's index, then queries, keys and values [T, heads, d]
AttendBy = Callable[[int, Tensor, Tensor, Tensor, Mix], Tensor]  # in a way of its own, on keys that are not rounded
Store = Callable[[int, Tensor, Tensor], object]  # the same without queries


@dataclass(frozen=True, slots=True)
class DraftStep:
    """One pass of T tokens, as a cache sets it up. The cache does the attending, so a model holds no keys."""

    positions: Tensor  # [T], or [3, T] for multimodal ones
    attend: Attend
    mix: AttendBy
    wanted: Tensor | None = None  # the tokens whose results are used; the others only supply keys and values
    store: Store | None = None  # for observing: it keeps keys and values, and attends to nothing


@dataclass(frozen=True, slots=True)
class State:
    """Of T slots; each is [T, hidden size]."""

    outputs: Tensor  # what the head reads
    hidden: Tensor  # what the next step is fed

    def select(self, slots: Tensor) -> "State":
        return State(self.outputs[slots], self.hidden[slots])


@dataclass(frozen=True, slots=True)
class Images:
    """The target's own embeddings, for the following tokens that stand for an image."""

    is_image: Tensor  # [T]
    embeds: Tensor  # [T, hidden size]


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    """T slots of text that the target has read."""

    tokens: Tensor  # [T]
    following: Tensor  # [T]: the token after each
    hidden_states: Tensor  # [T, layers, size], at the spec's layers
    images: Images | None = None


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


@dataclass(frozen=True, slots=True, kw_only=True)
class ProposerSpec:
    """What is known of a proposer before it is loaded. A trace is recorded once for several."""

    load: Callable[[Placement], "Proposer"]
    layer_ids: tuple[int, ...] = ()  # of the target's hidden states that it reads
    cost: DraftCost = NO_WEIGHTS
    footprint: Footprint = field(default_factory=Footprint)
    one_replay_gives_every_k: bool = True  # false if a draft depends on how many follow it
    trained_k: int | None = None  # of one that drafts a whole block
    dtype: str | None = None  # what the engine runs it in, beside a float16 target

    def placed(self, placement: Placement) -> Placement:
        """It may keep bfloat16 where the target runs in float16."""
        keeps_its_own = self.dtype == "bfloat16" and placement.dtype is torch.float16
        return replace(placement, dtype=torch.bfloat16) if keeps_its_own else placement


def propose_chain(
    state: State, k: int, choose: Choose, cache: DraftCache, advance: Callable[[Tensor, Tensor, DraftStep, int], State]
) -> None:
    """One token a step. `advance` takes the newest drafts, the states that they are fed, the step and its level."""
    for level in range(1, k + 1):
        nodes = choose(level - 1, state.outputs)
        if nodes is None or level == k:
            return
        hidden = state.hidden if nodes.parents is None else state.hidden[nodes.parents]
        state = advance(nodes.tokens.flatten(), hidden, cache.extend(level, nodes), level)


class Proposer(ABC):
    spec: ProposerSpec
    token_ids: Tensor  # the target's id for each column of the logits
    head_rows: Tensor  # the column for each target id; -1 outside the draft vocabulary
    patterns: Sequence[AttentionPattern] = ()  # of each layer that attends through the cache
    float16: Float16 | None = None  # if it computes as in that type
    uses_mrope: bool = False  # it takes the target's multimodal positions
    image_token: int | None = None  # where it takes the target's image embeddings, from its last hidden state

    @abstractmethod
    def observe(self, observed: Observed, step: DraftStep) -> State:
        """Gives the state of the slots that the step wants."""

    @abstractmethod
    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        """Draft k levels from observed slots. `choose` sees each level, and keeps what its caller needs."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """Over the draft vocabulary."""

    def logits_in_parts(self, outputs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For as many slots at a time as fit comfortably in memory."""
        count = max(1, LOGITS_AT_ONCE // len(self.token_ids))
        for start in range(0, len(outputs), count):
            slots = slice(start, start + count)
            yield slots, self.logits(outputs[slots])

    def likeliest(self, logits: Tensor) -> Tensor:
        """The target's id of each slot's best row."""
        return self.token_ids[logits.max(-1).indices]
