"""EAGLE written as plainly as possible from the papers' equations, sharing no code with the package.

It keeps no cache and takes no shortcut: the target is transformers' own forward pass, and each draft recomputes the
whole sequence. A drafter is a flat config, as vLLM spells it, and a dictionary of weights.
"""

import functools
import json

import torch
import transformers
from torch.nn import functional
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


def is_eagle3(weights):
    return "layers.0.hidden_norm.weight" in weights


def _norm(config, x, weight=None):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + config["rms_norm_eps"])
    return x if weight is None else x * weight


def _linear(weights, name, x):
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


@functools.cache
def _rotary(size, parameters):
    return LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=size, rope_parameters=json.loads(parameters)))


def _rotate(config, x, positions):
    """`x` is [B, heads, T, d]; `positions` is [T] or [3, T]."""
    size = int(config["head_dim"] * config.get("partial_rotary_factor", 1))
    scaling = dict(config.get("rope_scaling") or {"rope_type": "default"})
    sections = scaling.pop("mrope_section", None)
    parameters = scaling | {"rope_theta": config["rope_theta"]}
    rotary = _rotary(size, json.dumps(parameters))
    cos, sin = (part[..., : size // 2] for part in rotary(x, positions.view(-1, positions.shape[-1])))
    axes = [axis for axis, count in enumerate(sections) for _ in range(count)] if len(cos) == 3 else [0] * (size // 2)
    cos, sin = (torch.stack([part[axis, :, pair] for pair, axis in enumerate(axes)], -1) for part in (cos, sin))
    if config["model_type"] == "llama4_text" or config.get("is_neox_style") is False:  # neighbouring pairs
        return torch.stack(
            [x[..., ::2] * cos - x[..., 1::2] * sin, x[..., 1::2] * cos + x[..., ::2] * sin], -1
        ).flatten(-2)
    a, b = x[..., : size // 2], x[..., size // 2 : size]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., size:]], -1)


@functools.cache
def _deepseek(stated):
    """Engines and trainers give its two inner norms the config's epsilon."""
    fields = {key: value for key, value in json.loads(stated).items() if key not in ("model_type", "head_dim")}
    config = transformers.DeepseekV3Config(**fields, attn_implementation="eager")
    attention = DeepseekV3Attention(config, 0)
    for name, module in attention.named_children():
        if name.endswith("layernorm"):
            module.variance_epsilon = config.rms_norm_eps
    return attention, DeepseekV3RotaryEmbedding(config)


def _latent_attention(config, weights, prefix, x, positions):
    """transformers' own, with these weights."""
    attention, rotary = _deepseek(json.dumps(config))
    own = {name.removeprefix(f"{prefix}."): weight for name, weight in weights.items() if name.startswith(prefix)}
    mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)[None, None]
    inputs = {"position_embeddings": rotary(x, positions[None]), "attention_mask": mask}
    return torch.func.functional_call(attention, own, (x,), inputs, strict=True)[0]


def _attention(config, weights, layer, x, positions):
    prefix, index = f"layers.{layer}.self_attn", torch.arange(x.shape[1])
    if "kv_lora_rank" in config:
        return _latent_attention(config, weights, prefix, x, positions)
    q, k, v = (
        _linear(weights, f"{prefix}.{n}_proj", x).unflatten(-1, (-1, config["head_dim"])).transpose(1, 2) for n in "qkv"
    )
    visible = index[:, None] >= index
    if f"{prefix}.q_norm.weight" in weights:
        q, k = (
            _norm(config, q, weights[f"{prefix}.q_norm.weight"]),
            _norm(config, k, weights[f"{prefix}.k_norm.weight"]),
        )
    if config["model_type"] != "llama4_text":
        q, k = _rotate(config, q, positions), _rotate(config, k, positions)
    elif config["no_rope_layers"][layer]:
        q, k = (_norm(config, _rotate(config, part, positions)) for part in (q, k))
        visible &= index[:, None] // config["attention_chunk_size"] == index // config["attention_chunk_size"]
    else:
        q = q * (1 + config["attn_scale"] * torch.log1p(torch.floor((index + 1) / config["floor_scale"])))[:, None]
    if scaling := config.get("llama_4_scaling"):
        q = q * (1 + scaling["beta"] * torch.log1p(index // scaling["original_max_position_embeddings"]))[:, None]
    if config.get("layer_types", ["full"] * 9)[layer] == "sliding_attention":
        visible &= index[:, None] - index < config["sliding_window"]
    mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return _linear(weights, f"{prefix}.o_proj", mixed.transpose(1, 2).flatten(2))


def first_states(config, weights, hidden):
    """`hidden` holds the target's hidden states 0 to N, and last its final state."""
    if not is_eagle3(weights) or "fc.weight" not in weights:
        return hidden[-1]
    taps = config.get("eagle_aux_hidden_state_layer_ids") or (2, (len(hidden) - 2) // 2, len(hidden) - 5)
    joined = torch.cat([hidden[tap] for tap in taps], -1)
    if "input_norm.weight" in weights:
        joined = _norm(config, joined, weights["input_norm.weight"])
    if "fc_norm.0.weight" in weights:
        parts = enumerate(joined.chunk(len(taps), -1))
        joined = torch.cat([_norm(config, part, weights[f"fc_norm.{i}.weight"]) for i, part in parts], -1)
    return _linear(weights, "fc", joined)


def draft(config, weights, head, embeds, x, positions=None):
    """Logits over the head's rows, and the states to feed back, for [B, T] slots."""
    positions = torch.arange(x.shape[1]) if positions is None else positions

    def maybe(name, value):
        return _norm(config, value, weights[f"{name}.weight"]) if f"{name}.weight" in weights else value

    if not is_eagle3(weights):
        x = _linear(weights, "fc", torch.cat([maybe("embedding_norm", embeds), x], -1))
    for layer in range(config["num_hidden_layers"]):
        prefix = f"layers.{layer}"
        if layer == 0 and is_eagle3(weights):
            normed = maybe(f"{prefix}.hidden_norm", x)
            inputs = torch.cat([maybe(f"{prefix}.input_layernorm", embeds), normed], -1)
            x = normed if config.get("norm_before_residual") else x
        else:
            inputs = maybe(f"{prefix}.input_layernorm", x)
        x = x + _attention(config, weights, layer, inputs, positions)
        inner = maybe(f"{prefix}.post_attention_layernorm", x)
        gated = functional.silu(_linear(weights, f"{prefix}.mlp.gate_proj", inner)) * _linear(
            weights, f"{prefix}.mlp.up_proj", inner
        )
        x = x + _linear(weights, f"{prefix}.mlp.down_proj", gated)
    output = maybe("norm", x)
    logits = output @ weights.get("lm_head.weight", head).T * config.get("logit_scale", 1)
    return logits, output if config.get("norm_output") or config["model_type"] == "llama4_text" else x


def target_pass(model, tokens, **inputs):
    """Logits, and the states that `first_states` takes."""
    text = next(
        m for m in model.modules() if {"embed_tokens", "embeddings"} & m._modules.keys() and hasattr(m, "layers")
    )
    norm = next(
        getattr(text, name) for name in ("norm", "final_layernorm", "embedding_norm", "norm_f") if hasattr(text, name)
    )
    hidden = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: hidden.append(args[0])) for module in (*text.layers, norm)
    ]
    hooks.append(norm.register_forward_hook(lambda _, __, output: hidden.append(output)))
    with torch.no_grad():
        logits = model(input_ids=tokens, use_cache=False, **inputs).logits
    for hook in hooks:
        hook.remove()
    return logits, hidden


def token_ids(weights, rows):
    return torch.arange(rows) + weights.get("d2t", 0)


def continuation(model, prompt, count, extend=lambda _: {}):
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False, **extend(len(tokens))).logits
            tokens.append(int(logits[0, -1].argmax()))
    return tokens


def slot_inputs(model, config, weights, tokens, **inputs):
    """The embedding table, the head, and for slots 0 to T - 2 the shifted embeddings and first states."""
    table = weights.get("embed_tokens.weight", model.get_input_embeddings().weight).detach()
    _, hidden = target_pass(model, torch.tensor([tokens]), **inputs)
    embeds = (hidden[0] if config["model_type"] == "llama4_text" else table[torch.tensor([tokens])])[:, 1:]
    return table, model.get_output_embeddings().weight.detach(), embeds, first_states(config, weights, hidden)[:, :-1]


@torch.no_grad()
def rounds(model, config, weights, tokens, prompt_length, answer_length, k, positions=None, **inputs):
    """The drafts accepted in each round of greedy speculation. `tokens` runs k past the answer."""
    table, head, all_embeds, all_states = slot_inputs(model, config, weights, tokens, **inputs)
    accepted, last = [], prompt_length
    while last < prompt_length + answer_length - 1:
        embeds, states, count = all_embeds[:, :last], all_states[:, :last], 0
        while count < k:
            logits, fed = draft(
                config, weights, head, embeds, states, None if positions is None else positions[:, : last + count]
            )
            guess = token_ids(weights, logits.shape[-1])[logits[0, -1].argmax()]
            if guess != tokens[last + 1 + count]:
                break
            count += 1
            embeds, states = torch.cat([embeds, table[guess].view(1, 1, -1)], 1), torch.cat([states, fed[:, -1:]], 1)
        accepted.append(count)
        last += count + 1
    return accepted
