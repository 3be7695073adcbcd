"""Ignore lists as quantizers and people spell them, and what eaglekit expects a release to leave plain under each."""

import re

from eaglekit.drafters.mtp.gaps import module_of
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.spec.target import describe_target
from eaglekit.engines.mtp.matching import Built, built_modules
from eaglekit.engines.mtp.modules import served_head
from eaglekit.io.fields import Fields
from tools.head_modules.probe.models import DEPTH, FAMILIES, KINDS, quantization_config

_SIZES = {"num_hidden_layers": DEPTH, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 8}


def _served(release, key, kind, entries):
    family = FAMILIES[key]
    config = {name: family.configs[0][name] for name in ("model_type", "architectures")} | _SIZES
    config["quantization_config"] = quantization_config(kind, entries)
    tensors = [f"{family.prefixes[0]}{matrix}.weight" for matrix in family.matrices]
    return served_head(release, Head(describe_target(key, Fields(config)), None, dict.fromkeys(tensors, "")))


def _spellings(key, kind, modules):
    family = FAMILIES[key]
    yield [name for module in modules for name in module.names if name]  # as `convert` writes it
    yield [module.name for module in modules if module.name]
    yield [name for module in modules for name in module.shards or module.names if name]
    yield [name for module in modules for name in module.shards[1:]]
    for prefix in family.prefixes[:2]:
        home = (prefix if prefix != "model." else "model.mtp_block.0.").removesuffix(".")
        yield [prefix + matrix for matrix in family.matrices]
        yield [home]
        if kind in ("compressed-tensors", "quark"):
            yield [f"re:{re.escape(home)}\\..*"]
        elif kind != "gptq":
            yield [f"{home}*"]
    yield ["re:.*self_attn.*", "re:.*mlp.experts.*"] if kind in ("compressed-tensors", "quark") else ["self_attn"]
    yield [".*mtp.*"] if kind == "gptq" else ["*mtp*"]


def lists_for(release, key):
    """Pairs of a kind of quantization and a list."""
    if not (served := _served(release, key, "fp8", [])):
        return []
    kinds = [kind for kind in KINDS if kind in served.facts[0].scopes]
    return [(kind, entries) for kind in kinds for entries in _spellings(key, kind, served.linear_modules)]


def disagreements(release, key, kind, entries, plain):
    """`plain` is the engine's answer: the matrices that it builds plain, or None if it stops."""
    served = _served(release, key, kind, entries)
    built = built_modules(served).items()
    ours = {module.weight: Built.QUANTIZED if form is Built.UNLISTABLE else form for module, form in built}
    if plain is None:
        return [] if {Built.MIXED, Built.UNKNOWN} & set(ours.values()) else ["the engine stops"]
    theirs = {module_of(f"{FAMILIES[key].prefixes[0]}{matrix}.weight") for matrix in plain}
    known = {name: form for name, form in ours.items() if form is not Built.UNKNOWN}
    return [
        f"{name} {form.name}"
        for name, form in known.items()
        if form is not (Built.PLAIN if name in theirs else Built.QUANTIZED)
    ]
