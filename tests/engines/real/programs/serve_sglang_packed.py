"""serve_sglang.py, with SGLang's own unpacking in place of its GPU kernel for 4-bit weights."""

import runpy

import torch
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsWNA16


def _apply(self, layer, x, bias=None):
    return torch.nn.functional.linear(x, self.dequantize_weight(layer).to(x.dtype), bias)


compressed_tensors._is_cpu = False
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
compressed_tensors.CompressedTensorsConfig.get_supported_act_dtypes = lambda *_: [torch.float32]
CompressedTensorsWNA16.process_weights_after_loading = lambda *_: None
CompressedTensorsWNA16.apply_weights = _apply
runpy.run_module("serve_sglang", run_name="__main__")
