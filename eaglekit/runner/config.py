"""A target's config as transformers' own class for it."""

import math
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.runner.failures import explained
from eaglekit.spec.target import Target

_UNSAFE = ("_implementation", "_implementation_internal", "transformers_weights")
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


def _model_type(target: Target) -> str | None:
    """Its own, or else that of the class that it names: Kimi-K2 names DeepSeek-V3's, and engines run it as that."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if (stated := target.config.text("model_type")) in CONFIG_MAPPING_NAMES:
        return stated
    names = target.config.texts("architectures")
    return next((each for each, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in names), None)


def load_config(target: Target, folder: Path, *, trusted: bool) -> Any:
    import transformers

    values = _prepared(dict(target.config.values)) | {"name_or_path": str(folder)}
    if target.quantization and target.quantization.can_be_unpacked:
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
    stated = values.get("model_type")
    has_own_code = "auto_map" in values and stated not in transformers.CONFIG_MAPPING
    with explained(f"transformers cannot read the config of {target.name}", "Check it, or upgrade transformers."):
        if has_own_code and trusted:
            return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)).from_dict(values)
        if model_type := _model_type(target):
            return transformers.CONFIG_MAPPING[model_type].from_dict(values | {"model_type": model_type})
    fix = "Pass --trust-remote-code if you trust it." if has_own_code else "Upgrade transformers."
    raise EaglekitError(Code.UNSUPPORTED, f"transformers has no code of its own for a {stated} target.", fix)
