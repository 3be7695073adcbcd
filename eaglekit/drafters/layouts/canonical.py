"""The `eaglekit` key of our own configs: the values that tensors cannot show, stated so that they are never guessed."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.fields import Fields
from eaglekit.io.source import Source
from eaglekit.io.text import Json
from eaglekit.migration import losses_in_manifest
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.nn.rope import read_rope, rope_fields, same_rotation

VERSION = 1
FROM_KEY = "the config's eaglekit key"
FROM_GUESS = "a default or a guess, from before it was converted"
GUESSABLE = ("taps", "rope", "eps", "norm_before_residual", "token_map", "sample_from_anchor")
# Version 1 states these whatever the method.
_ALWAYS_STATED = ("norm_before_residual", "norm_before_fc", "fc_norm", "final_norm", "norm_output")
_OPTIONS = {"eps": "rms_norm_eps", "attention": "patterns", "taps": "aux_layers"}  # by their names in reports


def canonical_values(drafter: Drafter, guesses: Collection[str], losses: Collection[str]) -> Json:
    values = {
        "kind": drafter.method.kind,
        "taps": drafter.method.aux_layers,
        "eps": drafter.rms_norm_eps,
        "activation": drafter.mlp.activation,
        "logit_scale": drafter.logit_scale,
        **dict.fromkeys(_ALWAYS_STATED, False),
        **drafter.method.flags,
        "version": VERSION,
        "rope_parameters": rope_fields(drafter.attention.rope)["rope_parameters"],
        "windows": [window or 0 for window in drafter.attention.windows],
        "guesses": sorted(guesses),
    }
    if isinstance(drafter.method, DFlash):
        values["mask_token_id"] = drafter.method.mask_token_id
        values["bidirectional"] = [int(pattern.bidirectional) for pattern in drafter.attention.patterns]
    if losses:
        values["losses"] = list(losses)
    plain: Json = json.loads(json.dumps(values))
    return plain


def earlier_losses(key: Fields, source: Source | None) -> tuple[str, ...]:
    if source and key.values and "losses" not in key:
        return losses_in_manifest(source)
    return key.texts("losses")


def _stated_patterns(drafter: Drafter, key: Fields) -> tuple[AttentionPattern, ...]:
    patterns = list(drafter.attention.patterns)
    for layer, window in enumerate(key.integers("windows")):
        patterns[layer] = replace(patterns[layer], window=max(window, 0) or None)
    for layer, is_bidirectional in enumerate(key.integers("bidirectional")[: len(patterns)]):
        patterns[layer] = replace(
            patterns[layer], bidirectional=isinstance(drafter.method, DFlash) and bool(is_bidirectional)
        )
    return tuple(patterns)


def _stated_values(drafter: Drafter, key: Fields) -> dict[str, Any]:
    stated: dict[str, Any] = {name: key.flag(name) for name in drafter.method.flags}
    stated["taps"] = key.integers("taps") or None
    stated["eps"] = key.positive("eps")
    stated["activation"] = key.text("activation")
    stated["logit_scale"] = key.positive("logit_scale")
    if "rope_parameters" in key:
        stated["rope"], _ = read_rope(key, drafter.context_length)
    if len(key.integers("windows")) == drafter.num_layers:
        stated["attention"] = _stated_patterns(drafter, key)
    if isinstance(drafter.method, DFlash):
        stated["mask_token_id"] = key.integer("mask_token_id")
    return {name: value for name, value in stated.items() if value is not None}


def _agree(name: str, stated: Any, found: Any, head_dim: int) -> bool:
    if name == "rope":
        return same_rotation(stated, found, head_dim)
    if name == "eps":
        return bool(abs(found / stated - 1) < 1e-6)  # GGUF stores float32
    if name == "taps" and not found:
        return True  # the original layout has no field for them
    return bool(found == stated)


def apply_canonical(drafter: Drafter, key: Fields) -> tuple[Drafter, list[Finding]]:
    """Take the key's values, with a finding for each ordinary field that was since edited to disagree."""
    if key.required_size("version") > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, "A newer eaglekit wrote this checkpoint.", "Upgrade eaglekit.")
    stated = _stated_values(drafter, key)
    in_fields = drafter.values() | {
        "taps": drafter.method.aux_layers,
        "rope": drafter.attention.rope,
        "attention": drafter.attention.patterns,
    }
    findings = []
    for name, value in stated.items():
        found = in_fields[name]
        if not _agree(name, value, found, drafter.attention.head_dim):
            message = f"The config's fields give {name} as {found}, but its eaglekit key says {value}, which is used."
            findings.append(Finding(Code.CONFIG_EDITED, message, expected=str(value), found=str(found)))
    sources = {**drafter.sources, **dict.fromkeys(stated, FROM_KEY)}
    sources |= {name: FROM_GUESS for name in key.texts("guesses") if name in GUESSABLE}
    options = {_OPTIONS.get(name, name): value for name, value in stated.items()}
    return drafter.with_options(**options, sources=sources), findings
