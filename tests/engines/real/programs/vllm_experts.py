"""Import after vllm, to give its CPU build the kinds of experts that only its GPU builds have. Changes no file."""

from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

_route = CPURouter._compute_routing
_check = FusedMoEConfig.__post_init__
_pack = CPUUnquantizedExperts.process_weights_after_loading
_apply = CPUUnquantizedExperts.apply
_supports = CPUUnquantizedExperts._supports_activation


def _route_with_bias(self, *arguments, **named):
    """The CPU's router applies the experts' bias only to groups, and ERNIE and Step have none."""
    if self.e_score_correction_bias is not None and not self.use_grouped_topk:
        self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1
    return _route(self, *arguments, **named)


def _check_as_if_gated(self):
    with mock.patch.object(FusedMoEConfig, "is_act_and_mul", True):
        _check(self)


def _pack_if_gated(self, layer):
    if self.moe_config.is_act_and_mul:
        _pack(self, layer)


def _apply_any(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **named):
    """Nemotron-H's experts square a ReLU, and have no gate."""
    if self.moe_config.is_act_and_mul:
        return _apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **named)
    inner = torch.einsum("th,teih->tei", hidden_states, w1[topk_ids]).relu().square()
    return output.copy_(torch.einsum("te,tei,tehi->th", topk_weights, inner, w2[topk_ids]))


CPURouter._compute_routing = _route_with_bias
FusedMoEConfig.__post_init__ = _check_as_if_gated
CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
CPUUnquantizedExperts._supports_activation = staticmethod(lambda kind: _supports(kind) or kind.value == "relu2_no_mul")
CPUUnquantizedExperts.process_weights_after_loading = _pack_if_gated
CPUUnquantizedExperts.apply = _apply_any
