"""An override that contradicts the files changes what the drafter computes, unless the files are wrong."""

from collections.abc import Iterator

import numpy as np

from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS, compare_with_target
from eaglekit.drafters.layouts.canonical import FROM_GUESS
from eaglekit.drafters.layouts.read import Trained, read_drafter, stores_adjacent_pairs
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, Finding, errors
from eaglekit.nn.patterns import shown_causality
from eaglekit.nn.rope import same_rotation
from eaglekit.options import Overrides

_FIX = "Leave the override out unless the files are wrong; compare the two with `eaglekit validate`."


def _changed_values(stated: Drafter, given: Drafter) -> Iterator[tuple[str, object, object]]:
    for name, value in stated.method.flags.items():
        if name != "adjacent_pairs" and value != given.method.flags[name]:
            yield name, str(value).lower(), str(not value).lower()
    if stated.attention.patterns != given.attention.patterns:
        yield "attention", shown_causality(stated.attention.patterns), shown_causality(given.attention.patterns)
    if (token := stated.options.get("mask_token_id")) not in (None, given.options.get("mask_token_id")):
        yield "mask_token_id", token, given.options["mask_token_id"]
    if stated.method.aux_layers != given.method.aux_layers:
        yield "taps", list(stated.method.aux_layers), list(given.method.aux_layers)
    if not same_rotation(stated.attention.rope, given.attention.rope, given.attention.head_dim):
        yield "rope", stated.attention.rope, given.attention.rope


def _contradictions(stated: Trained, given: Drafter, overrides: Overrides, target: Target | None) -> Iterator[str]:
    drafter = stated.drafter
    is_reordered = stores_adjacent_pairs(drafter, stated.layout)
    for name, theirs, ours in _changed_values(drafter, given):
        if drafter.sources.get(name) not in (FROM_DEFAULT, FROM_GUESS) and name not in stated.guesses:
            yield f"{name} is set to {ours}, though the files state {theirs}."
    if overrides.fc_order and list(overrides.fc_order) != sorted(overrides.fc_order):
        yield "fc_order moves the columns of fc from where the files hold them."
    if overrides.adjacent_pairs not in (None, drafter.rotates_adjacent_pairs or is_reordered):
        yield f"adjacent_pairs is set to {str(overrides.adjacent_pairs).lower()}, though the files pair otherwise."
    for which, name in VOCAB_WEIGHTS.items():
        if getattr(overrides, which) == "target" and name in drafter.weights:
            equality = target and compare_with_target(drafter, which, target, sample=True)
            if equality in (None, "different"):
                yield f"The {which} is set to the target's, though the files hold one of their own."
    is_sound = not errors(stated.findings) and "token_map" not in stated.guesses
    if overrides.token_map and is_sound and not np.array_equal(drafter.token_ids(), given.token_ids()):
        yield "token_map gives other draft tokens than the files do."


def check_overrides(trained: Trained, overrides: Overrides, target: Target | None) -> list[Finding]:
    only_reading = Overrides(layout=overrides.layout, config=overrides.config)
    if overrides == only_reading:
        return []
    stated = read_drafter(trained.checkpoint, only_reading, target)
    messages = _contradictions(stated, trained.drafter, overrides, target)
    return [Finding(Code.LOSSY, f"Lossy: {message}", "warning", fix=_FIX) for message in messages]
