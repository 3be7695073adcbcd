"""Tiny block drafters, random or briefly trained, and the layouts in which trainers save them."""

import functools

import torch
from torch.nn import functional

from tests.support import block_oracle, drafters, oracle
from tests.support.targets import LAYERS, TOKENS

BASE = drafters.BASE | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_target_layers": LAYERS,
    "block_size": 5,
}
NESTED = {"mask_token_id": 3, "target_layer_ids": [0, 2, 5]}
SLIDING = {"sliding_window": 6, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}
DSPARK = {
    "architectures": ["Qwen3DSparkModel"],
    "block_size": 4,
    "markov_rank": 8,
    "markov_head_type": "vanilla",
    "sample_from_anchor": True,
}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "nested": {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 8, "selector_top_k": 6},
}
# Each is a config, with "nested" for `dflash_config` and "has" for what only tensors show.
VARIANTS = {
    "dflash": {},
    "dflash-causal": {"is_causal": True},
    "dflash-sliding": SLIDING,
    "dflash-mixed": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "dflash-open-window": SLIDING | {"is_causal": False, "sliding_window": 3},
    "dflash-anchor": {"block_size": 4, "nested": {"sample_from_anchor": True}},
    "dflash-own-tables": {"draft_vocab_size": 56, "has": ["embedding"]},
    "dflash-adjacent-pairs": {"is_neox_style": False},
    "dflash-biased": {"attention_bias": True, "has": ["qkv", "o"]},
    "dspark": DSPARK | {"enable_confidence_head": True, "confidence_head_with_markov": True},
    "dspark-late": DSPARK | {"block_size": 5, "sample_from_anchor": False},
    "dspark-gated": DSPARK | {"markov_head_type": "gated", "draft_vocab_size": 56},
    "dspark-rnn": DSPARK | {"markov_head_type": "rnn"},
    "dspark-top-k": DSPARK | {"dspark_draft_topk": 3},
    "dspark-no-head": DSPARK | {"markov_rank": 0},
    "dflash2": DFLASH2,
}


def _head_shapes(config):
    width, vocabulary, own = config["hidden_size"], config["vocab_size"], config["dflash_config"]
    found = {}
    if rank := config.get("markov_rank"):
        found["markov_head.markov_w1.weight"] = (vocabulary, rank)
        found["markov_head.markov_w2.weight"] = (config.get("draft_vocab_size") or vocabulary, rank)
        mixers = {"gated": ("gate_proj", rank, width + rank), "rnn": ("joint_proj", 3 * rank, width + 2 * rank)}
        if mixer := mixers.get(config["markov_head_type"]):
            found |= {f"markov_head.{mixer[0]}.weight": mixer[1:], f"markov_head.{mixer[0]}.bias": mixer[1:2]}
    if config.get("enable_confidence_head"):
        found |= {"confidence_head.proj.weight": (1, width + rank), "confidence_head.proj.bias": (1,)}
    if rank := own.get("selector_rank"):
        found |= {f"candidate_selector.{side}_codebook": (vocabulary, rank) for side in ("predecessor", "successor")}
        found["candidate_selector.hidden_projection.weight"] = (rank, width)
    return found


def shapes(config, has=()):
    width, own = config["hidden_size"], config["dflash_config"]
    found = drafters.shapes(config, "eagle", ["norms", "qk_norm", *has]) | _head_shapes(config)
    found["fc.weight"] = (width, len(own["target_layer_ids"]) * config.get("target_hidden_size", width))
    found["hidden_norm.weight"] = (width,)
    if lags := own.get("conv_kernel_size"):
        for layer in range(config["num_hidden_layers"]):
            for home in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
                found[f"{home}.base_kernel"] = (2, lags, width)
                found[f"{home}.kernel_projection.weight"] = (2 * lags * width // own["conv_group_size"], width)
    return found


def random_drafter(variant="dflash", seed=0, **changes):
    options = VARIANTS[variant] | changes
    has, nested = options.pop("has", []), options.pop("nested", {})
    config = BASE | options | {"dflash_config": NESTED | nested}
    weights = drafters.random_weights(config, shapes(config, has), seed)
    for name in [name for name in weights if name.endswith("base_kernel")]:
        weights[name][:, 0] += 1
    return config, weights


@functools.cache
def answers(model, count=1024, length=16):
    """The target's own continuations of random prompts. No drafter could tell a random token after the next."""
    tokens = torch.randint(6, len(TOKENS), (count, 12), generator=torch.Generator().manual_seed(0))
    tokens[:, [0, 1, 2, -3, -2, -1]] = torch.tensor([TOKENS.index(text) for text in ("<s>", *"u:\na:")])
    with torch.no_grad():
        tokens = model.generate(tokens, max_new_tokens=length, min_new_tokens=length, do_sample=False, pad_token_id=0)
    return tokens, oracle.target_pass(model, tokens)[1]


def train(model, config, weights, steps=200, answered=None, anneal=False):
    tokens, hidden = answered or answers(model)
    k = config["block_size"] - (not block_oracle.anchor_drafts(config))
    ids = oracle.token_ids(weights, config.get("draft_vocab_size") or config["vocab_size"])
    rows = torch.full((config["vocab_size"],), -100).index_put((ids,), torch.arange(len(ids)))
    optimiser = torch.optim.Adam(
        [w.requires_grad_() for w in weights.values() if w.is_floating_point()], 0.01, fused=True
    )
    # DFlash2's rows must also do without the selector, which ranks only their best tokens.
    backbone = {name: weight for name, weight in weights.items() if "candidate_selector" not in name}
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - anneal * step / steps)
        stride = len(tokens) // 64
        batch, anchor = slice(step % stride, None, stride), 12 + step % (tokens.shape[1] - 17)
        states, labels = [state[batch] for state in hidden], rows[tokens[batch, anchor + 1 : anchor + 1 + k]]
        used = backbone if step % 3 else weights
        logits = block_oracle.forced_logits(model, config, used, states, tokens[batch], anchor, k, all_tokens=True)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return config, {name: weight.detach() for name, weight in weights.items()}


