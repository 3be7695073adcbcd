"""Cast the weights on request, refusing to overflow."""

import numpy as np

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.files.dtypes import BY_NAME, FLOATS, NAMES, Array, cast, floats, is_finite
from eaglekit.files.tensors import Tensor, map_blocks

_NAME = "dtype"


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
