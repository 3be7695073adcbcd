"""The fused norms that SGLang's Qwen3.5 and Gemma 4 call on a CPU."""

import torch
from torch.nn.functional import rms_norm


def _by_head(x, weight, eps, width):
    return rms_norm(x.reshape(len(x), -1, width), [width], weight, eps).reshape(x.shape)


def _qk_norm_with_gate(q_and_gate, k, q_weight, k_weight, eps, width, heads):
    q, gate = q_and_gate.reshape(len(k), heads, 2, width).unbind(2)
    return _by_head(q, 1 + q_weight, eps, width), _by_head(k, 1 + k_weight, eps, width), gate.contiguous()


def _qkv_norm(q, k, v, q_weight, k_weight, *, head_dim, eps, **_):
    for x, weight in ((q, q_weight), (k, k_weight), (v, None)):
        if x is not None:
            x.copy_(_by_head(x, weight, eps, head_dim))


def _norm_add_and_scale(x, weight, residual, scalar, eps):
    return (rms_norm(x, weight.shape, weight, eps) + residual) * scalar


_kernels = torch.ops.sgl_kernel
_kernels.fused_sigmoid_mul_cpu = lambda x, gate: x.mul_(gate.reshape(x.shape).sigmoid())
_kernels.fused_qk_gemma_rmsnorm_with_gate_cpu = _qk_norm_with_gate
_kernels.gemma_qkv_rmsnorm_cpu = _qkv_norm
_kernels.gemma_rmsnorm_residual_scalar_cpu = _norm_add_and_scale
# Their modules name these as they are imported. No model here calls them.
_kernels.fused_qk_gemma_rmsnorm_cpu = None
_kernels.fused_qkvzba_split_reshape_cat_contiguous_cpu = None
_kernels.gemma_dual_rmsnorm_residual_scalar_cpu = None
_kernels.gemma4_fused_routing_cpu = None
_kernels.gemma_routing_post_topk_cpu = None
