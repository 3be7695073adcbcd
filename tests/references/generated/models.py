"""Tiny targets, and drafters that they accept about half the time.

Nothing is trained, since training gives other weights on another processor. After token t the target mostly says t + 1.
So a drafter need only bring the newest token's embedding to the head. EAGLE-1 does that through fc. EAGLE-3 does it by
attention, with queries that equal its keys. The other tokens that either attends to compete with that one, closely
enough that a misreading changes the counters.
"""

import json
import zlib

import numpy as np
import tokenizers
import torch
import transformers

from tests.support import blocks, drafters, oracle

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


def noise(name, shape):
    """The same on every machine, and in the rows that two sizes share."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.from_numpy(values).bfloat16().float()


def table(name, rows):
    """The target's `embed_tokens` or `lm_head`."""
    embedding = noise("embed_tokens", (rows + 1, HIDDEN_SIZE))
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


def save_target(folder, config):
    fields = json.loads(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(_target_weight(name, weight.shape))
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


def _copying_blocks(config, weights):
    """Every row attends broadly, and the anchor's value outweighs the context's and the masks'. That gives the first
    draft. A Markov head or a selector, which know the token before, compete with it for the later ones."""
    own, embedding, head = config["dflash_config"], *(table(name, config["vocab_size"]) for name in _TABLES)
    mask = torch.nn.functional.normalize(embedding[own["mask_token_id"]], dim=0)
    weights["hidden_norm.weight"] /= 6
    weights["layers.0.self_attn.q_norm.weight"] /= 2
    weights["layers.0.self_attn.v_proj.weight"] -= (
        weights["layers.0.self_attn.v_proj.weight"] @ mask.outer(mask) * 0.9375
    )
    weights["layers.0.self_attn.o_proj.weight"] *= 16
    for name in weights:
        if name.endswith("k_norm.weight"):  # as vLLM needs on a CPU
            weights[name] = weights["layers.0.self_attn.k_norm.weight"]
        if name.endswith("base_kernel"):
            weights[name][:, 0] += 1
        if name.endswith(("markov_w1.weight", "predecessor_codebook")):
            weights[name] += embedding * 0.875
        if name.endswith(("markov_w2.weight", "successor_codebook")):
            weights[name] += head[oracle.token_ids(weights, len(weights[name]))]
    if "selector_rank" in own:  # every channel of the projection is then about 1 in a mask's row
        weights["candidate_selector.hidden_projection.weight"] += mask / 2


def drafter_weights(config, kind, has, *, seed, tied_target=False):
    """Under the names of tests/support/drafters.py."""
    is_block, kind = "dflash_config" in config, {"mla": "eagle3", "mistral": "eagle"}.get(kind, kind)
    shapes = blocks.shapes(config, has) if is_block else drafters.shapes(config, kind, has)
    hidden_size, vocab_size = config["hidden_size"], config["vocab_size"]
    weights = {}
    for name, shape in shapes.items():
        values = noise(f"{seed} {name}", shape)
        weights[name] = 1 + values / 8 if "norm" in name else values / (8 if name.endswith(".bias") else 64)
    if "kv_lora_rank" in config:
        _copying_latents(config, weights)
    else:
        _copying_attention(config, kind, weights)
    if "fc.weight" in weights:
        weights["fc.weight"] *= 2
    if kind == "eagle":
        weights["fc.weight"][:, :hidden_size] += torch.eye(hidden_size)
    if "embedding" in has:
        weights["embed_tokens.weight"] *= 32
        weights["embed_tokens.weight"] += table("embed_tokens", vocab_size)[:, :hidden_size]
    if rows := config.get("draft_vocab_size"):
        ids = noise(f"{seed} kept", [vocab_size]).argsort(stable=True)[:rows].sort().values
        head = table("embed_tokens" if tied_target else "lm_head", vocab_size)
        weights["lm_head.weight"] += head[ids, :hidden_size]
        if rows < vocab_size:
            weights["d2t"] = ids - torch.arange(rows)
            weights["t2d"] = torch.isin(torch.arange(vocab_size), ids)
    if is_block:
        _copying_blocks(config, weights)
    return {name: w.bfloat16().float() if w.is_floating_point() else w for name, w in weights.items()}
