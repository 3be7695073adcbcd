"""Tiny drafters with any option, random or briefly trained, as a flat config and a dictionary of weights."""

import json

import torch
from safetensors.torch import save_file

from tests.support import oracle
from tests.support.targets import VOCABULARY, WIDTH

BASE = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
_TRAINED = {"original_max_position_embeddings": 16}
_SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention"]}
# Each is a config, with "kind" and "has" for what only tensors show.
VARIANTS = {
    "eagle3": {},
    "full-vocabulary": {"draft_vocab_size": VOCABULARY},
    "shared-head": {"draft_vocab_size": None},
    "own-embedding": {"has": ["embedding"]},
    "norm-before-residual": {"norm_before_residual": True},
    "norm-before-fc": {"norm_before_fc": True},
    "fc-norm": {"fc_norm": True},
    "both-fc-norms": {"fc_norm": True, "norm_before_fc": True},
    "norm-output": {"norm_output": True},
    "two-layers": {"num_hidden_layers": 2},
    "other-taps": {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]},
    "one-tap": {"eagle_aux_hidden_state_layer_ids": [4]},
    "four-taps": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6, 8]},
    "final-state": {"eagle_config": {"use_aux_hidden_state": False}},
    "narrow": {"hidden_size": 16, "target_hidden_size": WIDTH, "has": ["embedding"]},
    "wide-heads": {"head_dim": 16},
    "odd-heads": {"num_attention_heads": 6},
    "attention-bias": {"attention_bias": True, "has": ["qkv", "o"]},
    "mlp-bias": {"mlp_bias": True, "has": ["mlp"]},
    "fc-bias": {"has": ["fc"]},
    "qk-norm": {"model_type": "qwen3", "architectures": ["Eagle3Qwen3ForCausalLM"], "has": ["qk_norm"]},
    "window": _SLIDING,
    "mixed-windows": _SLIDING | {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
    "logit-scale": {"logit_scale": 0.5},
    "partial-rope": {"partial_rotary_factor": 0.5},
    "linear-rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **_TRAINED}},
    "llama3-rope": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **_TRAINED,
        }
    },
    "mrope": {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "eagle1": {"kind": "eagle"},
    "eagle1-fc-bias": {"kind": "eagle", "has": ["fc"]},
    "eagle1-qwen2": {"kind": "eagle", "qkv_bias": True, "num_key_value_heads": 4, "has": ["fc", "qkv"]},
    "eagle1-two-layers": {"kind": "eagle", "num_hidden_layers": 2, "has": ["fc"]},
    "llama4": {
        "kind": "eagle",
        "architectures": ["Llama4ForCausalLM"],
        "model_type": "llama4_text",
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 12,
        "floor_scale": 8,
        "attn_scale": 0.5,
        "has": ["norms"],
    },
    "hass-norms": {"kind": "eagle", "has": ["fc", "norms", "embedding_norm"]},
}
LATENT = {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.0, **_TRAINED}
MISTRAL = {"kind": "eagle", "architectures": ["EagleMistralForCausalLM"], "norm_output": True, "has": ["norms"]}
# Those that few engines and layouts can hold.
OTHER_VARIANTS = {
    "mla": LATENT,
    "mla-yarn": LATENT | {"rope_scaling": _DEEPSEEK_YARN, "fc_norm": True, "norm_output": True},
    "mla-halves": LATENT | {"rope_interleave": False, "num_hidden_layers": 2, "v_head_dim": 20},
    "mla-plain-queries": LATENT | {"q_lora_rank": None},
    "mistral": MISTRAL | {"num_hidden_layers": 2},
    "mistral-scaled": MISTRAL | {"llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.5}},
}


def _latent_shapes(config, inputs):
    heads, rank, query_rank = config["num_attention_heads"], config["kv_lora_rank"], config["q_lora_rank"]
    plain, turning, values = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    queries = {"q_proj": (heads * (plain + turning), inputs)}
    if query_rank:
        queries = {"q_a_proj": (query_rank, inputs), "q_a_layernorm": (query_rank,)}
        queries["q_b_proj"] = (heads * (plain + turning), query_rank)
    return queries | {
        "kv_a_proj_with_mqa": (rank + turning, inputs),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + values), rank),
        "o_proj": (config["hidden_size"], heads * values),
    }


