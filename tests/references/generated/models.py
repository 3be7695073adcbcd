"""Tiny targets, and drafters that they accept about half the time, at every depth.

Nothing is trained, since training gives other weights on another processor. After token t the target mostly says t + 1,
and the embedding of t + 1 is that of t, turned. So a drafter need only bring the newest token's embedding to the head.
EAGLE-1 does that through fc. EAGLE-3 does it by attention, with queries that equal its keys. A block's rows each attend
to the anchor, and turn it by their distance. The other tokens and the target's hidden states compete with that signal,
closely enough that a misreading changes the counters.
"""

import functools
import json
import zlib

import numpy as np
import tokenizers
import torch
import transformers

from tests.support import block_oracle, blocks, drafters, oracle

HIDDEN_SIZE, VOCAB_SIZE, CONTEXT = 64, 128, 256
TARGET = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that vLLM's CPU attention takes
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
    "dtype": "float32",
}
DRAFTER = TARGET | {"num_hidden_layers": 1, "rope_theta": 500.0, "hidden_act": "silu"}
_OWN_SCORE = 4.0  # of a token's attention to itself
_TABLES = ("embed_tokens", "lm_head")
_LAYER_NOISE = 1 / 16
_LAYER_GAIN = {"eagle3": 24, "mla": 12}  # of what sets the target's layers apart, in fc
# How strongly a block's second layer brings noise. A Markov head or a selector makes up for more of it.
_BLOCK_NOISE = {"dflash": 10, "dspark": 64, "dflash2": 32}


