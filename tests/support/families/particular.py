"""What the general rules cannot shrink, and what published models switch on that the defaults leave off.

By model type, which may be that of a config inside another."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _mrope(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **others}}


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


_MROPE = _mrope(2, 1, 1)
_BOTH = _layers(SLIDING, FULL)
_SWITCHED_ON = _BOTH | {"use_sliding_window": True}
_INDEXED = {"indexer_kv_heads": 1, "indexer_compress_ratio": 4, "ple_layer_ids": [1]}
_MOLMO = {"vision_feature_layer": [0]}
_CLIP = {"model_type": "clip_vision_model", "hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
_CLIP |= {"intermediate_size": 16, "image_size": 8, "patch_size": 2}
_OMNI = {"vision_start_token_id": 4}

_WITHOUT_TABLES = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}

NEEDED = {"gemma4_assistant": {"text_config": _WITHOUT_TABLES}}  # for there to be a default config at all
PARTICULAR = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 8},
    "chameleon": {"vocabulary_map": {"<image>": 2}},
    "chameleon_vqgan": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16},
    "cohere_compass_text": _BOTH | {"rope_parameters": dict.fromkeys((SLIDING, FULL), _MROPE["rope_parameters"])},
    "cosmos3_edge_text": _MROPE,
    "deepseek_v4": _layers(SLIDING, "compressed_sparse_attention", "heavily_compressed_attention")
    | {
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "index_topk": 4,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 16, "adapter_out_dim": 32},
    "dots3_note_text": {f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")}
    | {f"swa_{name}": 8 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")}
    | {"swa_head_dim": 16},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"], "adapter_out_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "hidden_size": 32},
    "ernie4_5_vl_moe_text": _mrope(1, 1, 2) | {"moe_intermediate_size": [16, 16]},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "gemma4_assistant": {"text_config": _WITHOUT_TABLES},
    "gemma4_text": {"num_kv_shared_layers": 2, "enable_moe_block": True} | _layers(SLIDING, FULL, SLIDING, FULL),
    "glm4v_text": _MROPE,
    "glm4v_moe_text": _mrope(1, 1, 0, partial_rotary_factor=0.5),
    "glm_ocr_text": _MROPE,
    "granite": {"logits_scaling": 2.0},
    "granite4_vision": {
        "vision_config": _CLIP,
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1],
    },
    "granitemoehybrid": _layers(LINEAR, FULL),
    "hunyuan_vl_text": _MROPE,
    "hy_v4_vl_text": _MROPE,
    "hyperclovax": {"logits_scaling": 2.0},
    "inkling2_loop_text": _layers("hybrid_sliding", "hybrid", "hybrid")
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "inkling_vision": {"patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _layers("conv", FULL),
    "lfm2_moe": _layers("conv", FULL) | {"num_dense_layers": 1},
    "minimax_m3_vl_text": _layers(FULL, "minimax_m3_sparse") | {"index_n_heads": 2},
    "molmo2_adapter": _MOLMO,
    "molmo3_adapter": _MOLMO,
    "muse_spark_audio": {"num_hidden_layers": 1, "patch_sizes": [2], "hidden_sizes": [16], "depths": [1]},
    "paddleocr_vl_text": _MROPE,
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 16, "ext_pw_out_channel": 16},
    "qwen2": _SWITCHED_ON,
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_omni_thinker": _OMNI,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_omni_moe_text": {"sliding_window": None},  # its masks have none
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen4_exp_text": _INDEXED,
    "radio": {"video_temporal_patch_size": 2},
    "step3p5": _BOTH,
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}
