"""Checkpoints from public reports, rebuilt from trainers' code. Each function writes OUT/draft and OUT/target."""

from pathlib import Path

import numpy as np
import torch

from tests.support.sparse import (
    GPT_OSS_120B,
    LLAMA3_ROPE,
    LLAMA_8B,
    MODELOPT,
    QWEN3_8B,
    block,
    drafter,
    eagle1,
    eagle3,
    kept_ids,
    model,
    multimodal,
    put_json,
    put_tensors,
    save,
    speculators,
)


def gpt_oss_eagle3_v3(out):
    """Nested layer ids that already count inputs: the last equals the target's depth. Also a norm before fc."""
    c = drafter(
        GPT_OSS_120B,
        draft_vocab_size=201088,
        intermediate_size=17280,
        eagle_config=MODELOPT | {"eagle_aux_hidden_state_layer_ids": [24, 30, 36], "norm_before_fc": True},
    )
    save(out, c, eagle3(c, "layers.0.") | {"input_norm.weight": (8640,)}, GPT_OSS_120B)


def kimi_sglang_tap_shift(out):
    """A dense drafter for a Kimi K2.5 target. Its nested ids start at 2, which SGLang takes without adding 1.
    The depth is the real one; the widths are cut so that it converts in a moment."""
    text = model("kimi_k2", 512, 61, 4, 4, 163840, 262144, 1536, kv_lora_rank=512, rope_theta=5e4)
    target = multimodal("kimi_k25", "KimiK25ForConditionalGeneration", text)
    c = drafter(target, head_dim=128, eagle_config={"eagle_aux_hidden_state_layer_ids": [2, 30, 58]})
    save(out, c, eagle3(c), target)


def kimi_target_not_known(out):
    """TorchSpec's dense drafter for Kimi K2.5, a target that vLLM and SGLang both tap."""
    text = model("kimi_k2", 7168, 61, 64, 64, 163840, 262144, 18432, kv_lora_rank=512, rope_theta=5e4)
    target = multimodal("kimi_k25", "KimiK25ForConditionalGeneration", text)
    yarn = {
        "type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    c = drafter(target, head_dim=128, intermediate_size=12288, draft_vocab_size=163840, rope_scaling=yarn)
    save(out, c, eagle3(c), target)


def single_state_vllm_gpu(out):
    """A ModelOpt drafter that reads only the target's final state: no fc, use_aux_hidden_state false."""
    c = drafter(
        GPT_OSS_120B,
        draft_vocab_size=201088,
        intermediate_size=17280,
        eagle_config=MODELOPT | {"use_aux_hidden_state": False, "eagle_aux_hidden_state_layer_ids": []},
    )
    t = eagle3(c, "layers.0.")
    del t["fc.weight"]
    save(out, c, t, GPT_OSS_120B)


def sglang_dtype_mismatch(out):
    """A float16 drafter for a bfloat16 target, under SGLang."""
    c = drafter(LLAMA_8B, torch_dtype="float16")
    save(out, c, eagle3(c), LLAMA_8B, "F16")


def d2t_all_zeros(out):
    """A reduced head whose d2t is still the buffer of zeros that trainers start with."""
    c = drafter(LLAMA_8B, eagle_config=MODELOPT | {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]})
    save(out, c, eagle3(c, "layers.0.", t2d=False) | {"d2t": np.zeros(32000, np.int64)}, LLAMA_8B)


def random_embedding_config_only(out):
    """The export holds an embedding that is still its N(0, 0.02) initialisation."""
    target = model("qwen3", 256, 36, 8, 2, 8192, 40960, 768, rope_theta=1e6, head_dim=32)
    c = drafter(target, draft_vocab_size=2048)
    noise = (0.02 * np.random.default_rng(0).standard_normal((8192, 256))).astype(np.float32)
    save(out, c, eagle3(c) | {"embed_tokens.weight": noise}, target)


def context_2048_vllm_0_24(out):
    """The original Llama-3.1 EAGLE-3 shape: 2048 positions against the target's 131072."""
    c = drafter(LLAMA_8B, architectures=["LlamaForCausalLM"], max_position_embeddings=2048, rope_theta=...)
    save(out, c, eagle3(c), LLAMA_8B)


