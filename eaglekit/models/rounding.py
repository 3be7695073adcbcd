"""A W8A8 or FP8 model rounds each projection's input too."""

from typing import Any

from torch import Tensor, nn

from eaglekit.files import tensors as lazy
from eaglekit.files.quantized import Quantization, compressed_scheme
from eaglekit.files.torch import read_torch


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
    arguments = compressed_scheme(name, quantization).input_activations
    stored = {part: read_torch(tensor) for part, tensor in weight.parts.items() if part.startswith("input_")}
    return RoundInputs(arguments, stored) if arguments else None
