"""A quantized module's tensors, folded into one lazy weight that reads as floats."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from eaglekit.findings import EaglekitError
from eaglekit.io.quantization.config import Quantization, not_covered
from eaglekit.io.quantization.layouts import Layout, Module, find_layout, weight_shape
from eaglekit.io.tensors import FLOATS, Array, Tensor

if TYPE_CHECKING:
    import torch

# For each method that can be unpacked, a module's tensors. Any other stays apart, to be reported instead of dropped.
_SCALED_PARTS = (
    "weight(_packed)?|weight_scale(_inv|_2)?|scale|(input|activation|pre_quant)_scale|input_scale_ub"
    "|(weight|input)_global_scale"
)
_MODULE_PARTS = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", "modelopt"), _SCALED_PARTS),
    "gptq": "weight|qweight|qzeros|scales|g_idx",
    "awq": "weight|qweight|qzeros|scales",
    "compressed-tensors": r"weight(_packed|_shape|_g_idx)?|(weight|input)_(scale|zero_point|global_scale)",
    "bitsandbytes": r"weight(\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+|_format)?|SCB",
    "mxfp4": "weight",
}
_ANY_PART = "|".join(_MODULE_PARTS.values())
# A stack of experts is no module: the tensor `gate_up_proj` has `gate_up_proj_scale_inv` beside it.
_STACK = re.compile(r"(?P<module>.*_proj)(_(?P<part>blocks|scales|scale_inv|(weight|input|activation)_scale))?")
_RARE_PARTS = {"scale", "scale_inv", "activation_scale", "pre_quant_scale", "input_scale_ub"}
_VALUES = {"weight", "weight_packed", "qweight", "blocks"}
# Tensors of a module that have no bearing on its weight: a bias, and scales for a quantized cache.
_BESIDE = re.compile(r"(expert_|e_score_correction_)?bias|_extra_state|([kvq]|kv|output)_(scale|zero_point)")


def _misfit(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> EaglekitError:
    is_stack = "blocks" in parts or ("weight" in parts and len(parts["weight"].shape) == 3)
    start = f"{module.rpartition('.')[2]}_" if is_stack else ""
    stored = ", ".join(f"{start}{name} {part.dtype} {list(part.shape)}" for name, part in parts.items())
    settings = f"the {quantization.method} settings of {quantization.file}"
    return not_covered(f"{module} as it is stored ({stored}) under {settings}")


@contextmanager
def _fitting(module: str, parts: Mapping[str, Tensor], quantization: Quantization) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError, re.error) as error:
        if "memory" in str(error):
            raise
        raise _misfit(module, parts, quantization) from error


def layout_of(module: Module) -> Layout:
    """It refuses any setting, tensor, dtype or shape that is not known."""
    module.quantization.refuse_unknown_settings()
    with _fitting(module.name, module.stored, module.quantization):
        layout = find_layout(module)
    if not layout:
        raise _misfit(module.name, module.stored, module.quantization)
    return layout


def unpacked(
    module: str,
    parts: Mapping[str, "torch.Tensor"],
    quantization: Quantization,
    *,
    shape: tuple[int, ...],
    dtype: "torch.dtype",
) -> "torch.Tensor":
    from eaglekit.io.formats.torch import from_torch
    from eaglekit.io.quantization.unpacking import Packed, unpack

    stored = {name: from_torch(part) for name, part in parts.items()}
    layout = layout_of(Module(module, stored, shape, quantization))
    with _fitting(module, stored, quantization):
        return unpack(Packed(module, parts, layout, quantization, shape, dtype))


@lru_cache(maxsize=1)
def _last(decode: Callable[[], Array]) -> Array:
    """Weights are decoded whole but read in blocks, so the latest is kept."""
    return decode()


def _folded(module: str, parts: Mapping[str, Tensor], strangers: Sequence[str], quantization: Quantization) -> Tensor:
    """Nothing is refused until it is read or verified, unless even its shape cannot be told."""

    def verify() -> None:
        quantization.refuse_unknown_settings()
        if strangers:
            raise not_covered(
                f"the tensor {strangers[0]:.200} beside a weight that is quantized as {quantization.method}"
            )
        layout_of(Module(module, parts, shape, quantization))

    def decode() -> Array:
        import torch

        from eaglekit.io.formats.torch import read_torch

        verify()
        loaded = {name: read_torch(part) for name, part in parts.items()}
        return unpacked(module, loaded, quantization, shape=shape, dtype=torch.float32).contiguous().numpy()

    with _fitting(module, parts, quantization):
        shape = weight_shape(parts, quantization)
    remote = any(part.remote for part in parts.values())
    return Tensor("F32", shape, lambda start, stop: _last(decode)[start:stop], remote, parts=parts, verify=verify)


def _is_quantized(parts: Mapping[str, Tensor]) -> bool:
    """A `scale` beside floats, or alone, is some module's own parameter."""
    if "weight" in parts and parts["weight"].dtype in FLOATS:
        return not parts.keys() <= {"weight", "scale"}
    return bool(parts.keys() & _VALUES)


def _strangers(names: Iterable[str], modules: Mapping[str, object]) -> dict[str, list[str]]:
    """By module, those of these tensors that lie under it and might change its weight."""
    found: dict[str, list[str]] = {}
    for name in names:
        for mark in re.finditer("[._]", name):
            module, rest = name[: mark.start()], name[mark.end() :]
            is_under = f"{module}.weight" in modules if mark[0] == "." else module in modules
            if is_under and not _BESIDE.fullmatch(rest):
                found.setdefault(module, []).append(name)
    return found


def fold_quantized(tensors: Mapping[str, Tensor], quantization: Quantization | None) -> dict[str, Tensor]:
    """Replace each quantized module's tensors with one `weight` that reads as floats."""
    if not quantization:
        return dict(tensors)
    pattern = re.compile(rf"(?P<module>.*)\.(?P<part>{_MODULE_PARTS.get(quantization.method, _ANY_PART)})")
    names: dict[str, dict[str, str]] = {}  # by the weight's name, and by part
    for name in tensors:
        if found := pattern.fullmatch(name):
            names.setdefault(f"{found['module']}.weight", {})[found["part"]] = name
        elif found := _STACK.fullmatch(name):
            names.setdefault(found["module"], {})[found["part"] or "weight"] = name
    quantization.refuse_slow_patterns([name.removesuffix(".weight") for name in names])
    stored = {name: {part: tensors[each] for part, each in parts.items()} for name, parts in names.items()}
    quantized = {name: parts for name, parts in stored.items() if _is_quantized(parts)}
    taken = {each for name in quantized for each in names[name].values()}
    folded = {name: tensor for name, tensor in tensors.items() if name not in taken}
    strangers = _strangers(folded, quantized)
    for name, parts in quantized.items():
        module = name.removesuffix(".weight")
        folded[name] = _folded(module, parts, strangers.get(module, ()), quantization)
    return folded


def has_rare_parts(weight: Tensor) -> bool:
    """Whether it has tensors that an engine takes only in some families' own classes, or under another config."""
    return bool(weight.parts.keys() & _RARE_PARTS)


def _stored_name(name: str, part: str) -> str:
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    return name if part == "weight" else f"{name}_{part}"


def unfold_quantized(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `fold_quantized`."""
    stored = {name: tensor for name, tensor in tensors.items() if not tensor.parts}
    for name, tensor in tensors.items():
        stored |= {_stored_name(name, part): value for part, value in tensor.parts.items()}
    return stored
