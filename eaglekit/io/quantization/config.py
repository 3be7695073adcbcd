"""Quantization configs, and the formats that eaglekit knows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from eaglekit.io.fields import Fields
from eaglekit.io.limits import refuse_slow_patterns
from eaglekit.io.text import Json

# For each method that can be unpacked, a module's tensors. Any other stays apart, to be reported instead of dropped.
_SCALED_PARTS = r"weight|weight_scale(_inv|_2)?|input_scale"
MODULE_PARTS = {
    "gptq": "weight|qweight|qzeros|scales|g_idx",
    "awq": "weight|qweight|qzeros|scales",
    "fp8": _SCALED_PARTS,
    "modelopt": _SCALED_PARTS,
    "compressed-tensors": r"weight(_packed|_shape|_g_idx)?|(weight|input)_(scale|zero_point|global_scale)",
    "bitsandbytes": r"weight(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_format)?|SCB",
    "mxfp4": "blocks|scales",
}
# The forms that a method's config may name, by the field that names them.
_FORMS = {
    "compressed-tensors": {
        "format": "dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized",
    },
    "modelopt": {"quant_algo": "fp8|fp8_per_channel_per_token|fp8_pb_wo|(w4a16_)?nvfp4|mixed_precision"},
    "gptq": {"checkpoint_format": "gptq(_v2)?", "bits": "2|3|4|8"},
    "awq": {"version": "gemm", "bits": "4"},
    "fp8": {"fmt": "e4m3", "activation_scheme": "static|dynamic"},
    "bitsandbytes": {"bnb_4bit_quant_type": "nf4|fp4"},
}
# transformers matches the entries of these lists as regular expressions.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "skip_modules")


@dataclass(frozen=True, slots=True)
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
        """Its method, or the form of it, if eaglekit does not know that."""
        if self.method not in MODULE_PARTS:
            return self.method
        groups = self.fields.section("config_groups")
        exported = Fields(self.modelopt or {}).section("quantization")
        for section in (self.fields, exported, *map(groups.section, groups.values)):
            for key, known in _FORMS.get(self.method, {}).items():
                stated = section.values.get(key)
                if stated is not None and not re.fullmatch(known, str(stated).lower()):
                    return f"{self.method} with {key} {stated}"
        return None

    @property
    def _exported(self) -> Fields:
        return Fields(self.modelopt or {}, "hf_quant_config.json").section("quantization")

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
        """Weights that are also rotated or sparse need their library's own modules."""
        is_sparse = self.fields.section("sparsity_config").text("format") not in (None, "dense")
        return not (self.unknown_format or is_sparse or self.config.get("transform_config"))

    @property
    def bits(self) -> int:
        """Of most of its weights. Formats that do not state it are known by their names."""
        groups = self.fields.section("config_groups")
        stated = [groups.section(name).section("weights").values.get("num_bits") for name in groups.values]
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
        groups = self.fields.section("config_groups")
        return any(groups.section(name).values.get("input_activations") for name in groups.values)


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
    method = "modelopt" if modelopt and method in MODULE_PARTS else method
    method = "modelopt" if method.startswith("modelopt") else method
    return Quantization(method, dict(stated.values), modelopt, config.name)


def compressed_scheme(module: str, quantization: Quantization) -> Any:
    """The compressed-tensors scheme of a linear module that is stored quantized."""
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import match_name

    known = {key: value for key, value in quantization.config.items() if key in QuantizationConfig.model_fields}
    config = QuantizationConfig.model_validate(known)
    schemes = list(config.config_groups.values())
    named = [scheme for scheme in schemes if any(match_name(module, target) for target in scheme.targets)]
    scheme = (named or [scheme for scheme in schemes if "Linear" in scheme.targets] or schemes)[0]
    return scheme.model_copy(update={"format": scheme.format or config.format})
