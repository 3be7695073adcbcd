"""Import after sglang, to run the families that have MTP heads on a CPU. Changes no file."""

import torch
from sglang.srt.configs.step3p5 import Step3p5Config
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.managers import overlap_utils
from sglang.srt.models import qwen2_moe, step3p5_mtp
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

_multiply = torch.mm
_run_experts = fused_moe_native.moe_forward_native
_step_layer = step3p5_mtp.Step3p5DecoderLayer


def _add_gated(states, gate, shared, total):
    total += (states @ gate.flatten()).sigmoid()[:, None] * shared


def _gather(rows, *buffers):
    return [None if buffer is None else buffer[rows] for buffer in buffers]


def _run_any_experts(layer, x, routing, settings):
    """Nemotron-H's square a ReLU, and have no gate."""
    if settings.activation != "relu2":
        return _run_experts(layer, x, routing, settings)
    inner = torch.einsum("th,teih->tei", x, layer.w13_weight[routing.topk_ids]).relu().square()
    weights = routing.topk_weights * settings.routed_scaling_factor
    return torch.einsum("te,tei,tehi->th", weights, inner, layer.w2_weight[routing.topk_ids])


def _step_layer_after_target(config, layer_id, prefix):
    """It takes every Step model to have 45 layers."""
    return _step_layer(config=config, layer_id=config.num_hidden_layers, prefix=prefix)


fused_moe_native.moe_forward_native = _run_any_experts
step3p5_mtp.Step3p5DecoderLayer = _step_layer_after_target
qwen2_moe.fused_gate_sigmoid_mul_add = _add_gated
overlap_utils.gather_spec_extras = _gather  # for Gemma 4's assistant
torch.mm = lambda a, b, out_dtype=None, **named: _multiply(a, b, **named).to(dtype=out_dtype)  # for Nemotron-H
torch.cpu.empty_cache = lambda: None  # for Hy3
# Step-3.5's checkpoint brings its own config class. transformers' drops the MTP modules' layer types.
CONFIG_MAPPING.register("step3p5", Step3p5Config, exist_ok=True)
