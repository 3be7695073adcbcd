"""Beginnings that requests share, such as a system prompt or earlier turns, whose hidden states are stored once."""

from dataclasses import dataclass, field

import numpy as np

from eaglekit.io.tensors import Array
from eaglekit.trace.records import Trace

_LEAST_RUN = 8  # slots; fewer are not worth a read of their own
# The relative error by which the same hidden states may differ between two batches.
_ROUNDING = {"float32": 2**-12, "float16": 2**-7, "int8": 2**-6, "bfloat16": 2**-4}
_ROPE_BY_LENGTH = ("longrope", "su", "dynamic")


@dataclass(slots=True)
class Beginnings:
    """Add requests in the order of their tokens' bytes, which puts each after the one that it shares the most with."""

    _last: bytes = b""
    _runs: list[tuple[int, int]] = field(default_factory=list)  # of its slots: the first, and the request that holds it

    def common(self, tokens: bytes) -> int:
        """How many slots a request with these int32 tokens may take from the last one."""
        count = min(len(tokens), len(self._last)) // 4
        if count < _LEAST_RUN:
            return 0
        differs = np.frombuffer(tokens, np.int32, count) != np.frombuffer(self._last, np.int32, count)
        length = int(differs.argmax()) if differs.any() else count
        start = next((start for start, _ in reversed(self._runs) if start < length), 0)
        return length if length - start >= _LEAST_RUN else start

    def add(self, request: int, tokens: bytes, shared: int) -> int:
        """Gives the request that holds the last of the shared slots. Without any, that is this one."""
        while self._runs and self._runs[-1][0] >= shared:
            self._runs.pop()
        parent = self._runs[-1][1] if self._runs else request
        self._runs.append((shared, request))
        self._last = tokens
        return parent


def relative_error(ours: Array, theirs: Array) -> float:
    """Between two layers of [slots, size]. Each slot counts alike, so that a massive activation hides no other slot."""
    difference = ours - theirs
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", difference, difference) / (np.einsum("ij,ij->i", ours, ours) + 1e-30)
        return float(np.sqrt(squares.mean()))


def rounding_of(trace: Trace) -> float:
    """A rounding KV cache, or quantized activations, are as coarse as bfloat16. Where a rotation depends on the
    request's length, no coarse rounding may hide that."""
    settings, target = trace.identity.settings, trace.target
    ropes = map(target.text.section, ("rope_scaling", "rope_parameters"))
    if any(rope.values.get(key) in _ROPE_BY_LENGTH for rope in ropes for key in ("rope_type", "type")):
        return _ROUNDING["float32"]
    dtype = "bfloat16" if settings.kv_cache_dtype or target.quantization else settings.dtype
    return max(_ROUNDING[dtype], _ROUNDING.get(trace.features, 0))