def _without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


_MARKOV_FIELDS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


def speculators(folder, config, weights):
    own = config["dflash_config"]
    kind = "dspark" if "markov_rank" in config else "dflash2" if "selector_rank" in own else "dflash"
    moved = {key: config[key] for key in ("block_size", *_MARKOV_FIELDS) if key in config}
    apart = (
        "architectures",
        "dflash_config",
        "num_target_layers",
        "draft_vocab_size",
        "is_causal",
        "sample_from_anchor",
    )
    proposals = [{"proposal_type": "greedy", "speculative_tokens": 3}]
    verifier = {"name_or_path": None, "architectures": []}
    outer = {
        "architectures": [{"dspark": "DSparkDraftModel"}.get(kind, config["architectures"][0])],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": proposals,
            "verifier": verifier,
        },
        "transformer_layer_config": _without(config, *moved, *apart),
        "aux_hidden_state_layer_ids": [layer + 1 for layer in own["target_layer_ids"]],
        "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
        "sliding_window_non_causal": config.get("is_causal") is False,
        "sample_from_anchor": block_oracle.anchor_drafts(config),
        **({"enable_confidence_head": False} if kind == "dspark" else {}),
    }
    return drafters.save(folder, outer | moved | _without(own, "target_layer_ids"), weights)


def deepspec(folder, config, weights):
    return drafters.save(
        folder, _without(config, "dflash_config", "sample_from_anchor") | config["dflash_config"], weights
    )


def specforge_dspark(folder, config, weights):
    nested = {key: config[key] for key in _MARKOV_FIELDS if key in config} | {"projector_type": "dspark"}
    nested |= config["dflash_config"]
    changes = {"architectures": ["DSparkDraftModel"], "dflash_config": nested}
    return drafters.save(folder, _without(config, "sample_from_anchor", *_MARKOV_FIELDS) | changes, weights)


def modelopt(folder, config, weights):
    """It marks no layer as sliding, and its windows are bidirectional."""
    nested = dict(config["dflash_config"])
    if window := config.get("sliding_window"):
        nested |= {"use_swa": True, "swa_window_size": window, "causal": False}
    if "markov_rank" in config:
        nested |= {key: config[key] for key in _MARKOV_FIELDS[:2]} | {"projector_type": "dspark", "shift_label": True}
        nested["use_confidence_head"] = bool(config.get("enable_confidence_head"))
    changes = {"architectures": ["DFlashDraftModel"], "dflash_config": nested}
    changes["layer_types"] = ["full_attention"] * config["num_hidden_layers"]
    bare = {name.removeprefix("markov_head.").replace("_head.proj", "_proj"): w for name, w in weights.items()}
    return drafters.save(
        folder,
        _without(config, "is_causal", "use_sliding_window", "sample_from_anchor", *_MARKOV_FIELDS) | changes,
        bare,
    )


def torchspec(folder, config, weights):
    own = config["dflash_config"]
    changes = {
        "model_type": "dflash",
        "num_target_layers": len(own["target_layer_ids"]),
        "target_num_hidden_layers": config["num_target_layers"],
        "target_hidden_size": config["hidden_size"],
    }
    names = {
        "fc.weight": "context_proj.weight",
        "hidden_norm.weight": "context_norm.weight",
        "norm.weight": "final_norm.weight",
    }
    renamed = {names.get(name, name): weight for name, weight in weights.items()}
    return drafters.save(
        folder, _without(config, "dflash_config", "layer_types", "block_size") | own | changes, renamed
    )
