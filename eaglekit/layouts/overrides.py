"""Apply what the user, or `diagnose`, says about how a drafter was trained."""

from dataclasses import replace
from typing import Any

import numpy as np

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter, expected_shapes
from eaglekit.files.fields import Fields
from eaglekit.files.tensors import Tensor, map_blocks, take_rows, with_rows
from eaglekit.recipe.options import Overrides, require
from eaglekit.rope import read_scaling
from eaglekit.target import Target

USER = "the user"
NORM_OPTIONS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def _reorder_fc(drafter: Drafter, weights: dict[str, Tensor], order: tuple[int, ...]) -> None:
    blocks = drafter.tap_count if drafter.kind == "eagle3" else 2
    require(sorted(order) == list(range(blocks)), f"fc_order must hold each of 0 to {blocks - 1} once.")
    columns = np.arange(blocks * drafter.target_width).reshape(blocks, -1)[list(order)].reshape(-1)
    before = dict(weights)
    if "fc.weight" in before and before["fc.weight"].shape[1:] == columns.shape:
        weights["fc.weight"] = map_blocks(before["fc.weight"], lambda rows: rows[:, columns])
    if "input_norm.weight" in before and before["input_norm.weight"].shape == columns.shape:
        weights["input_norm.weight"] = take_rows(before["input_norm.weight"], columns)
    for place, block in enumerate(order):
        if f"fc_norm.{block}.weight" in before:
            weights[f"fc_norm.{place}.weight"] = before[f"fc_norm.{block}.weight"]


def _target_head(drafter: Drafter, weights: dict[str, Tensor], target: Target | None) -> int:
    """Share the target's head, or take its rows for a reduced vocabulary. Gives the head's rows."""
    weights.pop(HEAD, None)
    if drafter.kind == "eagle" or drafter.draft_vocabulary == drafter.vocabulary:
        weights.pop(MAP, None)
        return drafter.vocabulary
    if target and MAP in weights and weights[MAP].shape == (drafter.draft_vocabulary,):
        ids = drafter.token_ids().clip(0, drafter.vocabulary - 1)
        weights[HEAD] = take_rows(with_rows(target.require("head"), drafter.vocabulary), ids)
    return drafter.draft_vocabulary


def apply_overrides(drafter: Drafter, overrides: Overrides, target: Target | None) -> Drafter:
    changes: dict[str, Any] = {name: value for name in NORM_OPTIONS if (value := getattr(overrides, name)) is not None}
    if overrides.taps is not None:
        require(drafter.tap_count, "This drafter reads the target's final state, so it has no taps to set.")
        changes["taps"] = tuple(sorted(overrides.taps))
    for name in changes.keys() & set(NORM_OPTIONS[:3]):
        require(drafter.kind == "eagle3" or not changes[name], f"{name} is an option of EAGLE-3 only.")
    if overrides.rope_theta is not None:
        changes["rope"] = replace(drafter.rope, theta=float(overrides.rope_theta))
    if overrides.rope_scaling is not None:
        scaling = read_scaling(Fields(overrides.rope_scaling, "the override of rope_scaling"), drafter.context)
        changes["rope"] = replace(changes.get("rope", drafter.rope), scaling=scaling)
    sources = {**drafter.sources, **dict.fromkeys(changes, USER)}
    weights = dict(drafter.weights)
    if overrides.fc_order:
        _reorder_fc(drafter, weights, overrides.fc_order)
    for table, name in (("embedding", EMBEDDING), ("head", HEAD)):
        if choice := getattr(overrides, table):
            require(choice == "target" or name in weights, f"The drafter has no {table} of its own.")
            sources[table] = USER
    if overrides.embedding == "target":
        weights.pop(EMBEDDING, None)
    if overrides.head == "target":
        changes["draft_vocabulary"] = _target_head(drafter, weights, target)
    changed = replace(drafter, **changes, sources=sources)
    switched_off = expected_shapes(drafter).keys() - expected_shapes(changed).keys()
    return replace(changed, weights={name: tensor for name, tensor in weights.items() if name not in switched_off})
