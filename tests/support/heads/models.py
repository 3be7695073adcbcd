"""Each tiny model's config, and the names that its family's checkpoints give to tensors."""

from dataclasses import dataclass, field, replace

from tests.support.heads.maths import Maths
from tests.support.targets import IMAGE, VOCABULARY

WIDTH, DEPTH = 64, 2


@dataclass(frozen=True)
class Model:
    config: dict
    names: dict  # of the head's parts, where {i} is the module and {n} its number as a layer
    maths: Maths  # that it was trained with
    layer: dict = field(default_factory=dict)  # changes to the config that make layer 0 the head's kind
    renames: dict = field(default_factory=dict)  # from transformers' names to the checkpoint's
    modules: int = 1
    norms_add: int = 0  # to their weights


def _under(prefix, **names):
    return {part: prefix + name for part, name in names.items()}


_QWEN_NAMES = _under(
    "mtp.",
    layer="layers.{i}.",
    enorm="pre_fc_norm_embedding.",
    hnorm="pre_fc_norm_hidden.",
    fc="fc.",
    norm="norm.",
)
_DEEPSEEK_NAMES = _under(
    "model.layers.{n}.",
    layer="",
    enorm="enorm.",
    hnorm="hnorm.",
    fc="eh_proj.",
    norm="shared_head.norm.",
    embedding="embed_tokens.",
    output="shared_head.head.",
)
_MIMO_NAMES = _under(
    "model.mtp_layers.{i}.",
    layer="",
    enorm="token_layernorm.",
    hnorm="hidden_layernorm.",
    fc="input_proj.",
    norm="final_layernorm.",
)
_ERNIE_NAMES = _under(
    "model.mtp_",
    layer="block.{i}.",
    enorm="emb_norm.{i}.",
    hnorm="hidden_norm.{i}.",
    fc="linear_proj.{i}.",
)

# vLLM's CPU kernels take no heads narrower than 32, and latent attention only at DeepSeek's ranks.
_BASE = {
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
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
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
_ONE_MODULE = {"num_nextn_predict_layers": 1}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_GROUPED = _ROUTING | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
_DEEPSEEK_EXPERTS = _GROUPED | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
_QWEN_EXPERTS = _ROUTING | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_QWEN = _PLAIN | {"layer_types": ["full_attention"] * DEPTH, "partial_rotary_factor": 0.5}
_QWEN3_5 = _QWEN | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 1,
        "out_hidden_size": WIDTH,
        "patch_size": 2,
        "num_position_embeddings": 16,
    },
    "image_token_id": IMAGE,
    "video_token_id": 3,
    "vision_start_token_id": 4,
    "vision_end_token_id": 5,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
_GLM = _PLAIN | _DEEPSEEK_EXPERTS | {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
_ERNIE = _PLAIN | {
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_intermediate_size": 32,
    "moe_num_shared_experts": 1,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": DEPTH - 1,
    "moe_layer_interval": 1,
    "use_bias": False,
}
_WITH_EXPERTS = {"first_k_dense_replace": 0}


def _config(model_type, architecture, fields):
    return {"model_type": model_type, "architectures": [architecture]} | fields


MODELS = {
    "qwen3_5": Model(
        _config(
            "qwen3_5",
            "Qwen3_5ForConditionalGeneration",
            _QWEN_VISION | {"text_config": _QWEN3_5 | {"model_type": "qwen3_5_text"}},
        ),
        _QWEN_NAMES,
        Maths(),
        norms_add=1,
    ),
    "qwen3_next": Model(
        _config("qwen3_next", "Qwen3NextForCausalLM", _QWEN | _QWEN_EXPERTS | {"decoder_sparse_step": 1}),
        _QWEN_NAMES,
        Maths(),
        norms_add=1,
    ),
    "deepseek": Model(
        _config("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT | _DEEPSEEK_EXPERTS | _ONE_MODULE),
        _DEEPSEEK_NAMES,
        Maths(),
        _WITH_EXPERTS,
    ),
    "glm": Model(
        _config("glm4_moe", "Glm4MoeForCausalLM", _GLM | _ONE_MODULE),
        _DEEPSEEK_NAMES,
        Maths(),
        _WITH_EXPERTS,
    ),
    "mimo": Model(
        _config("qwen2", "MiMoForCausalLM", _PLAIN | _ONE_MODULE | {"attention_bias": True}),
        _MIMO_NAMES,
        Maths(normed_input=False, state_first=True, zero_first=True),
    ),
    "ernie": Model(
        _config("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", _ERNIE | _ONE_MODULE),
        _ERNIE_NAMES,
        Maths(zero_first=True, last_norm=False),
        {"moe_layer_start_index": DEPTH},
        {r"gate\.moe_statics": "moe_statics"},
    ),
}
MODELS["glm_three"] = replace(
    MODELS["glm"],
    config=MODELS["glm"].config | {"num_nextn_predict_layers": 3},
    maths=Maths(per_step=True),
    modules=3,
)
