"""A linear map for inference, put in place of a model's own. On a CPU it goes through oneDNN, with the weights laid
out once for it."""

import torch
from torch import Tensor, nn


def _packed(weight: Tensor) -> Tensor | None:
    """torch's default float32 kernels leave AVX-512 unused on AMD processors, and repack the weights at every call."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return None
    try:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
    except (AttributeError, NotImplementedError):  # the operator is not a stable part of torch
        return None
    return packed


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        packed = _packed(weight.detach())
        self.matrix = weight.detach() if packed is None else packed
        self.offset = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.matrix.is_mkldnn:
            outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.matrix, self.offset, "none", [], "")
            return outputs
        return nn.functional.linear(inputs, self.matrix, self.offset)
