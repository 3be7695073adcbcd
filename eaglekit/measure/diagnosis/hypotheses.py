"""A hypothesis is another way to read the same weights: some overrides on top of the drafter as read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.layouts.overrides import apply_overrides
from eaglekit.drafters.layouts.read import Trained, read_drafter, stores_adjacent_pairs
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import HEAD, MASK_EMBEDDING, TOKEN_MAP
from eaglekit.io.tensors import Tensor, from_array, take_rows
from eaglekit.options import Overrides

Hypothesis = Mapping[str, Any]  # by the names of `Overrides`; but `taps` is in the order of fc's inputs
_CHANGE_WEIGHTS = ("token_map", "head", "embedding", "fc_order", "adjacent_pairs")


def without(hypothesis: Hypothesis, *names: str) -> dict[str, Any]:
    return {name: value for name, value in hypothesis.items() if name not in names}


def _shortlisted(drafter: Drafter, target: Target, tokens: Sequence[int]) -> Drafter:
    """With only the rows of its head that draft these tokens. A large vocabulary is most of a drafter's work."""
    drafter = drafter.with_own_rows_for(target)
    if drafter.has_token_list:
        drafter = drafter.with_listed_head(target)
    ids = drafter.token_ids() if HEAD in drafter.weights else np.arange(target.vocab_size)
    rows = np.flatnonzero(np.isin(ids, tokens))
    if len(rows) in (0, len(ids)):
        return drafter
    by_row = drafter.weights_by("head") | {HEAD: drafter.weights.get(HEAD) or target.require("head")}
    weights = {name: take_rows(tensor, rows) for name, tensor in by_row.items()}
    weights[TOKEN_MAP] = from_array(ids[rows] - np.arange(len(rows)))
    return replace(drafter.with_weights(weights), draft_vocab_size=len(rows))


class Hypotheses:
    """Turns a hypothesis into a drafter to run, or into the overrides that a recipe states."""

    def __init__(self, trained: Trained, target: Target, given: Overrides, shortlist: Sequence[int]) -> None:
        self.trained = trained
        self.target = target
        self.given = given
        self._shortlist = shortlist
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

    @property
    def has_adjacent_pairs(self) -> bool:
        """Whether the files' rows are taken so."""
        if self.given.adjacent_pairs is not None:
            return self.given.adjacent_pairs
        drafter = self.trained.drafter
        return drafter.rotates_adjacent_pairs or stores_adjacent_pairs(drafter, self.trained.layout)

    def _with_pairs(self, drafter: Drafter, adjacent: bool) -> Drafter:
        if not stores_adjacent_pairs(drafter, self.trained.layout):
            return apply_overrides(drafter, Overrides(adjacent_pairs=adjacent), self.target)
        return drafter.with_weights(reorder_pairs(drafter.weights, drafter.attention.head_dim, interleave=not adjacent))

    def _with_weights_of(self, hypothesis: Hypothesis, *, is_quick: bool) -> Drafter:
        """Hypotheses that change the weights alike share their tensors, so that each is loaded once."""
        token_map, head, embedding, fc_order, adjacent_pairs = key = tuple(map(hypothesis.get, _CHANGE_WEIGHTS))
        if (*key, is_quick) not in self._by_weights:
            drafter = self.trained.drafter
            if token_map:
                drafter = drafter.with_weights({TOKEN_MAP: self.token_maps[token_map]})
            if adjacent_pairs is not None:
                drafter = self._with_pairs(drafter, adjacent_pairs)
            changes = Overrides(head=head, embedding=embedding, fc_order=fc_order)
            drafter = apply_overrides(drafter, changes, self.target).with_embedding_for(self.target)
            if is_quick:
                drafter = _shortlisted(drafter, self.target, self._shortlist)
                if MASK_EMBEDDING in drafter.weights and "mask_token_id" not in hypothesis:
                    drafter = drafter.with_mask_in_embedding(self.target)
            self._by_weights[*key, is_quick] = drafter
        return self._by_weights[*key, is_quick]

    def aux_layers(self, hypothesis: Hypothesis) -> tuple[int, ...]:
        aux_layers: tuple[int, ...] = hypothesis.get("taps", self.trained.drafter.method.aux_layers)
        return aux_layers

    def drafter(self, hypothesis: Hypothesis, *, is_quick: bool = False) -> Drafter:
        """A quick one drafts only from the shortlist, which serves to rank hypotheses but not to measure one."""
        others = Overrides(**without(hypothesis, *_CHANGE_WEIGHTS, "taps"))
        drafter = apply_overrides(self._with_weights_of(hypothesis, is_quick=is_quick), others, self.target)
        return drafter.with_options(aux_layers=self.aux_layers(hypothesis))

    def overrides(self, hypothesis: Hypothesis) -> Overrides:
        """The user's overrides with this hypothesis on top."""
        changes = dict(hypothesis)
        order = changes.get("fc_order")
        if "taps" in changes:
            changes["taps"] = tuple(sorted(hypothesis["taps"]))
            order = tuple(hypothesis["taps"].index(aux_layer) for aux_layer in changes["taps"])
            if changes["taps"] == self.trained.drafter.method.aux_layers:
                del changes["taps"]
        if order:
            given_order = self.given.fc_order or sorted(order)
            composed = [given_order[block] for block in order]
            changes["fc_order"] = None if composed == sorted(composed) else tuple(composed)
        return replace(self.given, **changes)
