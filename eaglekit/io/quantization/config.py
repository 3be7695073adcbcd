"""Quantization configs, and the formats that eaglekit knows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.limits import refuse_slow_patterns
from eaglekit.io.quantization.settings import SETTINGS, unknown_settings
from eaglekit.io.text import Json

_MODELOPT_FILE = "hf_quant_config.json"
# The methods that the engines' verdicts cover, and the forms that their configs may name, by the field that names them.
# More can be unpacked.
_FORMS: dict[str, dict[str, str]] = {
    "mxfp4": {},
    "compressed-tensors": {
        "format": "dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized",
    },
    "modelopt": {"quant_algo": "fp8|fp8_per_channel_per_token|fp8_pb_wo|(w4a16_)?nvfp4|mixed_precision"},
    "gptq": {"checkpoint_format": "gptq(_v2)?", "bits": "2|3|4|8"},
    "awq": {"version": "gemm", "bits": "4"},
    "fp8": {"fmt": "e4m3|float8_e4m3fn", "activation_scheme": "static|dynamic"},
    "bitsandbytes": {"bnb_4bit_quant_type": "nf4|fp4"},
}
# transformers matches the entries of these lists as regular expressions.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "skip_modules")


def not_covered(what: str) -> EaglekitError:
    fix = "Give the unquantized model, or for a target use `record --server`."
    return EaglekitError(Code.UNSUPPORTED, f"eaglekit does not cover {what}.", fix)


@dataclass(frozen=True)
class Quantization:
    """`config` is config.json's `quantization_config`; `modelopt` is hf_quant_config.json. Either may be empty."""

    method: str
    config: Json
    modelopt: Json | None = None
    file: str = field(default="config.json", compare=False)  # for messages

    @property
    def fields(self) -> Fields:
        return Fields(self.config, self.file, "quantization_config.")

    def refuse_slow_patterns(self, names: Iterable[str]) -> None:
        """Call this before anything matches the config against these modules' names."""
        refuse_slow_patterns(_patterns(self.config), names, self.file)

    @property
    def unknown_format(self) -> str | None:
        """Its method, or the form of it, if the engines' verdicts do not cover that."""
        if self.method not in _FORMS:
            return self.method
        for section in (self.fields, self._exported, *self.groups):
            for key, known in _FORMS[self.method].items():
                stated = section.values.get(key)
                if stated is not None and not re.fullmatch(known, str(stated).lower()):
                    return f"{self.method} with {key} {stated}"
        return None

    @property
    def _exported(self) -> Fields:
        return Fields(self.modelopt or {}, _MODELOPT_FILE).section("quantization")

    def modelopt_section(self, key: str) -> Any:
        """From hf_quant_config.json, or else from config.json."""
        return self._exported.section(key).values or self.fields.section(key).values

    @property
    def algorithm(self) -> str:
        """ModelOpt's name for it."""
        return (self._exported.text("quant_algo") or self.fields.text("quant_algo") or "").upper()

    @property
    def halves_weights(self) -> bool:
        """Whether a `weight` keeps its name, and holds more than one number in a byte."""
        quark = self.fields.section("global_quant_config").section("weight").text("dtype") or ""
        return "NVFP4" in self.algorithm or bool(re.match("(fp|u?int)[46]", quark))

    @property
    def can_be_unpacked(self) -> bool:
        """Whether its method is one that eaglekit unpacks, and so is not left to a library."""
        return self.method in SETTINGS

    @cached_property
    def _unknown_setting(self) -> str | None:
        if not self.can_be_unpacked:
            return f"the quant_method {self.method:.60} of {self.file}"
        for file, values in ((self.file, self.config), (_MODELOPT_FILE, self.modelopt)):
            for setting in unknown_settings(values, SETTINGS[self.method]):
                return f"{self.method} with {setting}, as {file} states"
        for group in self.groups:
            if "Linear" in group.texts("targets") and not group.values.get("weights"):
                return f"{self.method} without {group.prefix}weights in {self.file}"
        return None

    def refuse_unknown_settings(self) -> None:
        if self._unknown_setting:
            raise not_covered(self._unknown_setting)

    @cached_property
    def groups(self) -> list[Fields]:
        """compressed-tensors' `config_groups`."""
        groups = self.fields.section("config_groups")
        return [groups.section(name) for name in groups.values]

    @cached_property
    def _targets(self) -> tuple[dict[str, Fields], list[tuple[str, Fields]]]:
        """The group of each name or class, and of each pattern in the order that compressed-tensors tries them."""
        targets = {target: group for group in self.groups for target in group.texts("targets")}
        return targets, [(target[3:], targets[target]) for target in sorted(targets) if target.startswith("re:")]

    def groups_of(self, module: str) -> list[Fields]:
        """The group that names it. Failing that, any may hold it: names can differ between the files and the model."""
        exact, patterns = self._targets
        named = exact.get(module) or next((group for pattern, group in patterns if re.match(pattern, module)), None)
        return [named] if named else sorted(self.groups, key=lambda group: group is not exact.get("Linear"))

    @cached_property
    def _stated(self) -> dict[str, set[str]]:
        homes = [self.fields, self.fields.section("quantization"), self._exported]
        by_module = [home.section(key) for home in homes for key in ("quantized_layers", "dynamic")]
        homes += [modules.section(name) for modules in by_module for name in modules.values]
        stated: dict[str, set[str]] = {}
        for home in (*homes, *(group.section("weights") for group in self.groups)):
            for key, value in home.values.items():
                if isinstance(value, str | int):
                    stated.setdefault(key, set()).add(str(value).lower())
        return stated

    def stated(self, *keys: str) -> set[str]:
        """Every value of these fields, for the whole model or for some of its modules, as text in lower case."""
        return {value for key in keys for value in self._stated.get(key, ())}

    @property
    def bits(self) -> int:
        """Of most of its weights. Formats that do not state it are known by their names."""
        stated = [group.section("weights").values.get("num_bits") for group in self.groups]
        for bits in (self.config.get("bits"), *stated):
            if isinstance(bits, int) and 0 < bits <= 16:
                return bits
        exported = Fields(self.modelopt or {}).section("quantization").values
        names = f"{self.method} {self.config.get('quant_algo')} {exported.get('quant_algo')}"
        return 4 if "4" in names or self.config.get("load_in_4bit") else 8

    @property
    def cache_dtype(self) -> str | None:
        """The type of KV cache that it declares, which both engines then use unasked."""
        exported = Fields(self.modelopt or {}).section("quantization")
        for section in (self.fields, exported, self.fields.section("quantization")):
            declared = section.values.get("kv_cache_scheme") or section.values.get("kv_cache_quant_algo")
            if isinstance(declared, dict):
                declared = {(8, "float"): "fp8", (4, "float"): "nvfp4"}.get(
                    (Fields(declared).integer("num_bits") or 0, Fields(declared).text("type") or ""), "int8"
                )
            if isinstance(declared, str) and declared.lower() in ("fp8", "nvfp4", "int8"):
                return declared.lower()
        return None

    @property
    def rounds_activations(self) -> bool:
        """ModelOpt writes such groups too, but no engine reads its rounding from them."""
        is_described = any(group.values.get("input_activations") for group in self.groups)
        return self.method == "compressed-tensors" and is_described


def _patterns(value: Any, key: str = "") -> Iterator[str]:
    """Every regular expression in a quantization config."""
    if isinstance(value, dict):
        if key == "dynamic":
            yield from (re.sub(r"^[-+]:", "", pattern) for pattern in value)
        for name, item in value.items():
            yield from _patterns(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _patterns(item, key)
    elif isinstance(value, str) and (value.startswith("re:") or key in _SKIP_LISTS):
        yield value.removeprefix("re:")


def read_quantization(config: Fields, modelopt: Json | None) -> Quantization | None:
    stated = config.section("quantization_config")
    if not stated.values and not modelopt:
        return None
    method = (stated.text("quant_method") or ("modelopt" if modelopt else "unknown")).lower()
    method = "modelopt" if modelopt and method in _FORMS else method
    method = "modelopt" if method.startswith("modelopt") else method
    return Quantization(method, dict(stated.values), modelopt, config.name)
