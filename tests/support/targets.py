"""Tiny seeded targets of each family, saved with a tokenizer of single characters."""

import copy
import json
import string

import pytest
import tokenizers
import torch
import transformers
from packaging.version import Version

SPECIAL = ["<s>", "</s>", "<image>", "<unk>", "<start>", "<end>"]
TOKENS = SPECIAL + list(string.ascii_lowercase + string.digits + " .,?:\n")
VOCABULARY, WIDTH, LAYERS, IMAGE = 64, 32, 8, 2  # padded past the tokenizer's 48
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}no{% endif %}a:"
)
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}
_LLAMA4 = {
    "intermediate_size_mlp": 64,
    "num_local_experts": 2,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 12,
    "floor_scale": 8,
    "attn_scale": 0.5,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}
_GEMMA4 = {
    "sliding_window": 7,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
}
_NEMOTRON_H = {
    "layers_block_type": ["mamba", "attention", "mlp", "mamba"] * 2,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "n_groups": 1,
    "chunk_size": 8,
}
# Families that only the tests of loading use.
LARGE_FAMILIES = {
    "deepseek": ("deepseek_v3", _LATENT),
    "gemma4": ("gemma4_text", _GEMMA4),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H),
}
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 4}),
    "qwen3": ("qwen3", {"rope_parameters": _YARN}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "gemma3": ("gemma3_text", {"sliding_window": 7, "query_pre_attn_scalar": 16}),
    "phi3": ("phi3", {}),
    "phi": ("phi", {}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6}),
    "llama4": ("llama4_text", _LLAMA4),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"] * 4, "block_auto_adjust_ff_dim": False}),
    "shallow": ("llama", {"num_hidden_layers": 4}),
}
_SEEING = {"hidden_size": 16, "intermediate_size": 16}
MULTIMODAL = {
    "llama4-vision": lambda: transformers.Llama4Config(
        text_config=BASE | _LLAMA4,
        vision_config={
            **_SEEING,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
        image_token_index=IMAGE,
    ),
    "qwen2.5-vl": lambda: transformers.Qwen2_5_VLConfig(
        text_config=BASE | _MROPE,
        vision_config={
            **_SEEING,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "patch_size": 2,
            "window_size": 8,
            "fullatt_block_indexes": [0],
        },
        image_token_id=IMAGE,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    ),
}


def as_parameter(family):
    """For a test that decodes token by token, and holds that against one whole pass."""
    is_faulty = family == "nemotron-h" and Version(transformers.__version__) < Version("5.15.1")
    reason = "this transformers' own steps for Nemotron-H disagree with its whole pass"
    return pytest.param(family, marks=pytest.mark.xfail(is_faulty, reason=reason))


def save_tokenizer(folder, template=TEMPLATE):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(TOKENS)}, [], unk_token="<unk>"))
    core.add_special_tokens(SPECIAL)
    core.decoder = tokenizers.decoders.Fuse()
    core.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )


def make_target(family, folder, seed=0, **changes):
    """The next token depends most on the last one, but enough on the context that a drafter is often wrong."""
    torch.manual_seed(seed)
    if family in MULTIMODAL:
        model = transformers.AutoModelForImageTextToText.from_config(MULTIMODAL[family]())
    else:
        model_type, options = (FAMILIES | LARGE_FAMILIES)[family]
        config = transformers.AutoConfig.for_model(model_type, **BASE | options | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.add_(0.05 * torch.randn_like(weight) - 0.85 * (family == "gemma3" and "post_" in name))
            elif "embed_tokens" in name:
                weight.normal_(0, WIDTH**-0.5 if family == "gemma3" else 1)  # Gemma scales it back up
            else:
                wide = any(part in name for part in ("lm_head", "q_proj", "k_proj", "sinks", "router", "mlp.gate."))
                weight.normal_(0, 0.4 if wide else 0.07)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()


def fine_tuned(model):
    """The same tables and norms, with slightly other layers."""
    tuned, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in tuned.named_parameters():
            if ".mlp." in name:
                weight += 0.2 * weight.std() * torch.randn(weight.shape, generator=generator)
    return tuned
