"""The ways in which a quantized module may be stored: each tensor's name, dtype and shape, as its config allows."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import Quantization
from eaglekit.io.tensors import FLOATS, Tensor

Shape = tuple[int, ...]
Block = tuple[int, int]  # the rows and columns that share a scale
Packing = Literal["bytes", "fp4", "words", "row pairs", "gptq", "awq", "fp4 stack", "table", "int8 by row"]

SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv")  # all of them multiply
_EXPONENTS = ("U8", "F8_E8M0")
_MX_GROUP = 32
_NVFP4_GROUP = 16
_USUAL_SIZE = 128  # of a group of integers, and of a block of FP8


@dataclass(frozen=True, slots=True)
class Part:
    dtypes: Collection[str]
    shapes: Collection[Shape] | None = None  # any, if its size shows as it is unpacked or it is not used
    is_required: bool = True

    def fits(self, tensor: Tensor | None) -> bool:
        if tensor is None:
            return not self.is_required
        return tensor.dtype in self.dtypes and (self.shapes is None or tensor.shape in self.shapes)


_ONE_NUMBER = Part(FLOATS, [(), (1,), (1, 1)])
_UNUSED = Part(FLOATS, is_required=False)
_INPUT_SCALES = dict.fromkeys(("input_scale", "activation_scale", "input_scale_ub", "input_global_scale"), _UNUSED)


@dataclass(frozen=True, slots=True)
class Layout:
    packing: Packing
    parts: Mapping[str, Part]
    block: Block = (1, 1)
    bits: int = 8
    inputs: Fields = field(default_factory=lambda: Fields({}))  # compressed-tensors' description of their rounding

    def fits(self, stored: Mapping[str, Tensor]) -> bool:
        is_whole = all(part.fits(stored.get(name)) for name, part in self.parts.items())
        return is_whole and stored.keys() <= self.parts.keys()

    def with_parts(self, parts: Mapping[str, Part]) -> "Layout":
        return replace(self, parts={**self.parts, **parts})


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    stored: Mapping[str, Tensor]
    shape: Shape  # of its weight, as floats
    quantization: Quantization

    @property
    def scale_name(self) -> str:
        return next((name for name in SCALE_NAMES if name in self.stored), SCALE_NAMES[0])

    def grid(self, block: Block) -> Block:
        """The last block of a row or a column may be partial."""
        return -(-self.shape[-2] // block[0]), -(-self.shape[-1] // block[1])

    def sizes(self, *keys: str) -> list[int]:
        """The group sizes that its config states, where -1 is a whole row."""
        sizes = map(int, self.quantization.stated(*keys) - {"0"})
        return sorted(size if size > 0 else self.shape[-1] for size in sizes)


def weight_shape(stored: Mapping[str, Tensor], quantization: Quantization) -> Shape:
    """Of the floats that these tensors stand for. It needs no known layout, so that static commands can go on."""
    if "blocks" in stored:
        experts, outputs, groups, size = stored["blocks"].shape
        return experts, 2 * groups * size, outputs
    if state := next((part for name, part in stored.items() if ".quant_state." in name), None):
        return tuple(map(int, json.loads(state.array().tobytes())["shape"]))
    if "weight_shape" in stored:
        rows, columns = map(int, stored["weight_shape"].integers())
        return rows, columns
    if "qweight" in stored:
        words, (_, rows) = stored["qweight"].rows, stored["scales"].shape
        return rows, words if quantization.method == "awq" else words * rows // stored["qzeros"].shape[1]
    values = stored.get("weight_packed") or stored["weight"]
    scale = next((stored[name] for name in SCALE_NAMES if name in stored), None)
    if not scale or values.dtype not in ("U8", "I8") or len(values.shape) != 2:
        return values.shape
    rows, columns = values.shape
    if scale.dtype not in FLOATS or "weight_packed" in stored or "weight_scale_2" in stored:
        return rows, 2 * columns
    return (2 * rows, columns) if values.dtype == "U8" else (rows, columns)


def _scale_shapes(module: Module, block: Block) -> list[Shape]:
    experts, (down, across) = module.shape[:-2], module.grid(block)
    shapes: list[Shape] = [(*experts, down, across), (*experts, down, 1, across, 1)]  # the second is ModelOpt's
    if block == module.shape[-2:]:
        return [*shapes, (), (1,), experts]
    return [*shapes, (*experts, down)] if block == (1, module.shape[-1]) else shapes


def _bytes(module: Module, dtype: str, block: Block, scales: Collection[str] = FLOATS) -> Layout:
    parts = {"weight": Part([dtype], [module.shape]), module.scale_name: Part(scales, _scale_shapes(module, block))}
    return Layout("bytes", parts, block)


def _fp4(module: Module, name: str, group: int, scales: Collection[str]) -> Layout:
    rows, columns = module.shape[-2:]
    values = Part(["U8", "I8"], [(rows, columns // 2)])
    return Layout("fp4", {name: values, module.scale_name: Part(scales, [module.grid((1, group))])}, (1, group))


def _compressed_nvfp4(module: Module, group: int = _NVFP4_GROUP) -> Layout:
    return _fp4(module, "weight_packed", group, ["F8_E4M3"]).with_parts({"weight_global_scale": _ONE_NUMBER})


def _fp8_blocks(module: Module) -> list[Block]:
    """As stated; or else the usual size, or the square that the scales divide the weight into."""
    if stated := module.quantization.fields.integers("weight_block_size"):
        return [(stated[0], stated[1])]
    blocks = [(size, size) for size in (*module.sizes("group_size"), _USUAL_SIZE)]
    scale = module.stored.get(module.scale_name)
    if scale and len(scale.shape) in (2, 4) and scale.rows and not module.shape[-2] % scale.rows:
        side = module.shape[-2] // scale.rows
        blocks.append((side, side))
    return blocks


def _fp8(module: Module) -> Iterator[Layout]:
    """`quant_method: fp8`. DeepSeek-V4 keeps its experts in MXFP4 under it, and need not say so there."""
    quantization, (rows, columns) = module.quantization, module.shape[-2:]
    scales = (*FLOATS, *(_EXPONENTS if "ue8m0" in quantization.stated("scale_fmt") else ["F8_E8M0"]))
    by_row = [] if quantization.fields.integers("weight_block_size") else [(1, columns)]
    for block in ((rows, columns), *by_row, *_fp8_blocks(module)):
        yield _bytes(module, "F8_E4M3", block, scales)
    yield _fp4(module, "weight", _MX_GROUP, _EXPONENTS)


def _by_algorithm(module: Module, algorithm: str) -> list[Layout]:
    """By ModelOpt's name for it."""
    rows, columns = module.shape[-2:]
    smoothing = {"pre_quant_scale": Part(FLOATS, [(columns,)], is_required=False)}
    match algorithm:
        case "fp8":
            return [_bytes(module, "F8_E4M3", (rows, columns))]
        case "fp8_per_channel_per_token":
            return [_bytes(module, "F8_E4M3", (1, columns))]
        case "fp8_pb_wo" | "fp8_block_scales":
            return [_bytes(module, "F8_E4M3", block) for block in _fp8_blocks(module)]
        case "mxfp8":
            return [_bytes(module, "F8_E4M3", (1, _MX_GROUP), _EXPONENTS)]
        case "mxfp4" | "w4a16_mxfp4" | "w4a8_mxfp4_fp8":
            return [_fp4(module, "weight", _MX_GROUP, _EXPONENTS)]
        case "nvfp4" | "w4a16_nvfp4" | "w4a8_nvfp4_fp8" | "nvfp4_awq":
            others = {"weight_scale_2": _ONE_NUMBER} | (smoothing if algorithm == "nvfp4_awq" else {})
            groups = module.sizes("group_size") or [_NVFP4_GROUP]
            return [_fp4(module, "weight", group, ["F8_E4M3"]).with_parts(others) for group in groups]
        case "w8a16" | "w8a8_sq_per_channel":
            return [_bytes(module, "I8", (1, columns)).with_parts(smoothing)]
        case "w4a16_awq":
            parts = {"weight": Part(["U8"], [(rows // 2, columns)])} | smoothing
            blocks = [(1, group) for group in module.sizes("group_size")]
            return [Layout("row pairs", parts | {"weight_scale": Part(FLOATS, [module.grid(b)])}, b) for b in blocks]
    return []


def _scaled(module: Module) -> Iterator[Layout]:
    """ModelOpt and the FP8 methods. No two algorithms store a module alike, so any that the config names may fit."""
    stated = module.quantization.stated
    methods, algorithms = stated("quant_method"), stated("quant_algo", "moe_quant_algo")
    layouts = list(_fp8(module)) if "fp8" in methods else []
    if "mxfp8" in methods:
        algorithms.add("mxfp8")
    if "fbgemm_fp8" in methods:
        algorithms.add("fp8_per_channel_per_token")
    if stated("moe_quant_format"):
        layouts.append(_compressed_nvfp4(module))
    layouts += [layout for algorithm in sorted(algorithms) for layout in _by_algorithm(module, algorithm)]
    return (layout.with_parts(_INPUT_SCALES) for layout in layouts)


def _compressed_block(module: Module, weights: Fields) -> Block:
    rows, columns = module.shape[-2:]
    if stated := weights.values.get("block_structure"):
        height, width = map(int, stated.split("x") if isinstance(stated, str) else stated)
        return height, width
    group = weights.integer("group_size") or 0
    if group > 0:
        return 1, group
    return (1, columns) if group or (weights.text("strategy") or "").lower() == "channel" else (rows, columns)


def _compressed_integers(module: Module, weights: Fields, block: Block) -> Iterator[Layout]:
    """In words of 32 bits, or one to a byte. Zero points are packed down each column, or not at all."""
    (rows, columns), (down, across) = module.shape[-2:], module.grid(block)
    bits, is_symmetric = weights.integer("num_bits") or 8, weights.flag("symmetric") is not False
    is_reordered = str(weights.values.get("actorder")).lower() in ("true", "group", "dynamic")
    scale = Part(FLOATS, _scale_shapes(module, block))
    parts = {"weight_scale": scale, "weight_g_idx": Part(["I32", "I64"], [(columns,)], is_reordered)}
    zeros = Part(["I8"], scale.shapes, not is_symmetric)
    words = {
        "weight_packed": Part(["I32"], [(rows, -(-columns * bits // 32))]),
        "weight_shape": Part(["I32", "I64"], [(2,)]),
    }
    for stored_zeros in (zeros, Part(["I32"], [(-(-down * bits // 32), across)])):
        yield Layout("words", parts | words | {"weight_zero_point": stored_zeros}, block, bits)
    yield _bytes(module, "I8", block).with_parts(parts | {"weight_zero_point": zeros})


def _compressed_weights(module: Module, weights: Fields) -> Iterator[Layout]:
    block, bits = _compressed_block(module, weights), weights.integer("num_bits") or 8
    if (weights.text("type") or "int").lower() == "int":
        yield from _compressed_integers(module, weights, block)
    elif bits == 4 and block == (1, _MX_GROUP):
        yield _fp4(module, "weight_packed", _MX_GROUP, _EXPONENTS)
    elif bits == 4:
        yield _compressed_nvfp4(module, block[1])
    elif bits == 8:
        zeros = Part(["F8_E4M3"], _scale_shapes(module, block), weights.flag("symmetric") is False)
        scales = _EXPONENTS if "uint8" in (weights.text("scale_dtype") or "") else FLOATS
        yield _bytes(module, "F8_E4M3", block, scales).with_parts({"weight_zero_point": zeros})


def _compressed_inputs(inputs: Fields) -> dict[str, Part]:
    """Inputs are rounded with stored scales, unless those are found at run time."""
    dynamic = str(inputs.values.get("dynamic") or False).lower()
    parts = _INPUT_SCALES | {"input_zero_point": Part(["I8", "I32", "F8_E4M3"], _ONE_NUMBER.shapes, False)}
    if inputs.values and dynamic != "true":
        parts["input_global_scale" if dynamic == "local" else "input_scale"] = _ONE_NUMBER
    return parts


def _compressed(module: Module) -> Iterator[Layout]:
    for group in module.quantization.groups_of(module.name):
        weights, inputs = group.section("weights"), group.section("input_activations")
        if weights.values and not module.shape[-1] % (inputs.integer("group_size") or 1):
            for layout in _compressed_weights(module, weights):
                yield replace(layout, inputs=inputs).with_parts(_compressed_inputs(inputs))


def _words(module: Module) -> Iterator[Layout]:
    """GPTQ packs inputs together, and AWQ outputs. GPTQ's `dynamic` gives some modules other bits or groups."""
    rows, columns = module.shape[-2:]
    for bits in module.sizes("bits", "w_bit") or [4]:
        for group in module.sizes("group_size", "q_group_size") or [columns, _USUAL_SIZE]:
            count = module.grid((1, group))[1]
            parts = {"qzeros": Part(["I32"], [(count, rows * bits // 32)]), "scales": Part(FLOATS, [(count, rows)])}
            if module.quantization.method == "awq":
                yield Layout("awq", parts | {"qweight": Part(["I32"], [(columns, rows // 8)])}, (1, group), bits)
            else:
                parts["qweight"] = Part(["I32"], [(columns * bits // 32, rows)])
                parts["g_idx"] = Part(["I32", "I64"], [(columns,)], is_required=False)
                yield Layout("gptq", parts, (1, group), bits)


def _mxfp4(module: Module) -> Iterator[Layout]:
    if len(module.shape) == 3:
        experts, inputs, outputs = module.shape
        grid = (experts, outputs, inputs // _MX_GROUP)
        parts = {"blocks": Part(["U8"], [(*grid, _MX_GROUP // 2)]), "scales": Part(_EXPONENTS, [grid])}
        yield Layout("fp4 stack", parts, (1, _MX_GROUP))


def _bitsandbytes(module: Module) -> Iterator[Layout]:
    by_row = {"weight": Part(["I8"], [module.shape]), "SCB": Part(FLOATS, [module.shape[:1]])}
    yield Layout("int8 by row", by_row | {"weight_format": Part(["U8"], [()], False)}, (1, module.shape[-1]))
    parts = {"weight": Part(["U8", "I8", *FLOATS]), "weight.quant_map": Part(FLOATS, [(16,)])}
    nested = {"weight.absmax": Part(["U8"]), "weight.nested_absmax": Part(FLOATS)}
    nested["weight.nested_quant_map"] = Part(FLOATS, [(256,)])
    for table in ("nf4", "fp4"):
        for scales in ({"weight.absmax": Part(FLOATS)}, nested):
            yield Layout("table", parts | scales | {f"weight.quant_state.bitsandbytes__{table}": Part(["U8"])})


_LAYOUTS: dict[str, Callable[[Module], Iterator[Layout]]] = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", "modelopt"), _scaled),
    "compressed-tensors": _compressed,
    "gptq": _words,
    "awq": _words,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}


def find_layout(module: Module) -> Layout | None:
    """Call this only under settings that are known. A stack of experts has three dimensions."""
    if len(module.shape) not in (2, 3) or min(module.shape) < 1:
        return None
    for layout in _LAYOUTS[module.quantization.method](module):
        if layout.fits(module.stored) and (len(module.shape) == 2 or layout.packing in ("bytes", "fp4 stack")):
            return layout
    return None
