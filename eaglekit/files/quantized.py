"""Quantization configs, and quantized weights read as the floats that they stand for."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from eaglekit.files.dtypes import FLOATS, Array, floats
from eaglekit.files.fields import Fields
from eaglekit.files.patterns import refuse_slow_patterns
from eaglekit.files.safetensors import damaged
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json
from eaglekit.findings import Code, EaglekitError

_PARTS = frozenset(
    {"weight", "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_shape", "weight_g_idx"}
    | {"weight_scale", "weight_scale_inv", "weight_scale_2", "weight_zero_point", "weight_global_scale"}
    | {"input_scale", "input_zero_point", "input_global_scale"}
)
# What each of our own decoders takes. Any other tensor stays apart, so that it is reported instead of dropped.
_SCALED_PARTS = frozenset({"weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale"})
_TAKEN = {
    "gptq": frozenset({"weight", "qweight", "qzeros", "scales", "g_idx"}),
    "awq": frozenset({"weight", "qweight", "qzeros", "scales"}),
    "fp8": _SCALED_PARTS,
    "modelopt": _SCALED_PARTS,
}
# transformers matches the entries of these lists as regular expressions.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "skip_modules")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight neighbouring columns
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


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
    method = "modelopt" if modelopt else (stated.text("quant_method") or "unknown").lower()
    method = "modelopt" if method.startswith("modelopt") else method
    return Quantization(method, dict(stated.values), modelopt, config.name)


def _unpack(words: Array, bits: int) -> Array:
    """Spread each int32 of the last axis into its fields, lowest bits first."""
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    fields = (np.ascontiguousarray(words).view(np.uint32)[..., None] >> shifts) & ((1 << bits) - 1)
    return fields.reshape(*words.shape[:-1], -1).astype(np.int16)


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


def _gptq(parts: Mapping[str, Tensor], quantization: Quantization) -> Array:
    scales = floats(parts["scales"].array())  # [groups, out]
    bits = parts["qzeros"].shape[1] * 32 // scales.shape[1]  # per module, since `dynamic` may override the config
    values = _unpack(parts["qweight"].array().T, bits)  # [out, in]
    zeros = _unpack(parts["qzeros"].array(), bits)
    if quantization.fields.text("checkpoint_format") != "gptq_v2":
        zeros = (zeros + 1) & ((1 << bits) - 1)  # the first format stores each zero point less one
    inputs = values.shape[1]
    group_size = quantization.fields.integer("group_size") or -1
    group = parts["g_idx"].integers() if "g_idx" in parts else np.arange(inputs) // (max(group_size, 0) or inputs)
    weight: Array = (values - zeros[group].T) * scales[group].T
    return weight


def _awq(parts: Mapping[str, Tensor], _: Quantization) -> Array:
    def columns(tensor: Tensor) -> Array:
        return _unpack(tensor.array(), 4).reshape(tensor.rows, -1, 8)[..., _AWQ_ORDER].reshape(tensor.rows, -1)

    values, scales = columns(parts["qweight"]), floats(parts["scales"].array())  # [in, out], [groups, out]
    group = np.arange(len(values)) // (len(values) // len(scales))
    weight: Array = ((values - columns(parts["qzeros"])[group]) * scales[group]).T
    return weight


def _scaled(parts: Mapping[str, Tensor], quantization: Quantization) -> Array:
    """FP8 by tensor, row or block, and ModelOpt's NVFP4."""
    values = parts["weight"].array()
    if "weight_scale_2" in parts:
        values = _FP4[np.stack([values & 15, values >> 4], -1).reshape(len(values), -1)]
        values = values * floats(parts["weight_scale_2"].array())
    scale = floats((parts.get("weight_scale_inv") or parts["weight_scale"]).array())
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    block = quantization.fields.integers("weight_block_size") or [
        math.ceil(size / count) for size, count in zip(values.shape, scale.shape, strict=True)
    ]
    index = [np.arange(size) // step for size, step in zip(values.shape, block, strict=True)]
    weight: Array = floats(values) * scale[np.ix_(*index)]
    return weight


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


def _compressed(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> Array:
    from compressed_tensors.compressors import BaseCompressor

    from eaglekit.files.torch import to_torch

    scheme = compressed_scheme(module, quantization)
    stored = {name: to_torch(part) for name, part in parts.items()}
    stored["weight_scale"] = stored["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    weight: Array = compressor.decompress(stored, scheme)["weight"].float().numpy()
    return weight


_DECODERS: dict[str, Callable[[Mapping[str, Tensor], Quantization], Array]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _scaled,
    "modelopt": _scaled,
}


def _shape(parts: Mapping[str, Tensor], quantization: Quantization) -> tuple[int, int]:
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


def _dequantized(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> Tensor:
    unfit = damaged(
        f"The module {module}, quantized as {quantization.file} says,",
        f"its tensors do not fit the {quantization.method} format",
    )

    def decode() -> Array:
        if quantization.method not in (*_DECODERS, "compressed-tensors"):
            raise EaglekitError(Code.UNSUPPORTED, f"{quantization.method} weights cannot be read.", "Dequantize them.")
        try:
            decoder = _DECODERS.get(quantization.method)
            weight = decoder(parts, quantization) if decoder else _compressed(module, parts, quantization)
            return np.ascontiguousarray(weight, np.float32).reshape(shape)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise unfit from error

    try:
        shape = _shape(parts, quantization)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise unfit from error
    remote = any(part.remote for part in parts.values())
    return Tensor("F32", shape, lambda start, stop: _last(decode)[start:stop], remote, parts=parts)


def fold_quantized(tensors: Mapping[str, Tensor], quantization: Quantization | None) -> dict[str, Tensor]:
    """Replace each quantized module's tensors with one `weight` that reads as floats."""
    if not quantization:
        return dict(tensors)
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part in _TAKEN.get(quantization.method, _PARTS):
            modules.setdefault(module, {})[part] = tensor
    quantization.refuse_slow_patterns(modules)
    folded = dict(tensors)
    for module, parts in modules.items():
        if parts.keys() != {"weight"} or parts["weight"].dtype not in FLOATS:
            for part in parts:
                del folded[f"{module}.{part}"]
            folded[f"{module}.weight"] = _dequantized(module, parts, quantization)
    return folded


def unfold_quantized(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `fold_quantized`."""
    stored = {name: tensor for name, tensor in tensors.items() if not tensor.parts}
    for name, tensor in tensors.items():
        stored |= {name.removesuffix("weight") + part: value for part, value in tensor.parts.items()}
    return stored
