"""Build a head under the engine's own quantization config, and note what that is asked and what it answers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tools.head_modules.probe.standins import anything

_MIXED = re.compile("not all shards|[Dd]ifferent quantization|same (quantization )?(precision|scheme)")
_PLAIN = ("NoneType", "Unquantized")


def _rules(mapper: Any) -> Iterator[tuple[str, str | None]]:
    """Those of an engine's WeightsMapper, as regular expressions, in the order in which it applies them."""
    for pattern, new in getattr(mapper, "orig_to_new_regex", {}).items():
        yield pattern.pattern, new
    for table, form in (("substr", "{}"), ("prefix", "^{}"), ("suffix", "{}$")):
        for old, new in getattr(mapper, f"orig_to_new_{table}").items():
            yield form.format(re.escape(old)), new


def _lists(config: Any) -> str:
    """Quark's may lie in a dict."""
    held = [*vars(config).values(), getattr(config, "quant_config", {}).get("exclude")]
    return repr([value for value in held if isinstance(value, list)])


@dataclass
class Recorder:
    engine: Any
    renames_entries: bool = True
    asked: dict[int, tuple[str, bool]] = field(default_factory=dict)  # by module: its prefix, and whether it is plain
    renames: list[tuple[str, str | None]] = field(default_factory=list)
    fused: dict[str, list[str]] = field(default_factory=dict)
    _is_asking: bool = False

    def watch(self, config_class: Any) -> Any:
        """Gives a subclass, whose modules are all built plain, whatever it answers: no kernel is needed then."""
        engine, recorder = self.engine, self

        def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
            if recorder._is_asking:
                return config_class.get_quant_method(config, layer, prefix)
            is_plain, recorder._is_asking = False, True
            try:
                is_plain = type(config_class.get_quant_method(config, layer, prefix)).__name__.startswith(_PLAIN)
            except Exception as error:  # an exempt module is dismissed before any kernel is looked for
                if _MIXED.search(str(error)):
                    raise
            recorder._is_asking = False
            recorder.asked[id(layer)] = (prefix or "(unnamed)", is_plain)
            recorder.renames = getattr(config, "noted_renames", [])  # a head may have a config of its own
            layer.weight_scale_inv = anything()  # which one class asserts of a quantized module
            recorder.fused |= getattr(config, "packed_modules_mapping", None) or {}
            if hasattr(layer, "ckpt_gate_proj_name"):
                parts = (getattr(layer, f"ckpt_{part}_proj_name") for part in ("gate", "up", "down"))
                recorder.fused["experts"] = [f"0.{part}" for part in parts]
            return engine.plain_method(layer)

        def rename(config: Any, mapper: Any) -> None:
            if recorder.renames_entries:
                before = _lists(config)
                getattr(config_class, engine.RENAMER)(config, mapper)
                if _lists(config) != before:
                    config.noted_renames = [*getattr(config, "noted_renames", ()), *_rules(mapper)]

        return type(
            config_class.__name__, (config_class,), {"get_quant_method": get_quant_method, engine.RENAMER: rename}
        )
