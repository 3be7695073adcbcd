"""SGLang imports these for every hybrid family. The models here have no recurrent layer, so nothing calls them."""

import torch

causal_conv1d_fn_cpu = causal_conv1d_update_cpu = chunk_gated_delta_rule_cpu = None
torch.ops.sgl_kernel.fused_gdn_gating_cpu = None
torch.ops.sgl_kernel.fused_sigmoid_gating_delta_rule_update_cpu = None
