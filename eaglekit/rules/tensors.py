"""Rules on the tensors themselves: all present, none unknown, of the right shape, finite and trained."""

import math
from collections.abc import Iterator

import numpy as np

from eaglekit.files.dtypes import FLOATS, floats, is_finite
from eaglekit.files.tensors import Tensor
from eaglekit.findings import Code, Finding, listing
from eaglekit.layouts.read import Trained
from eaglekit.spec.weights import EMBEDDING, HEAD, Role, Weight

_SMALL_BYTES = 64 << 10  # what is read of a remote checkpoint
_ENOUGH_VALUES = 1 << 16  # to know a distribution's shape


def _as_stored(trained: Trained, name: str) -> str:
    """A tensor's name in these files, also for one that they lack."""
    midlayer = any("midlayer." in stored for stored in trained.stored_names.values())
    return trained.stored_names.get(name) or (name.replace("layers.0.", "midlayer.") if midlayer else name)


def _check_missing(trained: Trained) -> Iterator[Finding]:
    missing = trained.drafter.missing_weights()
    if lost := listing(_as_stored(trained, weight.name) for weight in missing if not weight.is_switched_norm):
        yield Finding(Code.TENSOR_MISSING, f"Missing tensor: {lost}.", expected=lost, found="nothing")
    for option in dict.fromkeys(weight.option for weight in missing if weight.is_switched_norm):
        norms = listing(weight.name for weight in missing if weight.option == option)
        message = f"{option} is true, but its tensor is missing: {norms}."
        fix = f"If the drafter was trained without it, pass --set {option}=false; `eaglekit diagnose` can tell."
        yield Finding(Code.NORM_MISSING, message, expected=norms, found="nothing", fix=fix)


def _check_form(weight: Weight, tensor: Tensor, stored_name: str) -> Iterator[Finding]:
    if tensor.shape != weight.shape:
        expected, found = str(list(weight.shape)), str(list(tensor.shape))
        message = f"{stored_name} has the shape {found}, but the config implies {expected}."
        yield Finding(Code.TENSOR_SHAPE, message, expected=expected, found=found)
    elif weight.role is not Role.INDEX and tensor.dtype not in FLOATS:
        message = f"{stored_name} holds {tensor.dtype} values, but no quantization config explains them."
        yield Finding(Code.TENSOR_SHAPE, message, expected="floating point", found=tensor.dtype)


def check_inventory(trained: Trained) -> Iterator[Finding]:
    tensors, expected = trained.drafter.weights, trained.drafter.expected
    yield from _check_missing(trained)
    if unknown := listing(_as_stored(trained, name) for name in tensors if name not in expected):
        yield Finding(Code.TENSOR_UNKNOWN, f"Unknown tensor: {unknown}.", found=unknown)
    for name, tensor in tensors.items():
        if name in expected:
            yield from _check_form(expected[name], tensor, _as_stored(trained, name))


def initialisation(tensor: Tensor) -> str | None:
    """Which of the usual initialisations the first rows still follow. Training soon thickens the tails."""
    if tensor.dtype not in FLOATS or tensor.parts or not tensor.nbytes:
        return None
    values = floats(tensor.read(0, min(tensor.rows, math.ceil(_ENOUGH_VALUES / tensor.shape[1]))), np.float64)
    if not values.any():
        return "all zeros" if not any(floats(block).any() for block in tensor.blocks(sample=True)) else None
    spread = math.sqrt(np.mean(values**2))
    kurtosis = np.mean(np.square(np.square(values / spread)))
    if values.size < _ENOUGH_VALUES:
        return None
    if abs(kurtosis - 1.8) < 0.02 and np.abs(values).max() < 1.76 * spread:
        return "uniform noise"
    usual = [deviation for deviation in (0.02, 1) if abs(spread / deviation - 1) < 0.012]
    return f"normal noise of deviation {usual[0]}" if usual and abs(kurtosis - 3) < 0.08 else None


def check_values(trained: Trained) -> Iterator[Finding]:
    """Large tensors are sampled; `convert` and `validate` go on to read every value."""
    broken, untrained = [], []
    for name, tensor in trained.drafter.weights.items():
        if tensor.remote and (tensor.nbytes > _SMALL_BYTES or tensor.parts):
            continue
        stored = tensor.parts.values() if tensor.parts else [tensor]
        if not all(is_finite(block) for part in stored for block in part.blocks(sample=True)):
            broken.append(_as_stored(trained, name))
        elif len(tensor.shape) == 2 and name not in (EMBEDDING, HEAD) and (how := initialisation(tensor)):
            untrained.append(f"{_as_stored(trained, name)} ({how})")
    if broken:
        yield Finding(Code.NOT_FINITE, f"{listing(broken)} holds NaN or infinite values.", found=listing(broken))
    if untrained:
        yield Finding(Code.UNTRAINED, f"These weights look as if never trained: {listing(untrained)}.", "warning")
