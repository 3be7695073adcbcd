"""Dequantize a drafter where an engine cannot load it as it is, and cast its weights on request without overflow."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.engines.releases.release import Fault, Release, matches
from eaglekit.engines.shared.quantization import has_quantized_qkv, quantized_modules, runtime_modules
from eaglekit.findings import listing
from eaglekit.io.quantization.folding import has_rare_parts
from eaglekit.io.tensors import BY_NAME, FLOATS, NAMES, Array, Tensor, cast, floats, is_finite, map_blocks

_NAME = "dtype"


def quantized_weights(drafter: Drafter) -> set[str]:
    return {name for name, tensor in drafter.weights.items() if tensor.parts}


def _loads_as_it_is(plan: PlanBuilder, release: Release, method: str) -> bool:
    drafter = plan.drafter
    drafter_class = release.class_for(drafter)
    if not matches(method, release.loads_quantized) or any(map(has_rare_parts, drafter.weights.values())):
        return False
    if drafter_class and not drafter_class.is_quantization_known:
        return False
    if drafter_class is None or drafter_class.quantizable is None:
        return True  # nothing more is known of it
    if has_quantized_qkv(drafter) and release in plan.struck_by(Fault.SLICES_QKV_WEIGHT):
        return False
    if drafter_class.block and drafter_class.block.own_head_field and HEAD in drafter.weights:
        return False  # with that field, it builds every module otherwise
    modules, packed = runtime_modules(drafter_class, drafter, plan.target), set(quantized_modules(drafter))
    plain_names = {module.name for module in modules if module.weight not in packed}  # layers may share their names
    return packed <= {module.weight for module in modules if module.name not in plain_names}


def _reason(plan: PlanBuilder, method: str, once_quantized: Collection[str]) -> str | None:
    weights = plan.drafter.weights
    if unable := listing(release.name for release in plan.releases if not _loads_as_it_is(plan, release, method)):
        return f"{unable} cannot load them as they are"
    if plan.options.layout:
        return f"the {plan.options.layout} layout holds plain weights"
    if any(name in weights and not weights[name].parts for name in once_quantized):
        return "a transform changed quantized weights"
    if plan.options.dtype:
        return "--dtype asks for plain weights"
    return None


def dequantize_if_needed(plan: PlanBuilder, once_quantized: Collection[str]) -> None:
    """`once_quantized` names the weights that were quantized before the other transforms."""
    quantization = plan.drafter.quantization
    if not quantization:
        return
    why = _reason(plan, quantization.method, once_quantized)
    if not why:
        return
    plan.set_weights({name: replace(tensor, parts={}) for name, tensor in plan.drafter.weights.items()})
    plan.set_options(quantization=None)
    plan.did("quantization", f"dequantized the {quantization.method} weights to float32", why)
    if quantization.rounds_activations:
        plan.warn_of_loss("The dequantized drafter no longer rounds activations.")


def _cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    def checked(block: Array) -> Array:
        result = cast(block, dtype)
        if not is_finite(result) and is_finite(block):
            largest = np.abs(floats(block, np.float64)).max()
            raise Refusal(
                f"{name} holds a value of {largest:.6g}, which would overflow {NAMES[dtype]}.",
                "Use --dtype bfloat16 or float32, or leave the dtype as it is.",
            )
        return result

    return map_blocks(tensor, checked, dtype)


def cast_weights(plan: PlanBuilder) -> None:
    """An overflow shows as the cast tensors are read."""
    asked = plan.options.dtype
    if not asked:
        return
    dtype = BY_NAME[asked]
    changed = {
        name: _cast(name, tensor, dtype)
        for name, tensor in plan.drafter.weights.items()
        if tensor.dtype in FLOATS and tensor.dtype != dtype
    }
    if not changed:
        plan.skipped(_NAME, f"the weights are {asked} already")
        return
    plan.set_weights(changed)
    plan.did(_NAME, f"cast {len(changed)} tensors to {asked}", "--dtype asks for it")
    if dtype != "F32":
        plan.warn_of_loss(f"Casting to {asked} rounds the weights.")
