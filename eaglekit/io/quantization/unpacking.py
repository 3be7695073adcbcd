"""Quantized weights as the floats that they stand for, computed on the device that holds their parts."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.io.quantization.config import Quantization, not_covered
from eaglekit.io.quantization.layouts import SCALE_NAMES, Layout, Packing

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of eight neighbouring columns
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_BITSANDBYTES_STATE = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}
_CPU_BLOCK = 1 << 20  # weights at a time, so that each step finds the last one's result in the processor's cache
_ACCELERATOR_BLOCK = 1 << 26

Rows = Callable[[slice], Tensor]  # these rows of a matrix


@dataclass(frozen=True, slots=True)
class Packed:
    """One module's stored tensors, which fit the layout."""

    module: str
    parts: Mapping[str, Tensor]
    layout: Layout
    quantization: Quantization
    shape: tuple[int, ...]
    dtype: torch.dtype  # to unpack to

    @property
    def device(self) -> torch.device:
        return next(iter(self.parts.values())).device

    def _blocks(self, rows: int, columns: int) -> Iterator[slice]:
        weights = _CPU_BLOCK if self.device.type == "cpu" else _ACCELERATOR_BLOCK
        step = max(8, weights // columns // 8 * 8)  # AWQ packs eight rows together
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def matrix(self, rows: int, columns: int, compute: Rows) -> Tensor:
        whole = torch.empty(rows, columns, dtype=self.dtype, device=self.device)
        for block in self._blocks(rows, columns):
            whole[block] = compute(block).reshape(block.stop - block.start, columns)
        return whole


def _fields(words: Tensor, bits: int) -> Tensor:
    """Spread each word of the last axis into its fields, lowest bits first, as bytes."""
    spread = words.contiguous().view(torch.uint8)
    if bits not in (2, 4, 8):  # a field may straddle two bytes
        starts = torch.arange(0, 8 * spread.shape[-1] - bits + 1, bits, device=words.device)
        wide = functional.pad(spread.int(), (0, 1))
        pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
        return (pairs >> starts % 8 & (1 << bits) - 1).to(torch.uint8)
    for width, mask in ((4, 0x0F0F), (2, 0x0303)):
        if bits <= width:  # each byte becomes two, which hold its lower and its upper field
            doubled = spread.to(torch.int16)
            spread = doubled.bitwise_or_(doubled << (8 - width)).bitwise_and_(mask).view(torch.uint8)
    return spread


def _looked_up(table: Tensor, packed: Tensor, *, high_first: bool = False) -> Tensor:
    """The table's value for each half of each byte. One look-up of 64 bits gives both."""
    pairs = torch.cartesian_prod(table, table)
    pairs = (pairs if high_first else pairs.flip(1)).contiguous().view(torch.int64)[:, 0]
    return pairs.index_select(0, packed.flatten().int()).view(torch.float32).view(*packed.shape[:-1], -1)


def _factors(scales: Tensor) -> Tensor:
    """A byte without a mantissa is a power of two."""
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


def _scales(parts: Mapping[str, Tensor]) -> Tensor:
    """NVFP4 has a second scale, which ModelOpt multiplies by and compressed-tensors divides by."""
    scales = _factors(next(parts[name] for name in SCALE_NAMES if name in parts))
    if "weight_scale_2" in parts:
        return scales * parts["weight_scale_2"].float()
    return scales / parts["weight_global_scale"].float() if "weight_global_scale" in parts else scales


def _in_order(packed: Packed) -> Tensor:
    """Each input's group, where neighbours share one."""
    return torch.arange(packed.shape[1], device=packed.device) // packed.layout.block[1]


def _scaled(
    packed: Packed, values: Rows, scales: Tensor, *, zeros: Tensor | None = None, group: Tensor | None = None
) -> Tensor:
    """`scales` and `zeros` hold a number for each of the layout's blocks. `group` gives each input's column of them."""
    (outputs, inputs), (height, width) = packed.shape, packed.layout.block
    by_row, in_order = torch.arange(outputs, device=packed.device) // height, _in_order(packed)
    is_even = not inputs % width and (group is None or torch.equal(group.long(), in_order))
    by_column = in_order if group is None else group
    scales = scales.float().reshape(-(-outputs // height), -1).contiguous()
    zeros = None if zeros is None else zeros.float().reshape(scales.shape).contiguous()
    smoothing = packed.parts.get("pre_quant_scale")  # of the inputs, and so of the columns

    def spread(grid: Tensor, rows: slice) -> Tensor:
        chosen = grid[by_row[rows]]
        return (chosen if is_even else chosen.index_select(1, by_column))[..., None]

    def compute(rows: slice) -> Tensor:
        block = values(rows).float().reshape(rows.stop - rows.start, -1, width if is_even else 1)
        if zeros is not None:
            block.sub_(spread(zeros, rows))
        block = block.mul_(spread(scales, rows)).flatten(1)
        return block if smoothing is None else block.mul_(smoothing)

    return packed.matrix(outputs, inputs, compute)


def _compressed_groups(parts: Mapping[str, Tensor]) -> Tensor | None:
    """compressed-tensors leaves them at -1 where it did not reorder the inputs."""
    group = parts.get("weight_g_idx")
    return None if group is None or bool((group == -1).all()) else group


def _bytes(packed: Packed) -> Tensor:
    """FP8 or INT8."""
    parts = packed.parts
    if len(packed.shape) == 3:
        return _stack(packed)
    zeros, group = parts.get("weight_zero_point"), _compressed_groups(parts)
    return _scaled(packed, lambda rows: parts["weight"][rows], _scales(parts), zeros=zeros, group=group)


def _stack(packed: Packed) -> Tensor:
    """Each expert has scales of its own, or all share one."""
    whole = torch.empty(packed.shape, dtype=packed.dtype, device=packed.device)
    scales = _scales(packed.parts)
    scales = scales.reshape(1).expand(len(whole)) if scales.numel() == 1 else scales
    for index, values in enumerate(packed.parts["weight"]):
        expert = replace(packed, shape=packed.shape[1:])
        whole[index] = _scaled(expert, values.__getitem__, scales[index])
    return whole


def _fp4(packed: Packed) -> Tensor:
    parts = packed.parts
    values, scales = parts["weight" if "weight" in parts else "weight_packed"].view(torch.uint8), _scales(parts)
    table = scales.new_tensor(_FP4)
    return _scaled(packed, lambda rows: _looked_up(table, values[rows]), scales)


def _fp4_stack(packed: Packed) -> Tensor:
    """gpt-oss's experts, as transformers holds them: [experts, inputs, outputs]."""
    experts, inputs, outputs = packed.shape
    parts = {"weight": packed.parts["blocks"].reshape(experts * outputs, -1), "scale": packed.parts["scales"]}
    rows = _fp4(replace(packed, parts=parts, shape=(experts * outputs, inputs)))
    return rows.view(experts, outputs, inputs).transpose(1, 2)


def _words(packed: Packed) -> Tensor:
    """compressed-tensors' integers, which it makes unsigned by adding half their range."""
    parts, bits, inputs = packed.parts, packed.layout.bits, packed.shape[1]
    scales = _scales(parts)
    zeros = parts.get("weight_zero_point", torch.zeros_like(scales))
    is_packed = zeros.dtype == torch.int32
    zeros = _fields(zeros.T, bits).T[: len(scales)] if is_packed else zeros.float() + (1 << bits - 1)

    def integers(rows: slice) -> Tensor:
        return _fields(parts["weight_packed"][rows], bits)[:, :inputs]

    return _scaled(packed, integers, scales, zeros=zeros, group=_compressed_groups(parts))


def _row_pairs(packed: Packed) -> Tensor:
    """ModelOpt's INT4: a byte holds one input of two neighbouring outputs, each signed."""
    pairs = packed.parts["weight"].view(torch.int8)

    def integers(rows: slice) -> Tensor:
        both = pairs[rows.start // 2 : rows.stop // 2]
        return torch.stack([both << 4 >> 4, both >> 4], 1).flatten(0, 1)

    return _scaled(packed, integers, _scales(packed.parts))


def _gptq_zeros(packed: Packed) -> Tensor:
    """The first format stores each less one. GPTQModel subtracts from whole words, so a zero borrows from the next."""
    words, bits, quantization = packed.parts["qzeros"], packed.layout.bits, packed.quantization
    if "gptq_v2" in (quantization.stated("checkpoint_format") or quantization.stated("format")):
        return _fields(words, bits)
    if "gptqmodel" in str(quantization.fields.section("meta").values.get("quantizer")):
        return _fields(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
    return (_fields(words, bits) + 1) & ((1 << bits) - 1)


def _gptq(packed: Packed) -> Tensor:
    parts, stated, bits = packed.parts, packed.quantization.stated, packed.layout.bits
    zeros, group = _gptq_zeros(packed), parts.get("g_idx")
    # Engines trust these two fields and skip the tensors, which GPTQ's own libraries read.
    if stated("sym") == {"true"} and bool((zeros != 1 << bits - 1).any()):
        raise not_covered(f"{packed.module}, whose qzeros are not those of `sym` in {packed.quantization.file}")
    if stated("desc_act") == {"false"} and group is not None and not torch.equal(group.long(), _in_order(packed)):
        raise not_covered(f"{packed.module}, whose g_idx is reordered without `desc_act` in {packed.quantization.file}")
    words = parts["qweight"].T.contiguous()
    return _scaled(packed, lambda rows: _fields(words[rows], bits), parts["scales"].T, zeros=zeros.T, group=group)


def _awq(packed: Packed) -> Tensor:
    words = packed.parts["qweight"].T.contiguous()  # each holds one input of eight outputs
    shifts = 4 * words.new_tensor(_AWQ_ORDER)[:, None]

    def integers(rows: slice) -> Tensor:
        return (words[rows.start // 8 : rows.stop // 8, None] >> shifts).bitwise_and_(15).flatten(0, 1)

    zeros = _fields(packed.parts["qzeros"], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    return _scaled(packed, integers, packed.parts["scales"].T, zeros=zeros.T)


def _int8_by_row(packed: Packed) -> Tensor:
    """bitsandbytes' 8 bits."""
    parts = packed.parts
    if "weight_format" in parts and bool(parts["weight_format"]):
        raise not_covered(f"{packed.module}, whose weight_format is tiled for one kind of GPU")
    return _scaled(packed, lambda rows: parts["weight"][rows], parts["SCB"].float() / 127)


def _table(packed: Packed) -> Tensor:
    """bitsandbytes' 4 bits. Its blocks run on from one row into the next."""
    parts = packed.parts
    stored_state = next(part for name, part in parts.items() if ".quant_state." in name)
    state = json.loads(bytes(stored_state.tolist()))
    if unknown := sorted(state.keys() - _BITSANDBYTES_STATE):
        raise not_covered(f"{packed.module}, whose quant_state has {unknown[0]:.60}")
    scales = parts["weight.absmax"]
    if "weight.nested_absmax" in parts:  # the scales are quantized too
        outer = parts["weight.nested_absmax"].view(-(-len(scales) // state["nested_blocksize"]))
        outer = outer[torch.arange(len(scales), device=packed.device) // state["nested_blocksize"]]
        scales = parts["weight.nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    values, table = parts["weight"].view(torch.uint8).view(len(scales), -1), parts["weight.quant_map"].float()

    def compute(blocks: slice) -> Tensor:
        return _looked_up(table, values[blocks], high_first=True).mul_(scales[blocks, None])

    return packed.matrix(len(scales), state["blocksize"], compute).view(packed.shape)


_DECODERS: dict[Packing, Callable[[Packed], Tensor]] = {
    "bytes": _bytes,
    "fp4": _fp4,
    "fp4 stack": _fp4_stack,
    "words": _words,
    "row pairs": _row_pairs,
    "gptq": _gptq,
    "awq": _awq,
    "int8 by row": _int8_by_row,
    "table": _table,
}


def unpack(packed: Packed) -> Tensor:
    return _DECODERS[packed.layout.packing](packed)