def noise(name, shape):
    """The same on every machine, and in the rows that two sizes share."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.from_numpy(values).bfloat16().float()


def _turn(steps):
    """The rotation from a token's embedding to that of the token `steps` later. It leaves the first pair alone."""
    angles = steps * np.pi * np.random.RandomState(5).random_sample(HIDDEN_SIZE // 2)
    angles[0] = 0
    return torch.block_diag(*(torch.tensor([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in angles)).float()


@functools.cache
def _embeddings(count):
    first = torch.tensor([2.0, 0.0] + [1.0] * (HIDDEN_SIZE - 2))
    return torch.stack([(_turn(token) * first).sum(1) for token in range(count)])


def table(name, rows):
    """The target's `embed_tokens` or `lm_head`. Channel 0 is the same in every row."""
    embedding = _embeddings(rows + 1).bfloat16().float()
    return embedding[1:] if name == "embed_tokens" else embedding[:-1]


def _target_weight(name, shape):
    if "norm" in name:
        return 1 + noise(name, shape) / 16
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return table(name.split(".")[-2], shape[0])
    if "kv_b_proj" in name:  # it has eight times the inputs
        return noise(name, shape) / 32
    return noise(name, shape) * (1 / 8 if "q_proj" in name or "k_proj" in name else _LAYER_NOISE)


def _save_tokenizer(folder, vocab_size):
    """Token n is `<n>`. As added tokens they survive the families whose tokenizer transformers builds anew."""
    tokens = [f"<{token}>" for token in range(vocab_size)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(tokens)}, []))
    core.add_tokens(tokens)
    core.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _turning_mlp(mlp):
    """A tied head would only repeat each token. Channel 0 holds the gate open, so this MLP is linear."""
    mlp.gate_proj.weight[:, 0] += 4
    mlp.up_proj.weight.copy_(torch.eye(HIDDEN_SIZE))
    mlp.down_proj.weight.copy_((_turn(1) - torch.eye(HIDDEN_SIZE)).bfloat16() / 8)


def save_target(folder, config):
    fields = json.loads(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(_target_weight(name, weight.shape))
        if config["tie_word_embeddings"] and config["model_type"] == "llama":
            _turning_mlp(model.model.layers[-1].mlp)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    _save_tokenizer(folder, config["vocab_size"])


def _copying_attention(config, kind, weights):
    """The first layer's projections. They read the embedding, which EAGLE-3 puts first among two inputs."""
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    kv_heads = config["num_key_value_heads"]
    repeats = config["num_attention_heads"] // kv_heads

    def for_each_head(matrix):
        return matrix.unflatten(0, (kv_heads, head_dim)).repeat_interleave(repeats, 0).flatten(0, 1)

    prefix = "layers.0.self_attn"
    keys = noise("keys", weights[f"{prefix}.k_proj.weight"].shape)
    keys *= (_OWN_SCORE / head_dim**0.5 / keys.shape[1]) ** 0.5
    values = torch.eye(kv_heads * head_dim, hidden_size)
    weights[f"{prefix}.k_proj.weight"] = keys
    weights[f"{prefix}.q_proj.weight"] = for_each_head(keys if kind == "eagle3" else 4 * keys.flip(0))
    weights[f"{prefix}.v_proj.weight"][:, :hidden_size] += values
    if kind == "eagle3":  # this takes most of the step before out of the residual
        weights[f"{prefix}.v_proj.weight"][:, hidden_size:] -= values * 0.75
    weights[f"{prefix}.o_proj.weight"] += for_each_head(values).T / repeats * (1 if kind == "eagle3" else 1.75)


def _copying_latents(config, weights):
    """The same for latent attention: both latents begin with the embedding."""
    prefix, heads, rank = "layers.0.self_attn", config["num_attention_heads"], config["kv_lora_rank"]
    plain, turning = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    keys = noise("keys", (plain + turning, HIDDEN_SIZE)) * (_OWN_SCORE / (plain + turning) ** 0.5 / HIDDEN_SIZE) ** 0.5
    down = weights[f"{prefix}.kv_a_proj_with_mqa.weight"]
    down[:rank] /= 4
    down[:HIDDEN_SIZE, :HIDDEN_SIZE] += torch.eye(HIDDEN_SIZE)
    down[rank:, :HIDDEN_SIZE] += keys[plain:]
    up = weights[f"{prefix}.kv_b_proj.weight"].unflatten(0, (heads, -1))
    up[:, :, :HIDDEN_SIZE] += torch.cat([keys[:plain], torch.eye(HIDDEN_SIZE)]) * (HIDDEN_SIZE / rank) ** 0.5
    weights[f"{prefix}.o_proj.weight"] += torch.eye(HIDDEN_SIZE).repeat(1, heads) / heads
    if config["q_lora_rank"]:
        weights[f"{prefix}.q_a_proj.weight"][:, :HIDDEN_SIZE] += torch.eye(HIDDEN_SIZE)
    weights[f"{prefix}.q{'_b' * bool(config['q_lora_rank'])}_proj.weight"][:, :HIDDEN_SIZE] += keys.repeat(heads, 1)


def _attending_to_the_anchor(config, weights):
    """In the first layer each head attends at one distance, by RoPE alone: every query and key comes from channel 0.
    It turns half of the channels on to the token that a row so far from the anchor must draft.
    Masks have no value, and the context's is noise."""
    prefix, head_dim, own = "layers.0.self_attn", config["head_dim"], config["dflash_config"]
    pairs = torch.arange(3)
    first, second = (2 * pairs, 2 * pairs + 1) if _has_adjacent_pairs(config) else (pairs, pairs + head_dim // 2)
    frequencies = config["rope_theta"] ** (-2 * pairs / head_dim)
    queries, keys = (weights[f"{prefix}.{name}_proj.weight"].unflatten(0, (-1, head_dim)) for name in "qk")
    outputs = weights[f"{prefix}.o_proj.weight"].unflatten(1, (-1, head_dim))
    keys[:, first, 0] += 1
    for head, query in enumerate(queries):
        distance = head if block_oracle.anchor_drafts(config) else head + 1
        start = head_dim * (head * len(keys) // len(queries))
        query[first, 0] += torch.cos(distance * frequencies)
        query[second, 0] -= torch.sin(distance * frequencies)
        outputs[:, head] += 4 * _turn(head)[:, start : start + head_dim]
    weights[f"{prefix}.q_norm.weight"] *= 3
    values = weights[f"{prefix}.v_proj.weight"]
    values += torch.eye(HIDDEN_SIZE)
    embedding = weights.get("embed_tokens.weight", table("embed_tokens", config["vocab_size"]))
    mask = embedding[own["mask_token_id"]].double()
    values -= (values.double() @ mask.outer(mask) / mask.dot(mask)).float()
    weights["fc.weight"][0, ::HIDDEN_SIZE] += 0.25  # so the context has that channel too


def _has_adjacent_pairs(config):
    return config.get("is_neox_style") is False or config.get("rope_is_neox_style") is False


def _copying_blocks(config, kind, weights):
    """A Markov head or a selector, which know the token before, add to what the rows say."""
    own, embedding, head = config["dflash_config"], *(table(name, config["vocab_size"]) for name in _TABLES)
    _attending_to_the_anchor(config, weights)
    gains = {"q_norm": 3, "v_proj": 8, "o_proj": _BLOCK_NOISE[kind]}  # so it brings noise from a few positions
    for name, gain in gains.items():
        weights[f"layers.1.self_attn.{name}.weight"] *= gain
    for name in weights:
        if name.endswith("k_norm.weight"):  # as vLLM needs on a CPU
            weights[name] = weights["layers.0.self_attn.k_norm.weight"]
        if name.endswith("base_kernel"):
            weights[name][:, 0] += 1
        if name.endswith(("markov_w1.weight", "predecessor_codebook")):
            weights[name] += embedding / 4
        if name.endswith(("markov_w2.weight", "successor_codebook")):
            weights[name] += head[oracle.token_ids(weights, len(weights[name]))]
    if "selector_rank" in own:  # every channel of the projection is then about the same
        weights["candidate_selector.hidden_projection.weight"][:, 0] += 0.5


def _telling_layers_apart(fc, gain):
    """The target's layers mostly hold its embedding. With that cancelled, fc is left with what each layer adds."""
    by_layer = fc.unflatten(1, (-1, HIDDEN_SIZE))
    if by_layer.shape[1] > 1:
        by_layer -= by_layer.double().mean(1, keepdim=True).float()
        by_layer *= gain


def drafter_weights(config, kind, has, *, seed, tied_target=False):
    """Under the names of tests/support/drafters.py."""
    is_block, gain = "dflash_config" in config, _LAYER_GAIN.get(kind, 16)
    kind = {"mla": "eagle3", "mistral": "eagle"}.get(kind, kind)
    shapes = blocks.shapes(config, has) if is_block else drafters.shapes(config, kind, has)
    hidden_size, vocab_size = config["hidden_size"], config["vocab_size"]
    weights = {}
    for name, shape in shapes.items():
        values = noise(f"{seed} {name}", shape)
        is_strong = name.endswith(".bias") or ".mlp." in name or (not is_block and name.startswith("layers.1."))
        weights[name] = 1 + values / 4 if "norm" in name else values / (8 if is_strong else 64)
    if "kv_lora_rank" in config:
        _copying_latents(config, weights)
    elif not is_block:
        _copying_attention(config, kind, weights)
    if "fc.weight" in weights:
        weights["fc.weight"] *= 2
    if kind == "eagle":
        weights["fc.weight"][:, :hidden_size] += torch.eye(hidden_size)
    elif "fc.weight" in weights:
        _telling_layers_apart(weights["fc.weight"], gain)
    if tied_target:  # whose head wants the next token's embedding
        reading = weights["fc.weight" if kind == "eagle" else "layers.0.self_attn.v_proj.weight"][:, :hidden_size]
        reading.copy_(reading.double() @ _turn(1)[:hidden_size, :hidden_size].double())
    if "embedding" in has:
        weights["embed_tokens.weight"] *= 32
        weights["embed_tokens.weight"] += table("embed_tokens", vocab_size)[:, :hidden_size]
    if rows := config.get("draft_vocab_size"):
        ids = torch.arange(rows)
        if rows < vocab_size:  # a trainer chooses among tokens that it has seen, which leaves out any padding
            ids = noise(f"{seed} kept", [VOCAB_SIZE]).argsort(stable=True)[:rows].sort().values
        head = table("embed_tokens" if tied_target else "lm_head", vocab_size)
        weights["lm_head.weight"] += head[ids, :hidden_size]
        if rows < vocab_size:
            weights["d2t"] = ids - torch.arange(rows)
            weights["t2d"] = torch.isin(torch.arange(vocab_size), ids)
    if is_block:
        _copying_blocks(config, kind, weights)
    return {name: w.bfloat16().float() if w.is_floating_point() else w for name, w in weights.items()}
