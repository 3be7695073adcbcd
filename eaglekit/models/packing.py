"""A linear map for inference, put in place of a model's own. On a CPU all but the smallest go through oneDNN, with
the weights laid out once for it."""

import torch
from torch import Tensor, nn

# oneDNN takes about 20 µs to start a call and 1 ms to plan a new shape, which fewer weights than this do not earn back.
_FEWEST_WEIGHTS = 2**16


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
