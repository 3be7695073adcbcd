"""A W8A8 or FP8 drafter rounds each projection's input too."""

from typing import Any

from torch import Tensor, nn

from eaglekit.files import tensors as lazy
from eaglekit.files.quantized import Quantization, compressed_scheme
from eaglekit.files.torch import to_torch


class RoundInputs(nn.Module):
    def __init__(self, arguments: Any, stored: dict[str, Tensor]) -> None:
        super().__init__()
        self.arguments = arguments  # compressed-tensors' description of the rounding
        self.stored = stored

    def forward(self, inputs: Tensor) -> Tensor:
        from compressed_tensors.quantization import fake_quantize
        from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

        stored = {name: value.to(inputs.device) for name, value in self.stored.items()}
        global_scale = stored.get("input_global_scale")
        if self.arguments.dynamic:
            scale, zero_point = compute_dynamic_scales_and_zp(inputs[None], self.arguments, None, global_scale)
        else:
            scale, zero_point = stored["input_scale"], stored.get("input_zero_point")
        rounded: Tensor = fake_quantize(inputs[None], scale, zero_point, self.arguments, global_scale=global_scale)
        return rounded[0]


def with_rounded_inputs(linear: nn.Module, name: str, weight: lazy.Tensor, quantization: Quantization) -> nn.Module:
    arguments = compressed_scheme(name, quantization).input_activations
    if not arguments:
        return linear
    stored = {part: to_torch(tensor) for part, tensor in weight.parts.items() if part.startswith("input_")}
    return nn.Sequential(RoundInputs(arguments, stored), linear)
