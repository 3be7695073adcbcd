"""Lazy tensors, read a block of rows at a time with numpy, so that static commands never load torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Keyed by safetensors' names.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "U16": np.dtype(np.uint16),
    "I16": np.dtype(np.int16),
    "U32": np.dtype(np.uint32),
    "I32": np.dtype(np.int32),
    "U64": np.dtype(np.uint64),
    "I64": np.dtype(np.int64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
}
DTYPE_BY_NAME = {dtype.name: code for code, dtype in DTYPES.items()}  # numpy and torch agree on these names
FLOATS = ("F16", "BF16", "F32", "F64")

_BLOCK_BYTES = 2 << 20  # stays in the processor's cache between reading, checking and writing
_REMOTE_BLOCK_BYTES = 32 << 20
_SAMPLE_BYTES = 32 << 10
_SAMPLES = 4
_WHOLE_BYTES = {False: 64 << 20, True: 256 << 10}  # by `remote`: larger tensors are sampled
_INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00}


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Tensor:
    """`read(start, stop)` gives those rows. A quantized weight reads as floats and keeps its stored form in `parts`."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    remote: bool = False
    location: tuple[Path, int] | None = None  # file and offset, where the bytes lie on disk as they are
    parts: Mapping[str, "Tensor"] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def array(self) -> Array:
        return self.read(0, self.rows).reshape(self.shape)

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


def from_array(array: Array) -> Tensor:
    rows = np.atleast_1d(array)
    return Tensor(DTYPE_BY_NAME[array.dtype.name], array.shape, lambda start, stop: rows[start:stop])


def filled(shape: tuple[int, ...], dtype: str, value: float = 0) -> Tensor:
    return Tensor(dtype, shape, lambda start, stop: np.full((stop - start, *shape[1:]), value, DTYPES[dtype]))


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

    return Tensor(tensor.dtype, (len(index), *tensor.shape[1:]), read, tensor.remote)


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor cut to `rows`, or padded to it with zeros."""
    if rows == tensor.rows:
        return tensor

    def read(start: int, stop: int) -> Array:
        block = np.zeros((stop - start, *tensor.shape[1:]), DTYPES[tensor.dtype])
        if start < tensor.rows:
            block[: tensor.rows - start] = tensor.read(start, min(stop, tensor.rows))
        return block

    return Tensor(tensor.dtype, (rows, *tensor.shape[1:]), read, tensor.remote)


def raw_bytes(block: Array) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def is_finite(block: Array) -> bool:
    dtype = DTYPE_BY_NAME[block.dtype.name]
    if dtype in _INFINITY_BITS and block.size:
        # Two integer maxima are many times faster than `isfinite` on 16-bit floats.
        bits = _INFINITY_BITS[dtype]
        return bool(block.view(np.int16).max() < bits and block.view(np.uint16).max() < (bits | 0x8000))
    return "F" not in dtype or bool(np.isfinite(block).all())


def is_zero(tensor: Tensor) -> bool:
    return not any(block.astype(np.float32).any() for block in tensor.blocks())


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
        if a.dtype == b.dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8)):
            continue
        with np.errstate(all="ignore"):
            wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
            casts = [(wide_a.astype(b.dtype), wide_b)] * (second.dtype in FLOATS)
            casts += [(wide_b.astype(a.dtype), wide_a)] * (first.dtype in FLOATS)
            if not any(np.array_equal(cast.astype(np.float64), other) for cast, other in casts or [(a, wide_b)]):
                return "different"
    return "equal" if sum(stop - start for start, stop in spans) >= first.rows or not spans else "probably equal"