def shapes(config, kind, has):
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    taps = len(config.get("eagle_aux_hidden_state_layer_ids") or "abc") if kind == "eagle3" else 2
    features = config.get("target_hidden_size", width)
    found = {}

    def linear(name, rows, columns, bias):
        found.update({f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias in has else {}))

    if (config.get("eagle_config") or {}).get("use_aux_hidden_state", True):
        linear("fc", width, taps * features, "fc")
    for layer in range(config["num_hidden_layers"]):
        prefix, joins = f"layers.{layer}", kind == "eagle3" and not layer
        if "kv_lora_rank" in config:
            latent = _latent_shapes(config, width * (1 + joins))
            found |= {f"{prefix}.self_attn.{name}.weight": shape for name, shape in latent.items()}
        else:
            for name, rows in (("q", q), ("k", kv), ("v", kv)):
                linear(f"{prefix}.self_attn.{name}_proj", rows, width * (1 + joins), "qkv")
            linear(f"{prefix}.self_attn.o_proj", width, q, "o")
        for name, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            linear(f"{prefix}.mlp.{name}_proj", *shape, "mlp")
        norms = (
            ["post_attention_layernorm"]
            + ["hidden_norm"] * joins
            + ["input_layernorm"] * bool(joins or layer or "norms" in has)
        )
        found |= {f"{prefix}.{name}.weight": (width,) for name in norms}
        found |= {f"{prefix}.self_attn.{name}_norm.weight": (size,) for name in "qk" if "qk_norm" in has}
    optional = {
        "norm.weight": (kind == "eagle3" or "norms" in has, (width,)),
        "embedding_norm.weight": ("embedding_norm" in has, (width,)),
        "input_norm.weight": (config.get("norm_before_fc"), (taps * features,)),
        **{f"fc_norm.{tap}.weight": (config.get("fc_norm"), (features,)) for tap in range(taps)},
        "embed_tokens.weight": ("embedding" in has, (config["vocab_size"], width)),
        "lm_head.weight": (config.get("draft_vocab_size"), (config.get("draft_vocab_size"), width)),
    }
    return found | {name: shape for name, (present, shape) in optional.items() if present}


def random_drafter(variant="eagle3", seed=0, **changes):
    options = (VARIANTS | OTHER_VARIANTS)[variant] | changes
    kind, has = options.pop("kind", "eagle3"), options.pop("has", [])
    named = {"architectures": [f"{kind.capitalize()}LlamaForCausalLM"]} | (
        {"draft_vocab_size": 56} if kind == "eagle3" else {}
    )
    config = BASE | named | options
    return config, random_weights(config, shapes(config, kind, has), seed)


def random_weights(config, shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator) * (1 if "embed_tokens" in name else 0.12) + ("norm" in name)
        for name, shape in shapes.items()
    }
    if (config.get("draft_vocab_size") or config["vocab_size"]) < config["vocab_size"]:
        ids = torch.randperm(config["vocab_size"], generator=generator)[: config["draft_vocab_size"]].sort().values
        weights["d2t"] = ids - torch.arange(len(ids))
        weights["t2d"] = torch.isin(torch.arange(config["vocab_size"]), ids)
    return weights


def train(model, config, weights, steps=100, tokens=None, anneal=False):
    """Distil the target on rows of tokens, 128 random ones unless given, for two draft steps."""
    if tokens is None:
        tokens = torch.randint(6, config["vocab_size"], (128, 20), generator=torch.Generator().manual_seed(0))
    logits, hidden = oracle.target_pass(model, tokens)
    table, head = model.get_input_embeddings().weight.detach(), model.get_output_embeddings().weight.detach()
    labels = (2 * logits[..., oracle.token_ids(weights, len(weights.get("lm_head.weight", head)))]).softmax(-1)
    learnt = [weight.requires_grad_() for weight in weights.values() if weight.is_floating_point()]
    optimiser = torch.optim.Adam(learnt, 0.015, fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.015 * (1 - anneal * step / steps)
        batch = slice(step * 16 % len(tokens), step * 16 % len(tokens) + 16)
        states, loss = oracle.first_states(config, weights, [state[batch] for state in hidden]), 0
        for shift in (1, 2):
            embeds = weights.get("embed_tokens.weight", table)[tokens[batch, shift:]]
            drafted, states = oracle.draft(config, weights, head, embeds, states[:, :-1])
            loss = loss - (labels[batch, shift:] * drafted.log_softmax(-1)).sum(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return config, {name: weight.detach() for name, weight in weights.items()}


def save(folder, config, weights):
    """Under the weights' own names, but for the variants that only one layout can spell."""
    names = {}
    if config.get("model_type") == "llama4_text":
        names = {name: name.replace(".mlp.", ".feed_forward.") for name in weights}
    elif "embedding_norm.weight" in weights:
        theirs = {"embedding_norm": "embed", "layers.0.input_layernorm": "hidden", "norm": "lm_head"}
        names = {f"{ours}.weight": f"{name}_layernorm.weight" for ours, name in theirs.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = {names.get(name, name): weight.contiguous().clone() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
