"""The configs that each family's head is built from, and the names under which its matrices may be stored."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
DEPTH = 45  # SGLang builds Step's head as this layer

_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 1,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
_ROUTING = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
_ROUTING |= {"scoring_func": "sigmoid"}
_EXPERTS = _ROUTING | {"n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 0, "moe_layer_freq": 1}
_LATENT = _EXPERTS | {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "rope_theta": 10000.0}
_YARN |= {"beta_fast": 32, "beta_slow": 1}
_LATENT |= {"rope_scaling": _YARN}
_SPARSE = _LATENT | {"index_topk": 64, "index_n_heads": 8, "index_head_dim": 128}
_DENSE = {"first_k_dense_replace": 2 * DEPTH}
_FULL = {"layer_types": ["full_attention"] * DEPTH}
_EXAONE = _FULL | _ROUTING | {"num_experts": 4, "is_moe_layer": [False] * DEPTH, "sliding_windows": None}
_EXAONE |= {"mtp_layer_types": ["full_attention"], "mtp_sliding_windows": None}
_QWEN = _FULL | {"mtp_num_hidden_layers": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
_QWEN_EXPERTS = _QWEN | {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 512}
_MIMO_V2 = _EXPERTS | {
    **{f"swa_{key}": _SIZES[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")},
    **dict.fromkeys(("v_head_dim", "swa_v_head_dim", "sliding_window", "sliding_window_size"), 128),
    **dict.fromkeys(("hybrid_layer_pattern", "moe_layer_freq"), (0,) * DEPTH),
    "layernorm_epsilon": 1e-6,
    "attention_bias": False,
}
_STEP = {
    "layer_types": ["full_attention"] * (DEPTH + 1),
    "partial_rotary_factors": [1.0] * (DEPTH + 1),
    "rope_theta": [10000.0] * (DEPTH + 1),
    **dict.fromkeys(("swiglu_limits", "swiglu_limits_shared"), (0,) * (DEPTH + 1)),
    "num_attention_groups": 8,
    "use_head_wise_attn_gate": True,
    "moe_layers_enum": "1,2",
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "share_expert_dim": 256,
    "yarn_only_types": [],
    "sliding_window": 128,
}
_SLIDING = {"layer_types": ["sliding_attention"] * (DEPTH + 1), "num_sliding_attention_heads": 8}
_NEMOTRON = _EXPERTS | {"hybrid_override_pattern": "*" * DEPTH, "mtp_hybrid_override_pattern": "*E"}
_ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 1, "moe_layer_end_index": DEPTH - 1}
_V4 = _ROUTING | {
    "n_routed_experts": 4,
    "head_dim": 512,
    "num_key_value_heads": 1,
    "compress_ratios": [0] * (DEPTH + 1),
}
_V4 |= {"index_topk": 64, "num_hash_layers": 0, "qk_rope_head_dim": 64, "compress_rope_theta": 10000.0}
_V4 |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 2, "q_lora_rank": 256, "o_lora_rank": 256, "o_groups": 2}
_V4 |= {"sliding_window": 128, "n_shared_experts": 1, "swiglu_limit": 10.0, "norm_topk_prob": True}
_V4 |= {"index_n_heads": 8, "index_head_dim": 128, "rope_scaling": _YARN}
_GLM5 = _EXPERTS | {"index_topk": 2048, "index_kpool": 4, "index_n_heads": 32, "index_head_dim": 128}
_GLM5 |= {"head_dim": 0, "mhc": False, "mla_use_nope": True, "indexer_rope_interleave": True}
_GLM5 |= {"index_kpool_always_select_tail": True, "index_kpool_compress": True}


def _flat(model_type: str, name: str, *variants: Json) -> list[Json]:
    return [_SIZES | each | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} for each in variants]


def _nested(model_type: str, name: str, text: Json, text_type: str = "") -> list[Json]:
    inner = _SIZES | text | {"model_type": text_type or f"{model_type}_text"}
    outer = {key: value for key, value in _SIZES.items() if key not in ("rope_theta", "head_dim")}
    return [
        outer | {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"], "text_config": inner}
    ]


def _within(home: str, names: str) -> list[str]:
    return [f"{home}.{name}" for name in names.split()]


_MLP, _NUMBERED = "gate_proj up_proj down_proj", "w1 w3 w2"
_ATTENTION = _within("self_attn", "q_proj k_proj v_proj o_proj")
_LATENT_ATTENTION = _within("self_attn", "q_proj q_a_proj kv_a_proj_with_mqa q_b_proj kv_b_proj o_proj")
_INDEXER = _within("self_attn.indexer", "wq_b wk weights_proj")


def _mlp(shared: str = "shared_experts", router: str = "gate") -> list[str]:
    experts = [*_within("mlp.experts.0", _MLP), "mlp.experts.gate_up_proj"]  # one by one, or stacked
    return [*_within("mlp", f"{_MLP} {router}"), *experts, *_within(f"mlp.{shared}", _MLP)]


@dataclass(frozen=True)
class Family:
    configs: list[Json]  # each kind of layer that its head may have
    prefixes: tuple[str, ...]  # the usual one first
    matrices: list[str]


def _named_mtp(configs: list[Json], layer: list[str]) -> Family:
    prefixes = ("mtp.", "model.mtp.", "model.language_model.mtp.", "language_model.mtp.")
    return Family(configs, prefixes, ["fc", *(f"layers.0.{name}" for name in layer)])


def _numbered_on(configs: list[Json], layer: list[str]) -> Family:
    homes = ("model.", "model.language_model.", "language_model.model.", "")
    return Family(configs, tuple(f"{home}layers.{DEPTH}." for home in homes), ["eh_proj", "shared_head.head", *layer])


_QWEN_LAYER = [*_ATTENTION, *_mlp("shared_expert"), "mlp.shared_expert_gate"]
_SPARSE_LAYER = _LATENT_ATTENTION + _INDEXER + _mlp()
_M3_LAYER = [*_ATTENTION, *_within("self_attn", "index_q_proj index_k_proj"), "block_sparse_moe.gate"]
_M3_LAYER += _within("block_sparse_moe.experts.0", _NUMBERED) + _within("block_sparse_moe.shared_experts", _MLP)
_V4_LAYER = ["e_proj", "h_proj", "head", "ffn.gate", *_within("attn", "wq_a wkv wq_b wo_a wo_b")]
_V4_LAYER += _within("ffn.experts.0", _NUMBERED) + _within("ffn.shared_experts", _NUMBERED)
_NEMOTRON_LAYER = ["0.eh_proj", *_within("0.mixer", "q_proj k_proj v_proj o_proj")]
_NEMOTRON_LAYER += _within("1.mixer", "gate fc1_latent_proj fc2_latent_proj experts.0.up_proj experts.0.down_proj")
_NEMOTRON_LAYER += _within("1.mixer.shared_experts", "up_proj down_proj")
_PLAIN_LAYER = _ATTENTION + _within("mlp", _MLP)

FAMILIES = {
    "qwen3_5": _named_mtp(
        _nested("qwen3_5", "Qwen3_5", _QWEN) + _nested("qwen3_5_moe", "Qwen3_5Moe", _QWEN_EXPERTS), _QWEN_LAYER
    ),
    "qwen3_next": _named_mtp(_flat("qwen3_next", "Qwen3Next", _QWEN_EXPERTS), _QWEN_LAYER),
    "exaone": _named_mtp(
        _flat("exaone_moe", "ExaoneMoE", _EXAONE) + _flat("exaone_moe", "ExaoneMoe", _EXAONE),
        _PLAIN_LAYER,
    ),
    "exaone4_5": _named_mtp(_nested("exaone4_5", "Exaone4_5_", _FULL, "exaone4"), _PLAIN_LAYER),
    "deepseek": _numbered_on(
        _flat("deepseek_v3", "DeepseekV3", _LATENT, _LATENT | _DENSE | {"q_lora_rank": None}),
        _LATENT_ATTENTION + _mlp(),
    ),
    "deepseek_v32": _numbered_on(
        _flat("deepseek_v32", "DeepseekV32", _SPARSE, _SPARSE | _DENSE) + _flat("deepseek_v3", "DeepseekV3", _SPARSE),
        _SPARSE_LAYER,
    ),
    "glm": _numbered_on(_flat("glm4_moe", "Glm4Moe", _EXPERTS, _EXPERTS | _DENSE), _ATTENTION + _mlp()),
    "glm_lite": _numbered_on(_flat("glm4_moe_lite", "Glm4MoeLite", _LATENT), _LATENT_ATTENTION + _mlp()),
    "glm5_next": _numbered_on(_nested("glm5_next", "Glm5Next", _GLM5), _SPARSE_LAYER),
    "mimo": Family(_flat("qwen2", "MiMo", {}), ("model.mtp_layers.0.",), ["input_proj", *_PLAIN_LAYER]),
    "mimo_v2": Family(_flat("qwen2", "MiMoV2Flash", _MIMO_V2), ("model.mtp.layers.0.",), ["eh_proj", *_PLAIN_LAYER]),
    "step": _numbered_on(
        _flat("step3p5", "Step3p5", _STEP, _STEP | {"layer_types": None}, _STEP | _SLIDING),
        [*_PLAIN_LAYER, "self_attn.g_proj", "transformer.shared_head.output"],
    ),
    "hy3": _numbered_on(
        _flat("hy_v3", "HYV3", _EXPERTS | {"num_experts": 4, "expert_hidden_dim": 256, "route_norm": True}),
        _ATTENTION + _mlp("shared_mlp", "router.gate"),
    ),
    "minimax_m3": Family(
        _nested(
            "minimax_m3_vl",
            "MiniMaxM3Sparse",
            {"num_mtp_modules": 1, "num_local_experts": 4, "hidden_act": "swigluoai", "num_key_value_heads": 4},
        ),
        ("model.mtp.layers.0.", "language_model.model.mtp.layers.0.", "model.language_model.mtp.layers.0."),
        ["eh_proj", *(f"transformer_layer.{name}" for name in _M3_LAYER)],
    ),
    "nemotron_h": Family(
        _flat("nemotron_h", "NemotronH", _NEMOTRON | {"moe_latent_size": 256}),
        ("mtp.layers.", "language_model.mtp.layers.", "model.mtp.layers."),
        _NEMOTRON_LAYER,
    ),
    "ernie": Family(
        _flat("ernie4_5_moe", "Ernie4_5_Moe", _ERNIE),
        ("model.",),
        ["mtp_linear_proj.0", *(f"mtp_block.0.{name}" for name in _PLAIN_LAYER)],
    ),
    "deepseek_v4": Family(_flat("deepseek_v4", "DeepseekV4", _V4), ("mtp.0.", "model.mtp.0."), _V4_LAYER),
}


def _group(bits: int, kind: str, **more: Any) -> Json:
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False, **more}
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def quantization_config(kind: str, entries: list[str]) -> Json:
    """With these entries on its ignore list."""
    if kind == "gptq":
        dynamic: Json = {f"-:{entry}": {} for entry in entries}
        return {"quant_method": kind, "bits": 4, "group_size": 128, "sym": True, "desc_act": False} | {
            "dynamic": dynamic,
            "modules_in_block_to_quantize": ["."],  # every one; vLLM would otherwise ask the files
        }
    entries = ["lm_head", *entries]
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    quark = {
        "global_quant_config": {"weight": fp8, "input_tensors": fp8},
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }
    modelopt = {"quant_method": "modelopt", "ignore": entries, "exclude_modules": entries, "kv_cache_quant_algo": None}
    configs: dict[str, Json] = {
        "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128], "ignored_layers": entries},
        "compressed-tensors": {"format": "pack-quantized", "ignore": entries}
        | _group(4, "int", strategy="group", group_size=128),
        "awq": {"bits": 4, "group_size": 128, "zero_point": True, "version": "gemm", "modules_to_not_convert": entries},
        "modelopt": modelopt | {"quant_algo": "FP8"},
        "nvfp4": modelopt | {"quant_algo": "NVFP4", "group_size": 16} | _group(4, "float", group_size=16),
        "quark": quark | {"exclude": entries},
    }
    return {"quant_method": kind} | configs[kind]


# The engines' names for each kind's config class on a GPU, in order of preference.
KINDS = {
    "fp8": ("fp8",),
    "compressed-tensors": ("compressed-tensors",),
    "awq": ("auto_awq", "awq_marlin", "awq"),
    "gptq": ("auto_gptq", "gptq_marlin", "gptq"),
    "modelopt": ("modelopt_fp8", "modelopt"),
    "nvfp4": ("modelopt_fp4",),
    "quark": ("quark",),
}
