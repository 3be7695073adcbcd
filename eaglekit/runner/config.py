"""A target's config as transformers' own class for it."""

import math
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.runner.failures import explained
from eaglekit.spec.target import Target

_UNSAFE = ("_implementation", "_implementation_internal", "transformers_weights")
_RUNS_AS = {"kimi_k2": "deepseek_v3"}  # as in the engines
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}  # JSON has no words for them


def _prepared(value: Any) -> Any:
    """A config can name kernels on the Hub or another weights file; an untrusted one gets no such say."""
    if isinstance(value, list):
        return [_prepared(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and str(value["__float__"]) in _TAGGED_FLOATS:
        return _TAGGED_FLOATS[value["__float__"]]
    return {key: _prepared(item) for key, item in value.items() if not key.endswith(_UNSAFE)}


def load_config(target: Target, folder: Path, *, trusted: bool) -> Any:
    import transformers

    values = _prepared(dict(target.config.values)) | {"name_or_path": str(folder)}
    if target.quantization and target.quantization.can_be_unpacked:
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
    stated = target.config.text("model_type") or ""
    has_own_code = "auto_map" in values and stated not in transformers.CONFIG_MAPPING
    with explained(f"transformers cannot read the config of {target.name}", "Check it, or upgrade transformers."):
        if has_own_code and trusted:
            return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)).from_dict(values)
        if (model_type := _RUNS_AS.get(stated, stated)) in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type].from_dict(values | {"model_type": model_type})
    fix = "Pass --trust-remote-code if you trust it." if has_own_code else "Upgrade transformers."
    raise EaglekitError(Code.UNSUPPORTED, f"transformers has no code of its own for a {stated} target.", fix)
