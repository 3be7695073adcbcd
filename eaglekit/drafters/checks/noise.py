"""Whether a matrix is still random, whatever its scale and whatever distribution it was drawn from."""

import math

import numpy as np

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.io.tensors import FLOATS, Array, Tensor, floats

_MOST_ROWS = 512
_LEAST_ROWS = 32  # among fewer, no direction can stand out
_MARGIN = 0.06
_TRACY_WIDOM = 4  # noise passes this once in 5,000 times; it sets the margin of a small matrix
_DEVIATIONS = 8
_ENOUGH_VALUES = 1 << 16  # to know a distribution's shape
_USUAL_DEVIATIONS = (0.02, 1)


def _has_leading_direction(values: Array) -> bool:
    """The largest singular value of m x n independent numbers of deviation s is near s (sqrt(m) + sqrt(n))."""
    rows, columns = values.shape
    edge = math.sqrt(np.mean(values**2)) * (math.sqrt(rows) + math.sqrt(columns))
    largest = math.sqrt(np.linalg.eigvalsh(values @ values.T)[-1])
    spread = (rows**-0.5 + columns**-0.5) ** (1 / 3) / (2 * (math.sqrt(rows) + math.sqrt(columns)))
    return largest > (1 + max(_MARGIN, _TRACY_WIDOM * spread)) * edge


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


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and not tensor.parts and bool(tensor.nbytes)


def holds_only_zeros(tensor: Tensor) -> bool:
    """The first row spares reading the rest of any other."""
    if not _is_plain(tensor) or floats(tensor.read(0, 1)).any():
        return False
    return not any(floats(block).any() for block in tensor.blocks(sample=True))


def initialisation(matrix: Tensor, *, of_any_deviation: bool = False) -> str | None:
    """Which initialisation the first rows still follow. Training soon thickens the tails and favours directions.
    A layer that was trained only briefly may do neither, but its deviation has left the usual ones."""
    if not _is_plain(matrix) or len(matrix.shape) != 2:
        return None
    values = floats(matrix.read(0, min(matrix.rows, math.ceil(_ENOUGH_VALUES / matrix.shape[1]))), np.float64)
    if values.size < _ENOUGH_VALUES or not values.any():
        return None
    spread = math.sqrt(np.mean(values**2))
    kurtosis = np.mean(np.square(np.square(values / spread)))
    if abs(kurtosis - 1.8) < 0.02 and np.abs(values).max() < 1.76 * spread:
        return "uniform noise"
    is_usual = of_any_deviation or any(abs(spread / usual - 1) < 0.012 for usual in _USUAL_DEVIATIONS)
    if is_usual and abs(kurtosis - 3) < 0.08 and is_noise(matrix):
        return f"normal noise of deviation {spread:.2g}"
    return None


def random_weights(drafter: Drafter) -> tuple[str, ...]:
    """Only the two that everything passes through. A briefly trained layer may look like noise, and still work."""
    return tuple(name for name in ("fc.weight", HEAD) if name in drafter.weights and is_noise(drafter.weights[name]))
