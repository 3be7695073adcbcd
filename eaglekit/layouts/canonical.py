"""The `eaglekit` key of our own configs: the values that tensors cannot show, stated so that they are never guessed."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from eaglekit.drafter import Drafter
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.rope import read_rope, rope_fields, same_rotation

VERSION = 1
GUESSABLE = ("taps", "rope", "eps", "norm_before_residual", "token_map")
GUESSED = "a default or a guess, from before it was converted"
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "final_norm", "norm_output")


def canonical_values(drafter: Drafter, guesses: Collection[str]) -> Json:
    values = {name: getattr(drafter, name) for name in ("kind", "taps", "eps", "activation", "logit_scale", *_FLAGS)}
    values |= {
        "version": VERSION,
        "rope_parameters": rope_fields(drafter.rope)["rope_parameters"],
        "windows": [layer.window or 0 for layer in drafter.attention],
        "guesses": sorted(guesses),
    }
    plain: Json = json.loads(json.dumps(values))
    return plain


def apply_canonical(drafter: Drafter, key: Fields) -> tuple[Drafter, list[Finding]]:
    """Take the key's values, with a finding for each ordinary field that was since edited to disagree."""
    if key.required_size("version") > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, "A newer eaglekit wrote this checkpoint.", "Upgrade eaglekit.")
    windows = key.integers("windows")
    stated: dict[str, Any] = {name: key.flag(name) for name in _FLAGS} | {
        "taps": key.integers("taps") or None,
        "eps": key.positive("eps"),
        "activation": key.text("activation"),
        "logit_scale": key.positive("logit_scale"),
        "rope": read_rope(key, drafter.context)[0] if "rope_parameters" in key else None,
        "attention": tuple(
            replace(layer, window=max(window, 0) or None)
            for layer, window in zip(drafter.attention, windows, strict=False)
        )
        if len(windows) == drafter.layers
        else None,
    }
    stated = {name: value for name, value in stated.items() if value is not None}
    findings = []
    for name, value in stated.items():
        found = getattr(drafter, name)
        if same_rotation(value, found, drafter.head_dim) if name == "rope" else found == value:
            continue
        if name == "eps" and abs(found / value - 1) < 1e-6:  # GGUF stores float32
            continue
        if found != ():  # the original layout has no field for taps
            message = f"The config's fields give {name} as {found}, but its eaglekit key says {value}, which is used."
            findings.append(Finding(Code.CONFIG_EDITED, message, expected=str(value), found=str(found)))
    sources = {**drafter.sources, **dict.fromkeys(stated, "the config's eaglekit key")}
    sources |= {name: GUESSED for name in key.texts("guesses") if name in GUESSABLE}
    return replace(drafter, **stated, sources=sources), findings
