"""Linear maps for inference: weights laid out once for oneDNN on a CPU, and the rounding of a W8A8 model's inputs."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.io import tensors as lazy
from eaglekit.io.formats.torch import read_torch
from eaglekit.io.quantization.config import Quantization, not_covered
from eaglekit.io.quantization.folding import layout_of
from eaglekit.io.quantization.layouts import Module

# oneDNN takes about 20 µs to start a call and 1 ms to plan a new shape, which fewer weights than this do not earn back.
_FEWEST_WEIGHTS = 2**16

# Each planned shape stays in two caches, with most of a megabyte. By default they hold 1,024.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def _has_onednn(weight: Tensor) -> bool:
    """torch's default float32 kernels leave AVX-512 unused on AMD processors, and repack the weights at every call."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    return hasattr(torch.ops.mkldnn, "_reorder_linear_weight")  # the operator is not a stable part of torch


class PackedLinear(nn.Module):
    """Without `reorder` the weights stay as they are laid out, which suits those that are used only briefly."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, reorder: bool = True) -> None:
        super().__init__()
        self.uses_onednn = weight.numel() >= _FEWEST_WEIGHTS and _has_onednn(weight)
        self.matrix = weight.detach()
        if self.uses_onednn and reorder:
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix.contiguous(), 128)
        self.offset = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.uses_onednn:
            outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.matrix, self.offset, "none", [], "")
            return outputs
        return nn.functional.linear(inputs, self.matrix, self.offset)


class RoundInputs(nn.Module):
    def __init__(self, arguments: Any, stored: dict[str, Tensor]) -> None:
        super().__init__()
        self.arguments = arguments  # compressed-tensors' description of the rounding
        self.stored = stored

    def forward(self, inputs: Tensor) -> Tensor:
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

        stored = {name: value.to(inputs.device) for name, value in self.stored.items()}
        rows = inputs.reshape(1, -1, inputs.shape[-1])
        global_scale = stored.get("input_global_scale")
        if self.arguments.dynamic:
            scale, zero_point = compute_dynamic_scales_and_zp(rows, self.arguments, None, global_scale)
        else:
            scale, zero_point = stored["input_scale"], stored.get("input_zero_point")
        rounded: Tensor = fake_quantize(rows, scale, zero_point, self.arguments, global_scale=global_scale)
        return rounded.view_as(inputs).to(inputs.dtype)


def input_rounding(name: str, weight: lazy.Tensor, quantization: Quantization | None) -> RoundInputs | None:
    """That of the module with this name and weight."""
    if not (weight.parts and quantization and quantization.rounds_activations):
        return None
    inputs = layout_of(Module(name, weight.parts, weight.shape, quantization)).inputs
    if not inputs.values:
        return None
    from compressed_tensors.quantization import QuantizationArgs

    try:
        arguments = QuantizationArgs.model_validate(inputs.values)
    except ValueError as error:
        raise not_covered(f"{inputs.prefix[:-1]} of {inputs.name}, which compressed-tensors does not take") from error
    stored = {part: read_torch(tensor) for part, tensor in weight.parts.items() if part.startswith("input_")}
    return RoundInputs(arguments, stored)
