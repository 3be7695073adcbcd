"""Lazy tensors, read a block of rows at a time with numpy, so that static commands never load torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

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

_BLOCK_BYTES = 2 << 20  # stays in the processor's cache between reading, checking and writing
_REMOTE_BLOCK_BYTES = 32 << 20
_SAMPLE_BYTES = 32 << 10
_SAMPLES = 4
_WHOLE_BYTES = {False: 64 << 20, True: 256 << 10}  # by `remote`: larger tensors are sampled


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


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Tensor:
    """`read(start, stop)` gives those rows. A quantized weight reads as floats and keeps its stored form in `parts`."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    remote: bool = False
    location: tuple[Path, str] | None = None  # a local safetensors file that holds it as it is, and its name there
    parts: Mapping[str, "Tensor"] = field(default_factory=dict)
    verify: Callable[[], None] | None = None  # to be called before `location` or `parts` is used without `read`
    resident: Callable[[], Any] | None = None  # gives it as a torch tensor, on the device where a trainer holds it

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def array(self) -> Array:
        return self.read(0, self.rows).reshape(self.shape)

    def integers(self) -> Array:
        return floats(self.array(), np.int64)

    def spans(self, *, sample: bool = False) -> list[tuple[int, int]]:
        """Row ranges that cover the tensor, or with `sample` a few spread over a large one."""
        row_bytes = max(1, self.nbytes // max(1, self.rows))
        if sample and self.nbytes > _WHOLE_BYTES[self.remote]:
            step = max(1, _SAMPLE_BYTES // row_bytes)
            starts = {(self.rows - step) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}
            return [(start, start + step) for start in sorted(starts)]
        step = max(1, (_REMOTE_BLOCK_BYTES if self.remote else _BLOCK_BYTES) // row_bytes)
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows if self.nbytes else 0, step)]

    def blocks(self, *, sample: bool = False) -> Iterator[Array]:
        return (self.read(start, stop) for start, stop in self.spans(sample=sample))

    def is_finite(self, *, sample: bool = False) -> bool:
        if self.resident and self.dtype in FLOATS and self.nbytes:
            return all(bound.isfinite() for bound in self.resident().aminmax())
        return all(map(is_finite, self.blocks(sample=sample)))


def from_array(array: Array) -> Tensor:
    rows = np.atleast_1d(array)
    return Tensor(BY_DTYPE[array.dtype], array.shape, lambda start, stop: rows[start:stop])


def filled(shape: tuple[int, ...], dtype: str, value: float = 0) -> Tensor:
    return Tensor(dtype, shape, lambda start, stop: cast(np.full((stop - start, *shape[1:]), value, np.float32), dtype))


def identity(size: int) -> Tensor:
    return Tensor("F32", (size, size), lambda start, stop: np.eye(stop - start, size, start, np.float32))


def map_blocks(
    tensor: Tensor, change: Callable[[Array], Array], dtype: str | None = None, shape: tuple[int, ...] | None = None
) -> Tensor:
    """A tensor with the same number of rows, each block passed through `change`."""
    return Tensor(
        dtype or tensor.dtype,
        shape or tensor.shape,
        lambda start, stop: change(tensor.read(start, stop)),
        tensor.remote,
    )


def _on_device(tensor: Tensor, change: Callable[[Any], Any]) -> Callable[[], Any] | None:
    """The same change to a resident tensor, where it lies."""
    resident = tensor.resident
    return (lambda: change(resident())) if resident else None


def _overwritten(value: Any, rows: int, start: int, block: Array) -> Any:
    """A copy of a torch tensor, padded with zeros to `rows`, that holds `block` from the row `start`."""
    copy = value.new_zeros((rows, *value.shape[1:]))
    copy[: len(value)] = value[:rows]
    copy[start : start + len(block)] = value.new_tensor(floats(block))
    return copy


def take_rows(tensor: Tensor, index: Array) -> Tensor:
    """Row i is the tensor's row `index[i]`. Suits an index that is close to ascending."""
    step = tensor.spans()[0][1]

    def read(start: int, stop: int) -> Array:
        wanted = index[start:stop]
        rows = np.empty((len(wanted), *tensor.shape[1:]), DTYPES[tensor.dtype])
        for block in np.unique(wanted // step):
            here = wanted // step == block
            low, high = int(wanted[here].min()), int(wanted[here].max())
            rows[here] = tensor.read(low, high + 1)[wanted[here] - low]
        return rows

    resident = _on_device(tensor, lambda value: value[index])
    return Tensor(tensor.dtype, (len(index), *tensor.shape[1:]), read, tensor.remote, resident=resident)


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor cut to `rows`, or padded to it with zeros."""
    if rows == tensor.rows:
        return tensor

    def read(start: int, stop: int) -> Array:
        block = np.zeros((stop - start, *tensor.shape[1:]), DTYPES[tensor.dtype])
        if start < tensor.rows:
            block[: tensor.rows - start] = tensor.read(start, min(stop, tensor.rows))
        return block

    resident = _on_device(tensor, lambda value: _overwritten(value, rows, 0, np.empty((0, *tensor.shape[1:]))))
    return Tensor(tensor.dtype, (rows, *tensor.shape[1:]), read, tensor.remote, resident=resident)


def with_row(tensor: Tensor, index: int, row: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Array:
        block = tensor.read(start, stop)
        if start <= index < stop:
            block = block.copy()
            block[index - start] = cast(row.array(), tensor.dtype)
        return block

    resident = _on_device(tensor, lambda value: _overwritten(value, tensor.rows, index, read(index, index + 1)))
    return Tensor(tensor.dtype, tensor.shape, read, tensor.remote, resident=resident)


def extended(tensor: Tensor, longer: Tensor) -> Tensor:
    """The tensor, followed by the rows that only `longer` has."""

    def read(start: int, stop: int) -> Array:
        block = with_rows(tensor, longer.rows).read(start, stop)
        if stop > tensor.rows:
            first = max(start, tensor.rows)
            block[first - start :] = cast(longer.read(first, stop), tensor.dtype)
        return block

    own, whole = tensor.rows, longer.rows
    resident = _on_device(tensor, lambda value: _overwritten(value, whole, own, read(own, whole)))
    return Tensor(tensor.dtype, (whole, *tensor.shape[1:]), read, tensor.remote, resident=resident)


def computed(dtype: str, shape: tuple[int, ...], compute: Callable[[], Array]) -> Tensor:
    """A small tensor that is worked out when it is first read."""
    values = cache(compute)
    return Tensor(dtype, shape, lambda start, stop: values()[start:stop])


def raw_bytes(block: Array) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def is_zero(tensor: Tensor) -> bool:
    return not any(floats(block).any() for block in tensor.blocks())


Equality = Literal["equal", "probably equal", "different"]


def compare(first: Tensor, second: Tensor, *, sample: bool = False) -> Equality:
    """Compare values. Across dtypes, a tensor equals its own rounding."""
    if first is second or (first.location and first.location == second.location and first.shape == second.shape):
        return "equal"
    if first.shape != second.shape:
        return "different"
    spans = (second if second.remote else first).spans(sample=sample)
    for start, stop in spans:
        a, b = first.read(start, stop), second.read(start, stop)
        if a.dtype == b.dtype and raw_bytes(a).tobytes() == raw_bytes(b).tobytes():
            continue
        roundings = [(cast(a, second.dtype), b)] if second.dtype in FLOATS else [(a, b)]
        roundings += [(a, cast(b, first.dtype))] if first.dtype in FLOATS else []
        if not any(np.array_equal(floats(x, np.float64), floats(y, np.float64)) for x, y in roundings):
            return "different"
    return "equal" if sum(stop - start for start, stop in spans) >= first.rows or not spans else "probably equal"
