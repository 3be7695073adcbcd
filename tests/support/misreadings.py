"""Seeded faults that only a run shows: the files of a sound drafter are made to misstate how it was trained."""

import re
from dataclasses import dataclass, field

import torch

TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Misreading:
    kind: str
    options: tuple[str, ...]  # the overrides that may mend it
    fields: dict = field(default_factory=dict)
    nested: dict = field(default_factory=dict)  # under `dflash_config`
    weights: dict = field(default_factory=dict)


def misread(config, weights, *faults):
    for fault in faults:
        config, weights = config | fault.fields, weights | fault.weights
        if fault.nested:
            config["dflash_config"] = config["dflash_config"] | fault.nested
    return config, weights


def as_adjacent_pairs(config, weights):
    """Those that change if the drafter was trained with RoPE on adjacent pairs of each head's rows."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rotated = int(size * config.get("partial_rotary_factor", 1))
    order = [*(pair + half for pair in range(rotated // 2) for half in (0, rotated // 2)), *range(rotated, size)]
    names = [name for name in weights if re.search(r"\.[qk]_(proj|norm)\.", name)]
    return {name: weights[name].unflatten(0, (-1, size))[:, order].flatten(0, 1) for name in names}


def as_dspark(config, weights):
    """A DFlash drafter with a faint Markov head, and no word that its anchor's row does not draft."""
    config = config | config["dflash_config"] | {"architectures": ["Qwen3DSparkModel"]}
    config |= {"markov_rank": 8, "markov_head_type": "vanilla"}
    del config["dflash_config"]
    tables = 0.01 * torch.randn(2, config["vocab_size"], 8, generator=torch.Generator().manual_seed(0)) ** 3
    return config, weights | {f"markov_head.markov_w{index + 1}.weight": table for index, table in enumerate(tables)}


def _of_aux_layers(config, depth, random):
    is_block = "dflash_config" in config
    own = [layer + 1 for layer in config["dflash_config"]["target_layer_ids"]] if is_block else config.get(TAPS)
    own, shift = own or [2, depth // 2, depth - 3], random.choice([-1, 1])
    kept, unused = random.sample(own, len(own) - 1), sorted(set(range(1, depth)) - set(own))
    wrong = {
        "layers off by one": [layer + shift for layer in own],
        "one wrong layer": sorted([*kept, random.choice(unused)]),
        "other layers": sorted(random.sample(range(1, depth), len(own))),
    }
    for kind, ids in wrong.items():
        stated = {"nested": {"target_layer_ids": [each - 1 for each in ids]}} if is_block else {"fields": {TAPS: ids}}
        if 0 < ids[0] <= ids[-1] <= depth:
            yield Misreading(kind, ("taps", "fc_order"), **stated)


def _of_blocks(config, random):
    anchor = config.get("sample_from_anchor", False)
    yield Misreading("anchor", ("sample_from_anchor",), {"sample_from_anchor": not anchor})
    yield Misreading("causality", ("causal",), {"is_causal": not config.get("is_causal")})
    yield Misreading("mask token", ("mask_token_id",), nested={"mask_token_id": random.randrange(config["vocab_size"])})


def misreadings(config, weights, depth, random):
    """One of each kind that this drafter can have, beside a target of this depth. Some may cost it nothing."""
    width, rope = config["hidden_size"], ("rope_theta", "rope_scaling")
    noise = torch.randn(config["vocab_size"], width, generator=torch.Generator().manual_seed(random.getrandbits(32)))
    yield Misreading("embedding", ("embedding",), weights={"embed_tokens.weight": 0.02 * noise})
    yield Misreading("RoPE base", rope, {"rope_theta": random.choice([10.0, 100.0, 1e4, 1e6, 1e8])})
    yield Misreading(
        "RoPE scaling", rope, {"rope_scaling": {"rope_type": "linear", "factor": random.choice([4.0, 8.0])}}
    )
    if "kv_lora_rank" in config:
        yield Misreading("RoPE pairs", ("adjacent_pairs",), {"rope_interleave": False})
    else:
        yield Misreading("RoPE pairs", ("adjacent_pairs",), weights=as_adjacent_pairs(config, weights))
    inputs = weights["fc.weight"].unflatten(1, (-1, width))
    rolled = inputs.roll(random.choice([-1, 1]), 1).flatten(1)
    yield Misreading("fc order", ("taps", "fc_order"), weights={"fc.weight": rolled})
    if inputs.shape[1] > 2:
        yield from _of_aux_layers(config, depth, random)
    if "dflash_config" in config:
        yield from _of_blocks(config, random)
    elif inputs.shape[1] > 2:
        for flag in ("norm_before_residual", "norm_before_fc", "norm_output"):
            yield Misreading(flag, (flag,), {flag: not config.get(flag)})
