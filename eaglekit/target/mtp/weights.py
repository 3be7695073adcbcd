"""Single modules, filled from stored tensors whose quantized parts have been folded."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import tensors as lazy
from eaglekit.io.formats.torch import read_torch
from eaglekit.nn.device import Placement
from eaglekit.nn.linear import PackedLinear, input_rounding

Stored = Mapping[str, lazy.Tensor]


def stored_weight(stored: Stored, start: str, shape: tuple[int, ...], part: str = "weight") -> lazy.Tensor:
    weight = stored.get(start + part)
    if weight is None or weight.shape != shape:
        message = f"{start}{part} should be a tensor of {list(shape)}, not {weight and list(weight.shape)}."
        raise EaglekitError(Code.TENSOR_SHAPE, message, "Check that the config belongs to these weights.")
    return weight


def _loaded(weight: lazy.Tensor, placement: Placement) -> Tensor:
    return read_torch(weight).to(placement.device, placement.dtype)


def stored_norm(like: Any, stored: Stored, start: str, placement: Placement) -> Any:
    """Of the family's own class, since some scale by one plus their weight."""
    norm = copy.deepcopy(like)
    weight = _loaded(stored_weight(stored, start, tuple(like.weight.shape)), placement)
    norm.weight = nn.Parameter(weight, requires_grad=False)
    return norm


def stored_linear(stored: Stored, start: str, shape: tuple[int, ...], model: Target, placement: Placement) -> nn.Module:
    weight = stored_weight(stored, start, shape)
    bias = _loaded(stored_weight(stored, start, shape[:1], "bias"), placement) if f"{start}bias" in stored else None
    linear = PackedLinear(_loaded(weight, placement), bias)
    rounding = input_rounding(start.removesuffix("."), weight, model.quantization)
    return nn.Sequential(rounding, linear) if rounding else linear
