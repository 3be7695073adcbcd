"""Hidden states in int8. A slot is stored as its values, and then one bfloat16 scale for each group of them."""

from dataclasses import replace

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Array, Tensor, floats, from_array, map_blocks

GROUP = 32  # a massive activation costs only its own group any precision
_STORED = "int8"  # among a tensor's `parts`


def slot_bytes(size: int) -> int:
    return size + 2 * -(-size // GROUP)


def _grouped(values: Array) -> Array:
    """[..., groups, GROUP] in float32, with zeros after the last value."""
    if padding := -values.shape[-1] % GROUP:
        values = np.pad(floats(values), [(0, 0)] * (values.ndim - 1) + [(0, padding)])
    return floats(values).reshape(*values.shape[:-1], values.shape[-1] // GROUP, GROUP)


def _ungrouped(groups: Array, size: int) -> Array:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * GROUP)[..., :size]


def _widened(scales: Array) -> Array:
    return (scales.astype(np.uint32) << 16).view(np.float32)[..., None]


def encode(values: Array) -> Array:
    groups = _grouped(values)
    least_scales = np.abs(groups).max(-1) / np.float32(127)
    if not np.isfinite(least_scales).all():
        raise EaglekitError(Code.NOT_FINITE, "The target's hidden states hold NaN or infinite values.")
    scales = ((least_scales.view(np.uint32) + 0xFFFF) >> 16).astype(np.uint16)  # rounded up, so that nothing is clipped
    groups /= _widened(np.maximum(scales, 1))
    steps = _ungrouped(np.rint(groups, out=groups).astype(np.int8), values.shape[-1])
    return np.concatenate([steps.view(np.uint8), scales.view(np.uint8)], axis=-1)


def decode(stored: Array, size: int) -> Array:
    groups = _grouped(stored[..., :size].view(np.int8))
    with np.errstate(all="ignore"):
        groups *= _widened(stored[..., size:].copy().view(np.uint16))
    return _ungrouped(groups, size)


def decoded(stored: Tensor, size: int) -> Tensor:
    """It reads as float32."""
    values = map_blocks(stored, lambda block: decode(block, size), "F32", (*stored.shape[:-1], size))
    return replace(values, parts={_STORED: stored})


def quantized(hidden_states: Tensor) -> Tensor:
    stored = np.concatenate([encode(block) for block in hidden_states.blocks()] or [encode(hidden_states.array())])
    return decoded(from_array(stored), hidden_states.shape[-1])


def is_quantized(hidden_states: Tensor) -> bool:
    return _STORED in hidden_states.parts


def stored_form(hidden_states: Tensor) -> Tensor:
    return hidden_states.parts.get(_STORED, hidden_states)
