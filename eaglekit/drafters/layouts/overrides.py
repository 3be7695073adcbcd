"""Apply what the user, or `diagnose`, says about how a drafter was trained."""

from dataclasses import asdict, replace
from typing import Any

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_USER
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.io.fields import Fields
from eaglekit.nn.patterns import with_causality
from eaglekit.nn.rope import read_scaling
from eaglekit.options import Overrides, require


def _changed_options(drafter: Drafter, overrides: Overrides) -> dict[str, Any]:
    method, rope = drafter.method, drafter.attention.rope
    changes: dict[str, Any] = {}
    for name, value in asdict(overrides).items():
        if isinstance(value, bool) and name not in ("causal", "adjacent_pairs"):
            require(name in method.flags or not value, f"{name} is not an option of {method.title}.")
            if name in method.flags:
                changes[name] = value
    if overrides.adjacent_pairs not in (None, drafter.rotates_adjacent_pairs):
        changes["rope_interleave"] = overrides.adjacent_pairs
        if method.flags.get("adjacent_pairs"):
            changes["adjacent_pairs"] = False
    if overrides.causal is not None:
        require(isinstance(method, DFlash), f"causal is not an option of {method.title}.")
        changes["patterns"] = with_causality(drafter.attention.patterns, overrides.causal)
    if overrides.mask_token_id is not None:
        require(isinstance(method, DFlash), f"mask_token_id is not an option of {method.title}.")
        changes["mask_token_id"] = overrides.mask_token_id
    if overrides.taps is not None:
        require(
            method.num_aux_layers, "This drafter reads the target's final state, so it has no auxiliary layers to set."
        )
        changes["aux_layers"] = tuple(sorted(overrides.taps))
    if overrides.rope_theta is not None:
        rope = changes["rope"] = replace(rope, theta=float(overrides.rope_theta))
    if overrides.rope_scaling is not None:
        stated = Fields(overrides.rope_scaling, "the override of rope_scaling")
        changes["rope"] = replace(rope, scaling=read_scaling(stated, drafter.context_length))
    return changes


def _with_fc_order(drafter: Drafter, order: tuple[int, ...]) -> Drafter:
    inputs = drafter.method.fc_inputs
    require(sorted(order) == list(range(inputs)), f"fc_order must hold each of 0 to {inputs - 1} once.")
    return drafter.with_weights(drafter.method.with_fc_order(drafter.weights, order, drafter.target_hidden_size))


def _with_target_head(drafter: Drafter, target: Target | None) -> Drafter:
    """Share the target's head, or take its rows for a reduced vocabulary."""
    if not drafter.method.has_draft_vocabulary or drafter.draft_vocab_size == drafter.vocab_size:
        return replace(drafter.without(HEAD, TOKEN_MAP), draft_vocab_size=drafter.vocab_size)
    token_map = drafter.weights.get(TOKEN_MAP)
    if not target or not token_map or token_map.shape != (drafter.draft_vocab_size,):
        return drafter.without(HEAD)
    return drafter.with_listed_head(target)


def _with_vocab_weights(drafter: Drafter, overrides: Overrides, target: Target | None) -> Drafter:
    require(overrides.embedding != "own" or EMBEDDING in drafter.weights, "The drafter has no embedding of its own.")
    require(overrides.head != "own" or HEAD in drafter.weights, "The drafter has no head of its own.")
    if overrides.embedding == "target":
        drafter = drafter.without(EMBEDDING)
    if overrides.head == "target":
        drafter = _with_target_head(drafter, target)
    return drafter


def apply_overrides(drafter: Drafter, overrides: Overrides, target: Target | None) -> Drafter:
    options = _changed_options(drafter, overrides)
    vocab_weights = [which for which in ("embedding", "head") if getattr(overrides, which)]
    names = [{"patterns": "attention", "aux_layers": "taps"}.get(name, name) for name in (*options, *vocab_weights)]
    sources = {**drafter.sources, **dict.fromkeys(names, FROM_USER)}
    changed = drafter.with_options(**options, sources=sources)
    if overrides.fc_order:
        changed = _with_fc_order(changed, overrides.fc_order)
    changed = _with_vocab_weights(changed, overrides, target)
    switched_off = drafter.expected.keys() - changed.expected.keys()
    return changed.without(*switched_off)
