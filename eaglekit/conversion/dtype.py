"""Cast the weights on request, refusing to overflow."""

import numpy as np

from eaglekit.conversion.work import Refusal, Work
from eaglekit.files.dtypes import BY_NAME, FLOATS, NAMES, Array, cast, floats, is_finite
from eaglekit.files.tensors import Tensor, map_blocks
from eaglekit.findings import Code, Finding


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


def cast_weights(work: Work) -> None:
    """An overflow shows as the cast tensors are read."""
    if not work.options.dtype:
        return
    dtype = BY_NAME[work.options.dtype]
    others = {name: t for name, t in work.drafter.weights.items() if t.dtype in FLOATS and t.dtype != dtype}
    if not others:
        work.skipped("dtype", f"the weights are {work.options.dtype} already")
        return
    work.change({name: _cast(name, tensor, dtype) for name, tensor in others.items()})
    work.did("dtype", f"cast {len(others)} tensors to {work.options.dtype}", "--dtype asks for it")
    if dtype != "F32":
        work.findings.append(Finding(Code.LOSSY, f"Casting to {work.options.dtype} rounds the weights.", "warning"))
