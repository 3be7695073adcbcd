"""Safetensors' dtypes in numpy. Those that numpy lacks are held as opaque bits and converted here: importing torch
or ml_dtypes for them would take longer than a whole `check`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# torch's name for each, which is numpy's too where it has one.
NAMES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
BY_NAME = {name: code for code, name in NAMES.items()}
DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype("V2" if code == "BF16" else [(name, "u1")] if code.startswith("F8") else name)
    for code, name in NAMES.items()
}
BY_DTYPE = {dtype: code for code, dtype in DTYPES.items()}
FLOATS = ("F16", "BF16", "F32", "F64")

# The lowest bit pattern that is NaN or infinite.
_NOT_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F8_E4M3": 0x7F, "F8_E5M2": 0x7C}


def numeric(block: Array) -> Array:
    """The same values in a dtype that numpy can compute with: float32 for those that it lacks."""
    code = BY_DTYPE[block.dtype]
    if code == "BF16":
        return (block.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if code.startswith("F8"):
        import torch

        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(getattr(torch, NAMES[code])).float().numpy()
        return np.take(values, block.view(np.uint8))
    return block


def floats(block: Array, dtype: type = np.float32) -> Array:
    with np.errstate(all="ignore"):
        return numeric(block).astype(dtype)


def cast(block: Array, code: str) -> Array:
    """To one of FLOATS, rounding to the nearest and ties to even."""
    with np.errstate(all="ignore"):
        if code != "BF16":
            return numeric(block).astype(DTYPES[code])
        values = floats(block)
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded.astype(np.uint16).view(DTYPES[code])


def is_finite(block: Array) -> bool:
    code, size = BY_DTYPE[block.dtype], block.itemsize
    if code in _NOT_FINITE and block.size:
        # Two integer maxima, one for each sign, are many times faster than `isfinite` on narrow floats.
        lowest, sign = _NOT_FINITE[code], 1 << (8 * size - 1)
        return bool(block.view(f"i{size}").max() < lowest and block.view(f"u{size}").max() < (lowest | sign))
    return block.dtype.kind != "f" or bool(np.isfinite(block).all())
