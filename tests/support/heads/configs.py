"""The tiny models' config.json, with the keys that transformers and the engines read.

vLLM's CPU kernels take no heads narrower than 32, and latent attention only at DeepSeek's ranks. Recurrent layers are
left out, because it runs them only in bfloat16.
"""

from tests.support.targets import IMAGE, VOCABULARY

WIDTH, DEPTH, WINDOW = 64, 2, 8
FULL, SLIDING = "full_attention", "sliding_attention"


def _config(model_type, architecture, *parts, **fields):
    merged = {key: value for part in (*parts, fields) for key, value in part.items()}
    return {"model_type": model_type, "architectures": [architecture]} | merged


_TOP = {"tie_word_embeddings": False, "dtype": "float32"}
_BASE = _TOP | {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 3,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_YARN = _ROPE | {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_HALF = {"partial_rotary_factor": 0.5}
_PLAIN = _BASE | {"head_dim": 32, "rope_parameters": _ROPE}
_LATENT = _BASE | {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "rope_parameters": _ROPE,
}
_WINDOWED = {"layer_types": [SLIDING, FULL], "sliding_window": WINDOW}
_INDEXED = {"index_topk": WINDOW, "index_head_dim": 128, "index_n_heads": 32}  # with fewer heads, scores tie at 0
_ONE_MODULE, _THREE_MODULES = {"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 3}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_GROUPED = _ROUTED | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5}
_EXPERTS = _GROUPED | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": WIDTH}
_SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_SEEING = _TOP | {"image_token_id": IMAGE, "video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5}

_QWEN = _PLAIN | _HALF | {"layer_types": [FULL] * DEPTH, "full_attention_interval": 1}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_QWEN_TOWER = _TOWER | {"patch_size": 2, "num_position_embeddings": 16}
_QWEN3_5 = _QWEN | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": _ROPE | _HALF | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
QWEN3_5 = _config(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    _SEEING,
    vision_config=_QWEN_TOWER,
    text_config=_QWEN3_5 | {"model_type": "qwen3_5_text"},
)
QWEN3_5_MOE = _config(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    _SEEING,
    vision_config=_QWEN_TOWER,
    text_config=_QWEN3_5 | _QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
)
QWEN3_NEXT = _config(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    _QWEN,
    _QWEN_EXPERTS,
    decoder_sparse_step=1,
    rope_theta=100.0,  # the only place where SGLang looks
)
DEEPSEEK = _config("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT, _EXPERTS, _ONE_MODULE, rope_parameters=_YARN)
DEEPSEEK_V32 = _config("deepseek_v32", "DeepseekV32ForCausalLM", _LATENT, _EXPERTS, _INDEXED, _ONE_MODULE)
DEEPSEEK_V4 = _config(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    {key: value for key, value in _BASE.items() if key != "intermediate_size"},
    _ROUTED,
    _ONE_MODULE,
    num_hidden_layers=3,
    compress_ratios=[4, 128, 0, 0],
    num_hash_layers=0,
    n_routed_experts=4,
    n_shared_experts=1,
    head_dim=32,
    qk_rope_head_dim=16,
    q_lora_rank=32,
    o_lora_rank=32,
    o_groups=2,
    hc_mult=4,
    index_topk=4,
    index_head_dim=32,
    index_n_heads=32,
    sliding_window=WINDOW,
    rope_theta=100.0,
    compress_rope_theta=1000.0,
)
GLM = _config(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    _PLAIN,
    _HALF,
    _EXPERTS,
    _ONE_MODULE,
    attention_bias=True,
    use_qk_norm=True,
)
GLM_THREE = GLM | _THREE_MODULES
GLM_LITE = _config("glm4_moe_lite", "Glm4MoeLiteForCausalLM", _LATENT, _EXPERTS, _ONE_MODULE)
GLM_MOE_DSA = _config(
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    _LATENT,
    _EXPERTS,
    _INDEXED,
    _ONE_MODULE,
    indexer_types=["full", "shared"],
    index_share_for_mtp_iteration=True,
)
MIMO = _config("qwen2", "MiMoForCausalLM", _PLAIN, _ONE_MODULE, attention_bias=True)
MIMO_V2 = _config(
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    _BASE,
    _HALF,
    _EXPERTS,
    head_dim=32,
    v_head_dim=32,
    swa_head_dim=32,
    swa_v_head_dim=32,
    swa_num_attention_heads=2,
    swa_num_key_value_heads=2,
    layernorm_epsilon=1e-6,
    attention_bias=False,
    attention_value_scale=0.707,
    add_swa_attention_sink_bias=True,
    add_full_attention_sink_bias=False,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 1],
    n_shared_experts=None,
    routed_scaling_factor=None,
    sliding_window_size=WINDOW,
    rope_theta=1000.0,
    swa_rope_theta=100.0,
    rope_parameters={FULL: _ROPE | _HALF | {"rope_theta": 1000.0}, SLIDING: _ROPE | _HALF},
)
ERNIE = _config(
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    _PLAIN,
    _ONE_MODULE,
    moe_num_experts=4,
    moe_k=2,
    moe_intermediate_size=32,
    moe_num_shared_experts=1,
    moe_layer_start_index=1,
    moe_layer_end_index=DEPTH - 1,
    moe_layer_interval=1,
    use_bias=False,
)
EXAONE = _config(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    _PLAIN,
    _WINDOWED,
    _GROUPED,
    _ONE_MODULE,
    num_experts=4,
    num_shared_experts=1,
    mlp_layer_types=["dense", "sparse"],
    is_moe_layer=[False, True],
    scoring_func="sigmoid",
    rope_parameters=_ROPE | {"rope_theta": 1e6},  # SGLang takes this base, whatever the config says
)
EXAONE_FULL = EXAONE | {"mtp_layer_types": [FULL], "mtp_sliding_windows": [0]}
EXAONE4_5 = _config(
    "exaone4_5",
    "Exaone4_5_ForConditionalGeneration",
    _SEEING,
    _ONE_MODULE,
    vocab_size=VOCABULARY,
    vision_config=_TOWER | {"patch_size": 2, "num_key_value_heads": 1, "fullatt_block_indexes": [0]},
    text_config=_config("exaone4_5_text", "Exaone4ForCausalLM", _PLAIN, _WINDOWED),
)
HY3 = _config(
    "hy_v3",
    "HYV3ForCausalLM",
    _PLAIN,
    _ONE_MODULE,
    num_experts=4,
    num_experts_per_tok=2,
    num_shared_experts=1,
    moe_intermediate_size=32,
    expert_hidden_dim=32,
    first_k_dense_replace=1,
    router_scaling_factor=1.5,
    route_norm=True,
    qk_norm=True,
)
STEP3_5 = _config(
    "step3p5",
    "Step3p5ForCausalLM",
    {key: value for key, value in _BASE.items() if key != "num_key_value_heads"},
    _THREE_MODULES,
    head_dim=32,
    num_attention_groups=2,
    attention_other_setting={
        "attention_type": SLIDING,
        "num_attention_heads": 4,
        "num_attention_groups": 2,
        "head_dim": 32,
    },
    layer_types=[FULL] + [SLIDING] * 4,
    rope_theta=[1000.0] + [100.0] * 4,
    partial_rotary_factors=[0.5] + [1.0] * 4,
    swiglu_limits=[0.0] * 5,
    swiglu_limits_shared=[0.0] * 5,
    sliding_window=WINDOW,
    use_head_wise_attn_gate=True,
    use_moe=True,
    moe_layers_enum="1",
    moe_num_experts=4,
    moe_top_k=2,
    moe_intermediate_size=32,
    share_expert_dim=32,
    moe_router_activation="sigmoid",
    moe_router_scaling_factor=1.5,
    norm_expert_weight=True,
    use_moe_router_bias=True,
    need_fp32_gate=True,
    att_impl_type="GQA",
)
STEP = _config(
    "step3p7",
    "Step3p7ForConditionalGeneration",
    _TOP,
    image_token_id=IMAGE,
    vision_config={"width": 16, "layers": 1, "heads": 1, "image_size": 16, "patch_size": 2, "mlp_ratio": 1.0},
    text_config=STEP3_5,
)
NEMOTRON_H = _config(
    "nemotron_h",
    "NemotronHForCausalLM",
    _BASE,
    _GROUPED,
    _ONE_MODULE,
    head_dim=32,
    num_hidden_layers=4,
    hybrid_override_pattern="*E*E",
    mtp_hybrid_override_pattern="*E",
    layer_norm_epsilon=1e-6,
    n_groups=8,
    n_routed_experts=4,
    n_shared_experts=1,
    moe_shared_expert_intermediate_size=32,
)
MINIMAX_M3 = _config(
    "minimax_m3_vl",
    "MiniMaxM3SparseForConditionalGeneration",
    _TOP,
    image_token_index=IMAGE,
    video_token_index=3,
    projector_hidden_size=32,
    vision_config=_SMALL_TOWER | {"patch_size": 2},
    text_config=_PLAIN
    | _HALF
    | {
        "num_mtp_modules": 1,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "dense_intermediate_size": 64,
        "shared_intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1],
            "sparse_num_index_heads": 1,
            "sparse_index_dim": 32,
            "sparse_block_size": 4,
            "sparse_topk_blocks": 3,
            "sparse_local_block": 1,
        },
    },
)
_GEMMA4 = _BASE | {
    "model_type": "gemma4_text",
    "tie_word_embeddings": True,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "rope_parameters": {
        SLIDING: _ROPE,
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
_GEMMA4_TOWER = _SMALL_TOWER | {"num_key_value_heads": 1, "head_dim": 32, "patch_size": 2, "position_embedding_size": 4}
_LARGE_GEMMA4 = _GEMMA4 | {"num_key_value_heads": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}


def _gemma4(text, **changes):
    text = text | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "final_logit_softcapping": 30.0}
    parts = {"text_config": text | changes, "vision_config": _GEMMA4_TOWER}
    return _config("gemma4", "Gemma4ForConditionalGeneration", parts, dtype="float32", image_token_id=IMAGE)


def _assistant(text, **fields):
    narrow = {"hidden_size": 32, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": DEPTH}
    fields |= {"dtype": "float32", "backbone_hidden_size": WIDTH, "text_config": text | narrow}
    return _config("gemma4_assistant", "Gemma4AssistantForCausalLM", fields)


GEMMA4 = _gemma4(_LARGE_GEMMA4)
GEMMA4_ASSISTANT = _assistant(_LARGE_GEMMA4)
GEMMA4_ORDERED = _gemma4(
    _GEMMA4,
    num_kv_shared_layers=2,
    hidden_size_per_layer_input=8,
    vocab_size_per_layer_input=VOCABULARY,
)
GEMMA4_ORDERED_ASSISTANT = _assistant(
    _GEMMA4,
    use_ordered_embeddings=True,
    num_centroids=8,
    centroid_intermediate_top_k=3,
)