def nvfp4_drafter_vllm_0_24(out):
    """An NVFP4 drafter whose attention, fc and head are left plain by a list of short names."""
    target = multimodal(
        "minimax_m3_vl",
        "MiniMaxM3SparseForConditionalGeneration",
        model("minimax_m3", 1024, 60, 16, 4, 200064, 524288, 3072, head_dim=128, rope_theta=5e6),
    )
    group = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": False}
    c = drafter(
        target,
        draft_vocab_size=200064,
        fc_norm=True,
        norm_output=True,
        quantization_config={
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": ["embed_tokens", "fc", "self_attn", "lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": group, "input_activations": group}},
        },
    )
    t = eagle3(c, "layers.0.", embed=True) | {f"fc_norm.{i}.weight": (1024,) for i in range(3)}
    for name in [n for n in t if ".mlp." in n]:
        rows, columns = t[name]
        t |= {
            name: ("U8", (rows, columns // 2)),
            f"{name}_scale": ("F8_E4M3", (rows, columns // 16)),
            f"{name}_scale_2": ("F32", ()),
            name.replace("weight", "input_scale"): ("F32", ()),
        }
    save(out, c, t, target)


def speculator_for_sglang(out):
    """A speculators checkpoint with norm_before_residual, as RedHatAI releases them."""
    c = drafter(QWEN3_8B)
    save(out, speculators(c, "org/target"), eagle3(c, "layers.0.", embed=True), QWEN3_8B)


def nemo_eagle_meta(out):
    """A NeMo Automodel checkpoint from before June 2026: the kept ids lie in eagle_meta.pt, not among the weights."""
    c = LLAMA_8B | {"architectures": ["LlamaEagle3DraftModel"], "draft_vocab_size": 8192, "target_hidden_size": 4096}
    t = {
        n if n.startswith("lm_head") else f"model.{n}": s
        for n, s in eagle3(c, "layers.0.", embed=True).items()
        if n not in ("d2t", "t2d")
    }
    save(out, c, t, LLAMA_8B)
    ids = kept_ids(128256, 8192)
    meta = {
        "global_step": 100,
        "epoch": 1,
        "selected_token_ids": torch.from_numpy(ids),
        "selected_token_mask": torch.from_numpy(np.isin(np.arange(128256), ids)),
    }
    torch.save(meta, Path(out) / "draft/eagle_meta.pt")


def nemo_eagle1_norms(out):
    """NeMo Automodel's EAGLE-1: unlike the original, it trains the first layer's input norm and a final norm."""
    c = LLAMA_8B | {"architectures": ["LlamaEagleDraftModel"], "draft_num_hidden_layers": 1}
    save(out, c, eagle1(c) | {"layers.0.input_layernorm.weight": (4096,), "norm.weight": (4096,)}, LLAMA_8B)


def fr_spec_token_list(out):
    """An EAGLE-1 drafter with FR-Spec's list of frequent token ids beside it."""
    c = drafter(LLAMA_8B, architectures=["LlamaForCausalLM"], draft_vocab_size=..., bias=False)
    save(out, c, eagle1(c), LLAMA_8B)
    torch.save(kept_ids(128256, 32768).tolist(), Path(out) / "draft/freq_32768.pt")


def hub_subfolder(out):
    """One repository with two variants in subfolders."""
    c = drafter(QWEN3_8B)
    for name, config in (("compressed", c), ("full", c | {"draft_vocab_size": 151936})):
        put_json(Path(out) / f"draft/{name}/config.json", config)
        put_tensors(Path(out) / f"draft/{name}/model.safetensors", eagle3(config))
    put_json(Path(out) / "target/config.json", QWEN3_8B)


def rope_scaling_dropped(out):
    """`source` is the drafter as trained, with llama3 scaling. `draft` is a converter's output, which lost it."""
    c = drafter(LLAMA_8B)
    save(
        out,
        speculators(c, "org/target", eagle_aux_hidden_state_layer_ids=[2, 16, 29]),
        eagle3(c, "layers.0."),
        LLAMA_8B,
    )
    put_json(Path(out) / "source/config.json", c | {"rope_scaling": LLAMA3_ROPE, "norm_before_residual": True})
    put_tensors(Path(out) / "source/model.safetensors", eagle3(c))


def mistral_native_eagle(out):
    """A two-layer EAGLE head in Mistral's own format: params.json and consolidated.safetensors."""
    h, inner = 12288, 28672
    put_json(
        Path(out) / "draft/params.json",
        {
            "dim": h,
            "n_layers": 2,
            "head_dim": 128,
            "hidden_dim": inner,
            "n_heads": 96,
            "n_kv_heads": 8,
            "rope_theta": 1e6,
            "norm_eps": 1e-5,
            "vocab_size": 131072,
        },
    )
    layer = {
        "attention.wq": (h, h),
        "attention.wk": (1024, h),
        "attention.wv": (1024, h),
        "attention.wo": (h, h),
        "feed_forward.w1": (inner, h),
        "feed_forward.w2": (h, inner),
        "feed_forward.w3": (inner, h),
        "attention_norm": (h,),
        "ffn_norm": (h,),
    }
    t = {f"layers.{i}.{n}.weight": s for i in range(2) for n, s in layer.items()}
    put_tensors(
        Path(out) / "draft/consolidated.safetensors", t | {"eagle_linear.weight": (h, 2 * h), "norm.weight": (h,)}
    )
    text = model("ministral3", h, 88, 96, 8, 131072, 262144, inner, head_dim=128, rope_theta=1e6)
    put_json(Path(out) / "target/config.json", multimodal("mistral3", "Mistral3ForConditionalGeneration", text))


def kimi_mla(out):
    """A latent-attention drafter with a full draft_vocab_size and no head."""
    text = model(
        "kimi_k2",
        7168,
        61,
        64,
        64,
        163840,
        262144,
        18432,
        kv_lora_rank=512,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_theta=5e4,
    )
    c = text | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "num_hidden_layers": 1,
        "draft_vocab_size": 163840,
        "eagle_config": MODELOPT | {"eagle_aux_hidden_state_layer_ids": [1, 29, 57]},
    }
    t = {n: s for n, s in eagle3(c, "layers.0.").items() if "self_attn" not in n and "lm_head" not in n}
    latent = {
        "q_a_proj": (1536, 14336),
        "q_a_layernorm": (1536,),
        "q_b_proj": (12288, 1536),
        "o_proj": (7168, 8192),
        "kv_a_proj_with_mqa": (576, 14336),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (16384, 512),
    }
    t |= {f"layers.0.self_attn.{n}.weight": s for n, s in latent.items()}
    save(out, c, t, multimodal("kimi_k25", "KimiK25ForConditionalGeneration", text))


def p_eagle(out):
    """A four-layer P-EAGLE head."""
    c = drafter(GPT_OSS_120B, num_hidden_layers=4, ptd_token_id=201020, draft_vocab_size=201088)
    t = eagle3(c) | {"mask_hidden": (1, 1, 8640)}
    for i in (1, 2, 3):
        t |= block(c, f"layers.{i}.", 2880) | {f"layers.{i}.input_layernorm.weight": (2880,)}
    save(out, c, t, GPT_OSS_120B)


def deepspec_gemma4(out):
    """DeepSpec's Gemma 4 drafter: Gemma's own layer, with keys used as values, heads of 512 and two more norms."""
    text = model(
        "gemma4_text",
        3840,
        48,
        16,
        8,
        262144,
        131072,
        15360,
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        hidden_activation="gelu_pytorch_tanh",
        rope_parameters={
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    )
    del text["hidden_act"]
    c = text | {
        "architectures": ["Gemma4Eagle3Model"],
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "target_layer_ids": [5, 17, 29, 41, 46],
    }
    t = eagle3(c | {"head_dim": 512, "num_key_value_heads": 1}, "layers.0.", taps=5, embed=True)
    del t["layers.0.self_attn.v_proj.weight"]
    t |= {f"layers.0.self_attn.{p}_norm.weight": (512,) for p in "qk"}
    t |= {f"layers.0.{p}_feedforward_layernorm.weight": (3840,) for p in ("pre", "post")}
    save(out, c, t, multimodal("gemma4", "Gemma4ForConditionalGeneration", text))
