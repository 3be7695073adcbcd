"""Whether a matrix is still random, whatever its scale and whatever distribution it was drawn from."""

import math

import numpy as np

from eaglekit.files.dtypes import Array, floats
from eaglekit.files.tensors import Tensor
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import HEAD

_MOST_ROWS = 512
_LEAST_ROWS = 32  # among fewer, no direction can stand out
_MARGIN = 1.06  # noise of that many rows stays under this
_DEVIATIONS = 8


def _has_leading_direction(values: Array) -> bool:
    """The largest singular value of m x n independent numbers of deviation s is near s (sqrt(m) + sqrt(n))."""
    rows, columns = values.shape
    edge = math.sqrt(np.mean(values**2)) * (math.sqrt(rows) + math.sqrt(columns))
    largest = math.sqrt(np.linalg.eigvalsh(values @ values.T)[-1])
    return largest > _MARGIN * edge


def _has_uneven_columns(values: Array) -> bool:
    """Muon's steps favour no direction, but still make some inputs count for more than others."""
    rows, columns = values.shape
    squares = values**2
    by_chance = rows * squares.var()
    return bool(squares.sum(axis=0).var() > by_chance * (1 + _DEVIATIONS * math.sqrt(2 / columns)))


def is_noise(matrix: Tensor) -> bool:
    if matrix.rows < _LEAST_ROWS:
        return False
    values = floats(matrix.read(0, min(matrix.rows, _MOST_ROWS)), np.float32)
    return not (_has_leading_direction(values) or _has_uneven_columns(values))


def random_weights(drafter: Drafter) -> tuple[str, ...]:
    """Only the two that everything passes through. A briefly trained layer may look like noise, and still work."""
    return tuple(name for name in ("fc.weight", HEAD) if name in drafter.weights and is_noise(drafter.weights[name]))
