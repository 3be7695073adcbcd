"""One module of a head: two norms, a projection, the family's layers and a last norm."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.proposer import State
from eaglekit.io import tensors as lazy
from eaglekit.nn.device import Placement
from eaglekit.target.cache_rounding import round_cache
from eaglekit.target.load.residency import place_drafting_layers
from eaglekit.target.mtp.attention import Drafting, HeadAttention
from eaglekit.target.mtp.build import build_module
from eaglekit.target.mtp.weights import stored_linear, stored_norm


def _pair_halves(attention: Any) -> None:
    """For a layer that rotates neighbouring channels: put each half's channel beside its partner."""

    def interleaved(_module: Any, _inputs: Any, outputs: Tensor) -> Tensor:
        return torch.unflatten(outputs, -1, (-1, 2, attention.head_dim // 2)).transpose(-1, -2).flatten(-3)

    attention.q_proj.register_forward_hook(interleaved)
    attention.k_proj.register_forward_hook(interleaved)


class HeadModule:
    def __init__(
        self,
        head: Head,
        index: int,
        stored: Mapping[str, lazy.Tensor],
        *,
        maths: Maths,
        placement: Placement,
        cache_dtype: str | None,
        room: float,
    ) -> None:
        self._maths, self._index = maths, index
        self.parts = parts = head.parts(index)
        self._text, last_norm = build_module(head, index, stored, maths, placement)
        place_drafting_layers(self._text, placement.device, room)
        self._embedding_norm = stored_norm(last_norm, stored, parts.embedding_norm, placement)
        self._state_norm = stored_norm(last_norm, stored, parts.state_norm, placement)
        shape = (head.model.hidden_size, 2 * head.model.hidden_size // len(parts.projections))
        self._projections = [stored_linear(stored, start, shape, head.model, placement) for start in parts.projections]
        if cache_dtype:
            round_cache(self._text, replace(head.model, tensors=dict), cache_dtype)
        attention = next(each for each in self._text.layers[0].children() if "Attention" in type(each).__name__)
        self.attention = HeadAttention(attention, index, shares_indices=maths.shares_indices)
        if maths.rotates_halves:
            _pair_halves(attention)

    def running(self, maths: Maths) -> "HeadModule":
        other = copy.copy(self)
        other._maths = maths
        return other

    def _joined(self, embeds: Tensor, states: Tensor) -> Tensor:
        """`states` is [T, streams, size]. Gives [T, size], or with several streams [T, streams, size]."""
        embeds, states = self._embedding_norm(embeds), self._state_norm(states)
        if self.parts.mixer:
            joined: Tensor = self._projections[0](embeds)[:, None] + self._projections[1](states)
        else:
            pair = [states[:, 0], embeds] if self._maths.state_first else [embeds, states[:, 0]]
            joined = self._projections[0](torch.cat(pair, dim=-1))
        return joined

    def run(self, embeds: Tensor, states: Tensor, drafting: Drafting) -> State:
        """`states`, and the state's `hidden`, are [T, streams, size]."""
        maths, layers = self._maths, self._text.layers
        positions = (drafting.step.positions - self._index).clamp(min=0)
        if maths.zero_first:
            embeds = embeds * (positions.view(-1, len(embeds))[0] != 0)[:, None]
        joined, unnormed = self._joined(embeds, states)[None], []
        self.attention.drafting = drafting
        # A mask for each kind of layer spares the model making its own.
        masks: Any = defaultdict(lambda: None) if getattr(self._text.config, "layer_types", None) else None
        with (
            layers[0].register_forward_pre_hook(lambda _, args: (joined, *args[1:])),
            layers[-1].register_forward_hook(lambda _, __, out: unnormed.append(out[0] if type(out) is tuple else out)),
        ):
            normed = self._text(
                inputs_embeds=embeds[None], position_ids=positions.unsqueeze(-2), attention_mask=masks, use_cache=False
            )[0][0]
        raw = unnormed[0][0]
        outputs = normed if maths.last_norm and self.parts.last_norm else raw
        fed = outputs if maths.normed_feedback and not self.parts.mixer else raw
        return State(outputs.to(embeds.dtype), fed.view_as(states).to(embeds.dtype))
