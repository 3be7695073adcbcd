"""A hypothesis is another way to read the same weights: some overrides on top of the drafter as read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from eaglekit.drafters.layouts.overrides import apply_overrides
from eaglekit.drafters.layouts.read import Trained, read_drafter
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import TOKEN_MAP
from eaglekit.io.tensors import Tensor
from eaglekit.options import Overrides

Hypothesis = Mapping[str, Any]  # by the names of `Overrides`; but `taps` is in the order of fc's inputs
_CHANGE_WEIGHTS = ("token_map", "head", "fc_order")


def without(hypothesis: Hypothesis, *names: str) -> dict[str, Any]:
    return {name: value for name, value in hypothesis.items() if name not in names}


class Hypotheses:
    """Turns a hypothesis into a drafter to run, or into the overrides that a recipe states."""

    def __init__(self, trained: Trained, target: Target, given: Overrides) -> None:
        self.trained = trained
        self.target = target
        self.given = given
        self._by_weights: dict[tuple[object, ...], Drafter] = {}

    def _other_token_map(self, convention: str) -> Tensor | None:
        """None unless reading d2t so gives valid ids, and other ones."""
        base = self.trained.drafter
        other = read_drafter(self.trained.checkpoint, replace(self.given, token_map=convention), self.target).drafter  # type: ignore[arg-type]
        ids = other.token_ids()
        if ids.min() < 0 or ids.max() >= base.vocab_size or np.array_equal(ids, base.token_ids()):
            return None
        return other.weights.get(TOKEN_MAP)

    @cached_property
    def token_maps(self) -> dict[str, Tensor]:
        """By convention."""
        if TOKEN_MAP not in self.trained.drafter.weights:
            return {}
        conventions = ["offsets", "absolute"]
        if self.trained.marked_ids is not None:
            conventions.append("t2d")
        found = {convention: self._other_token_map(convention) for convention in conventions}
        return {convention: token_map for convention, token_map in found.items() if token_map}

    def _with_weights_of(self, hypothesis: Hypothesis) -> Drafter:
        """Hypotheses that change the weights alike share their tensors, so that each is loaded once."""
        token_map, head, fc_order = key = tuple(map(hypothesis.get, _CHANGE_WEIGHTS))
        if key not in self._by_weights:
            drafter = self.trained.drafter
            if token_map:
                drafter = drafter.with_weights({TOKEN_MAP: self.token_maps[token_map]})
            self._by_weights[key] = apply_overrides(drafter, Overrides(head=head, fc_order=fc_order), self.target)
        return self._by_weights[key]

    def aux_layers(self, hypothesis: Hypothesis) -> tuple[int, ...]:
        aux_layers: tuple[int, ...] = hypothesis.get("taps", self.trained.drafter.method.aux_layers)
        return aux_layers

    def drafter(self, hypothesis: Hypothesis) -> Drafter:
        others = Overrides(**without(hypothesis, *_CHANGE_WEIGHTS, "taps"))
        drafter = apply_overrides(self._with_weights_of(hypothesis), others, self.target)
        return drafter.with_options(aux_layers=self.aux_layers(hypothesis))

    def overrides(self, hypothesis: Hypothesis) -> Overrides:
        """The user's overrides with this hypothesis on top."""
        changes = dict(hypothesis)
        order = changes.get("fc_order")
        if "taps" in changes:
            changes["taps"] = tuple(sorted(hypothesis["taps"]))
            order = tuple(hypothesis["taps"].index(aux_layer) for aux_layer in changes["taps"])
        if order:
            given_order = self.given.fc_order or sorted(order)
            composed = [given_order[block] for block in order]
            changes["fc_order"] = None if composed == sorted(composed) else tuple(composed)
        return replace(self.given, **changes)
