"""A quantized module's tensors, folded into one lazy weight that reads as floats."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.safetensors import damaged
from eaglekit.io.quantization.config import MODULE_PARTS, Quantization
from eaglekit.io.tensors import FLOATS, Array, Tensor

if TYPE_CHECKING:
    import torch
_ANY_PART = "|".join(parts for method, parts in MODULE_PARTS.items() if method != "mxfp4")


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
    from eaglekit.io.quantization.unpacking import Packed, unpack

    if not quantization.can_be_unpacked:
        raise EaglekitError(
            Code.UNSUPPORTED, f"These {quantization.method} weights cannot be read.", "Dequantize them."
        )
    with _fitting(module, quantization):
        return unpack(Packed(module, parts, quantization, shape, dtype))


def _dequantized(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> Tensor:
    def decode() -> Array:
        import torch

        from eaglekit.io.formats.torch import read_torch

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
    pattern = re.compile(rf"(?P<module>.*)[{separator}](?P<part>{MODULE_PARTS.get(quantization.method, _ANY_PART)})")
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
