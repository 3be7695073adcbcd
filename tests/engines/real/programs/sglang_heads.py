"""Import after sglang, to run the families that have MTP heads on a CPU. Changes no file."""

import torch
from sglang.srt.configs.step3p5 import Step3p5Config
from sglang.srt.managers import overlap_utils
from sglang.srt.models import qwen2_moe
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

_multiply = torch.mm


def _add_gated(states, gate, shared, total):
    total += (states @ gate.flatten()).sigmoid()[:, None] * shared


def _gather(rows, *buffers):
    return [None if buffer is None else buffer[rows] for buffer in buffers]


qwen2_moe.fused_gate_sigmoid_mul_add = _add_gated
overlap_utils.gather_spec_extras = _gather  # for Gemma 4's assistant
torch.mm = lambda a, b, out_dtype=None, **named: _multiply(a, b, **named).to(dtype=out_dtype)  # for Nemotron-H
torch.cpu.empty_cache = lambda: None  # for Hy3
# Step-3.5's checkpoint brings its own config class. transformers' drops the MTP modules' layer types.
CONFIG_MAPPING.register("step3p5", Step3p5Config, exist_ok=True)
