"""Safe transform: fold away a bias that an engine would drop, and write zeros for those that it always builds."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from eaglekit.conversion.builder import PlanBuilder
from eaglekit.conversion.spelling import architectures
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.layer import OUTPUT_MODULE, QKV_MODULES
from eaglekit.io.tensors import Array, Tensor, computed, filled, floats, is_zero

_NAME = "biases"
_ATTENTION = frozenset({"qkv_bias", "o_bias"})


def _tensor_names(drafter: Drafter, bias: str) -> list[str]:
    return [name for name in drafter.weights if drafter.expected[name].option == bias]


def _nonzero(drafter: Drafter) -> frozenset[str]:
    def is_nonzero(bias: str) -> bool:
        return not all(is_zero(drafter.weights[name]) for name in _tensor_names(drafter, bias))

    return frozenset(filter(is_nonzero, drafter.biases))


def _zeros_for_missing(drafter: Drafter, dtype: str) -> dict[str, Tensor]:
    return {weight.name: filled(weight.shape, dtype) for weight in drafter.missing_weights()}


def _folded_bias(weights: Mapping[str, Tensor], module: str) -> Array:
    values = floats(weights["fc.bias"].array(), np.float64)
    if module != OUTPUT_MODULE:
        matrix = weights[f"layers.0.{module}.weight"]
        values = np.concatenate([floats(rows, np.float64) @ values for rows in matrix.blocks()])
    if own := weights.get(f"layers.0.{module}.bias"):
        values = values + floats(own.array(), np.float64)
    return values.astype(np.float32)


def with_fc_bias_folded(drafter: Drafter) -> Drafter:
    """With no input norm in the first layer, fc's bias b meets only linear maps: W(x + b) = Wx + Wb for q, k and v,
    and the residual's b joins o_proj's bias. Unlike a folded embedding table, every engine keeps these."""
    folded = {}
    for module in (*QKV_MODULES, OUTPUT_MODULE):
        shape = (drafter.weights[f"layers.0.{module}.weight"].rows,)
        folded[f"layers.0.{module}.bias"] = computed("F32", shape, partial(_folded_bias, drafter.weights, module))

    drafter = drafter.without("fc.bias").with_weights(folded)
    drafter = drafter.with_biases(drafter.biases - {"fc_bias"} | _ATTENTION)
    return drafter.with_weights(_zeros_for_missing(drafter, "F32"))


def _fold_if_dropped(plan: PlanBuilder) -> bool:
    unable = [release for release, each in plan.classes().items() if not each.can_build("fc_bias")]
    if unable and plan.drafter.method.can_fold_fc_bias() and "fc_bias" in _nonzero(plan.drafter):
        plan.drafter = with_fc_bias_folded(plan.drafter)
        why = f"{unable[0].name} builds fc without a bias"
        plan.did(_NAME, "folded fc.bias into the attention's biases, exactly", why)
        return True
    return False


def _needed(plan: PlanBuilder, held: frozenset[str]) -> frozenset[str]:
    """The biases that the chosen releases build, given those that matter."""
    drafter = plan.drafter.with_biases(held)
    classes = plan.classes(drafter).values()
    needed = held.union(*(each.forced_biases for each in classes))
    if "fc_bias" in held:
        coupled = {option for each in classes for option in each.switched_with("fc_bias")}
        if coupled:
            return needed | coupled

    # One field, attention_bias, covers all four projections. To name q, k and v alone takes a field or a class of
    # the method's own, and classes under two names do not agree on which.
    can_name_qkv = drafter.method.states_qkv_bias and len(architectures(drafter, classes)) == 1
    if "o_bias" in held or ("qkv_bias" in held and not can_name_qkv):
        return needed | _ATTENTION
    return needed


def _drop(plan: PlanBuilder, bias: str) -> None:
    names = _tensor_names(plan.drafter, bias)
    plan.drop_weights(*names)
    plan.set_options(**{bias: False})
    plan.did(_NAME, f"dropped {', '.join(names)}", "it is all zeros, and not every engine takes it")


def _fill(plan: PlanBuilder, needed: frozenset[str]) -> None:
    plan.drafter = plan.drafter.with_biases(needed)
    zeros = _zeros_for_missing(plan.drafter, plan.drafter.dtype)
    plan.set_weights(zeros)
    why = "the engine builds these biases, and would leave them uninitialised"
    plan.did(_NAME, f"wrote zeros for {', '.join(zeros)}", why)


def normalise_biases(plan: PlanBuilder) -> None:
    held = _nonzero(plan.drafter)
    if _fold_if_dropped(plan):
        held = held - {"fc_bias"} | _ATTENTION  # known without computing them
    needed = _needed(plan, held)
    for bias in sorted(plan.drafter.biases - needed):
        _drop(plan, bias)
    if needed - plan.drafter.biases:
        _fill(plan, needed)
    if not plan.mentions(_NAME):
        plan.skipped(_NAME, "the engine builds the biases that the drafter has")
