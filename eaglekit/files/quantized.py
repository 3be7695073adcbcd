"""Quantization configs, and quantized weights read as the floats that they stand for."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from eaglekit.files.dtypes import FLOATS, Array
from eaglekit.files.fields import Fields
from eaglekit.files.patterns import refuse_slow_patterns
from eaglekit.files.safetensors import damaged
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json
from eaglekit.findings import Code, EaglekitError

if TYPE_CHECKING:
    import torch

# For each method that can be unpacked, a module's tensors. Any other stays apart, to be reported instead of dropped.
_SCALED_PARTS = r"weight|weight_scale(_inv|_2)?|input_scale"
_PARTS = {
    "gptq": "weight|qweight|qzeros|scales|g_idx",
    "awq": "weight|qweight|qzeros|scales",
    "fp8": _SCALED_PARTS,
    "modelopt": _SCALED_PARTS,
    "compressed-tensors": r"weight(_packed|_shape|_g_idx)?|(weight|input)_(scale|zero_point|global_scale)",
    "bitsandbytes": r"weight(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_format)?|SCB",
    "mxfp4": "blocks|scales",
}
_ANY_PART = "|".join(parts for method, parts in _PARTS.items() if method != "mxfp4")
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
        if self.method not in _PARTS:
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
    method = "modelopt" if modelopt and method in _PARTS else method
    method = "modelopt" if method.startswith("modelopt") else method
    return Quantization(method, dict(stated.values), modelopt, config.name)


def _bits(quantization: Quantization) -> int:
    bits = quantization.fields.size("bits") or quantization.fields.size("w_bit") or 4
    packing = (quantization.fields.text("version") or "gemm").lower() if quantization.method == "awq" else "gemm"
    if bits not in ((4,) if quantization.method == "awq" else (2, 4, 8)) or packing != "gemm":
        raise EaglekitError(
            Code.UNSUPPORTED,
            f"{quantization.method} weights of {bits} bits in {packing} packing cannot be read.",
            "Use GPTQ of 2, 4 or 8 bits, or AWQ of 4 bits in GEMM packing.",
        )
    return bits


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


def _shape(parts: Mapping[str, Tensor], quantization: Quantization) -> tuple[int, ...]:
    if "blocks" in parts:
        experts, outputs, groups, size = parts["blocks"].shape
        return experts, 2 * groups * size, outputs
    if state := next((part for name, part in parts.items() if ".quant_state." in name), None):
        rows, columns = map(int, json.loads(state.array().tobytes())["shape"])
        return rows, columns
    if "weight_shape" in parts:
        rows, columns = (int(size) for size in parts["weight_shape"].integers())
        return rows, columns
    if "qweight" not in parts:
        rows, columns = (parts.get("weight_packed") or parts["weight"]).shape
        return rows, columns * (2 if "weight_packed" in parts or "weight_scale_2" in parts else 1)
    _bits(quantization)
    rows = parts["scales"].shape[1]
    if quantization.method == "awq":
        return rows, parts["qweight"].rows
    return rows, parts["qweight"].rows * rows // parts["qzeros"].shape[1]


@lru_cache(maxsize=1)
def _last(decode: Callable[[], Array]) -> Array:
    """Weights are decoded whole but read in blocks, so the latest is kept."""
    return decode()


@contextmanager
def _fitting(module: str, quantization: Quantization) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        if "memory" in str(error):
            raise
        name = f"The module {module}, quantized as {quantization.file} says,"
        raise damaged(name, f"its tensors do not fit the {quantization.method} format") from error


def unpacked(
    module: str,
    parts: Mapping[str, "torch.Tensor"],
    quantization: Quantization,
    *,
    shape: tuple[int, ...],
    dtype: "torch.dtype",
) -> "torch.Tensor":
    from eaglekit.files.unpacking import Packed, unpack

    if not quantization.can_be_unpacked:
        raise EaglekitError(
            Code.UNSUPPORTED, f"These {quantization.method} weights cannot be read.", "Dequantize them."
        )
    with _fitting(module, quantization):
        return unpack(Packed(module, parts, quantization, shape, dtype))


def _dequantized(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> Tensor:
    def decode() -> Array:
        import torch

        from eaglekit.files.torch import read_torch

        loaded = {name: read_torch(part) for name, part in parts.items()}
        return unpacked(module, loaded, quantization, shape=shape, dtype=torch.float32).contiguous().numpy()

    with _fitting(module, quantization):
        shape = _shape(parts, quantization)
    remote = any(part.remote for part in parts.values())
    return Tensor("F32", shape, lambda start, stop: _last(decode)[start:stop], remote, parts=parts)


def fold_quantized(tensors: Mapping[str, Tensor], quantization: Quantization | None) -> dict[str, Tensor]:
    """Replace each quantized module's tensors with one `weight` that reads as floats."""
    if not quantization:
        return dict(tensors)
    # gpt-oss's experts are no modules: `gate_up_proj` is stored as `gate_up_proj_blocks` and `gate_up_proj_scales`.
    separator, ending = ("_", "") if quantization.method == "mxfp4" else (".", ".weight")
    pattern = re.compile(rf"(?P<module>.*)[{separator}](?P<part>{_PARTS.get(quantization.method, _ANY_PART)})")
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if found := pattern.fullmatch(name):
            modules.setdefault(found["module"], {})[found["part"]] = tensor
    quantization.refuse_slow_patterns(modules)
    folded = dict(tensors)
    for module, parts in modules.items():
        if parts.keys() != {"weight"} or parts["weight"].dtype not in FLOATS:
            for part in parts:
                del folded[f"{module}{separator}{part}"]
            folded[module + ending] = _dequantized(module, parts, quantization)
    return folded


def unfold_quantized(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `fold_quantized`."""
    stored = {name: tensor for name, tensor in tensors.items() if not tensor.parts}
    for name, tensor in tensors.items():
        stored |= {name.removesuffix("weight") + part: value for part, value in tensor.parts.items()}
    return stored
