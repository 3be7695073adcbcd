"""Quantized weights as the floats that they stand for, computed on the device that holds their parts."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.io.quantization.config import Quantization, compressed_scheme

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of eight neighbouring columns
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_CPU_BLOCK = 1 << 20  # weights at a time, so that each step finds the last one's result in the processor's cache
_ACCELERATOR_BLOCK = 1 << 26

Rows = Callable[[slice], Tensor]  # these rows of a matrix, in float32


@dataclass(frozen=True, slots=True)
class Packed:
    """One module's stored tensors."""

    module: str
    parts: Mapping[str, Tensor]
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


def _scaled_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale covers as many neighbouring columns."""
    return torch.unflatten(values, -1, (scales.shape[-1], -1)).mul_(scales[..., None])


def _from_integers(packed: Packed, integers: Rows, *, zeros: Tensor, scales: Tensor, group: Tensor) -> Tensor:
    """`zeros` and `scales` are [outputs, groups], and `group` gives each input's."""
    outputs, inputs = packed.shape
    scales = scales.float().contiguous()
    offsets = -scales * zeros
    group_size = inputs // scales.shape[1]
    is_in_order = torch.equal(group.long(), torch.arange(inputs, device=packed.device) // group_size)

    def in_order(rows: slice) -> Tensor:
        values = integers(rows).float().view(-1, scales.shape[1], group_size)
        return values.mul_(scales[rows, :, None]).add_(offsets[rows, :, None])

    def in_any_order(rows: slice) -> Tensor:
        return torch.addcmul(offsets[rows].index_select(1, group), integers(rows), scales[rows].index_select(1, group))

    return packed.matrix(outputs, inputs, in_order if is_in_order and not inputs % group_size else in_any_order)


def _gptq(packed: Packed) -> Tensor:
    parts, fields = packed.parts, packed.quantization.fields
    outputs, inputs = packed.shape
    bits = parts["qzeros"].shape[1] * 32 // outputs  # per module, since `dynamic` may override the config
    zeros = _fields(parts["qzeros"], bits)
    if fields.text("checkpoint_format") != "gptq_v2":
        zeros = (zeros + 1) & ((1 << bits) - 1)  # the first format stores each zero point less one
    group_size = max(fields.integer("group_size") or 0, 0) or inputs
    group = parts.get("g_idx", torch.arange(inputs, device=packed.device) // group_size)
    words = parts["qweight"].T.contiguous()
    return _from_integers(
        packed, lambda rows: _fields(words[rows], bits), zeros=zeros.T, scales=parts["scales"].T, group=group
    )


def _awq(packed: Packed) -> Tensor:
    inputs = packed.shape[1]
    group = torch.arange(inputs, device=packed.device) // (inputs // len(packed.parts["scales"]))
    words = packed.parts["qweight"].T.contiguous()  # each holds one input of eight outputs
    shifts = 4 * words.new_tensor(_AWQ_ORDER)[:, None]

    def integers(rows: slice) -> Tensor:
        return (words[rows.start // 8 : rows.stop // 8, None] >> shifts).bitwise_and_(15).flatten(0, 1)

    zeros = _fields(packed.parts["qzeros"], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    return _from_integers(packed, integers, zeros=zeros.T, scales=packed.parts["scales"].T, group=group)


def _fp4(packed: Packed, values: Tensor, scales: Tensor) -> Tensor:
    table = scales.new_tensor(_FP4)
    rows, columns = len(values), 2 * values.shape[1]
    return packed.matrix(rows, columns, lambda block: _scaled_groups(_looked_up(table, values[block]), scales[block]))


def _scaled(packed: Packed) -> Tensor:
    """FP8 by tensor, row or block, and ModelOpt's NVFP4."""
    parts = packed.parts
    scales = parts["weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"].float()
    if "weight_scale_2" in parts:
        return _fp4(packed, parts["weight"], scales * parts["weight_scale_2"].float())
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    block = packed.quantization.fields.integers("weight_block_size") or [
        math.ceil(size / count) for size, count in zip(packed.shape, scales.shape, strict=True)
    ]
    by_row, by_column = (
        torch.arange(size, device=packed.device) // step for size, step in zip(packed.shape, block, strict=True)
    )
    if scales.shape[1] > 1:
        scales = scales.index_select(1, by_column)
    return packed.matrix(len(by_row), len(by_column), lambda rows: parts["weight"][rows].float() * scales[by_row[rows]])


def _mxfp4(packed: Packed) -> Tensor:
    """gpt-oss's experts, as transformers holds them: [experts, inputs, outputs]."""
    experts, inputs, outputs = packed.shape
    scales = torch.exp2(packed.parts["scales"].float() - 127).flatten(0, 1)
    values = packed.parts["blocks"].reshape(experts * outputs, inputs // 2)
    return _fp4(packed, values, scales).view(experts, outputs, inputs).transpose(1, 2)


def _bitsandbytes(packed: Packed) -> Tensor:
    parts = packed.parts
    if "SCB" in parts:
        scales = parts["SCB"].float()[:, None] / 127
        return packed.matrix(len(scales), packed.shape[1], lambda rows: parts["weight"][rows].float() * scales[rows])
    stored_state = next(part for name, part in parts.items() if ".quant_state." in name)
    state = json.loads(bytes(stored_state.tolist()))
    scales = parts["weight.absmax"]
    if "weight.nested_absmax" in parts:  # the scales are quantized too
        outer = parts["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts["weight.nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    values, table = parts["weight"].view(torch.uint8).view(len(scales), -1), parts["weight.quant_map"].float()

    def compute(blocks: slice) -> Tensor:
        return _looked_up(table, values[blocks], high_first=True).mul_(scales[blocks, None])

    return packed.matrix(len(scales), state["blocksize"], compute).view(packed.shape)


def _packed_integers(packed: Packed) -> Tensor:
    """compressed-tensors' symmetric W4A16 and W8A16, its commonest formats, which the library unpacks slowly."""
    words, scales = packed.parts["weight_packed"], packed.parts["weight_scale"].float()
    bits = 32 * words.shape[1] // packed.shape[1]

    def compute(rows: slice) -> Tensor:
        return _scaled_groups(_fields(words[rows], bits).float().sub_(1 << bits - 1), scales[rows])

    return packed.matrix(packed.shape[0], packed.shape[1], compute)


def _compressed(packed: Packed) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor

    parts, scheme = dict(packed.parts), compressed_scheme(packed.module, packed.quantization)
    form = getattr(scheme.format, "value", scheme.format)
    if form == "nvfp4-pack-quantized":  # the library would round to bfloat16
        return _fp4(
            packed, parts["weight_packed"], parts["weight_scale"].float() / parts["weight_global_scale"].float()
        )
    is_plain = parts.keys() == {"weight_packed", "weight_scale", "weight_shape"} and form == "pack-quantized"
    is_grouped = scheme.weights.strategy in ("group", "channel") and not packed.shape[1] % (
        scheme.weights.group_size or 8
    )
    if is_plain and is_grouped and scheme.weights.num_bits in (4, 8):
        return _packed_integers(packed)
    if parts["weight_scale"].is_floating_point():
        parts["weight_scale"] = parts["weight_scale"].float()
    weight: Tensor = BaseCompressor.get_value_from_registry(form).decompress(parts, scheme)["weight"]
    return weight.to(packed.dtype)


_DECODERS: dict[str, Callable[[Packed], Tensor]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _scaled,
    "modelopt": _scaled,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed,
}


def unpack(packed: Packed) -> Tensor:
    weight = _DECODERS[packed.quantization.method](packed)
    if weight.shape != packed.shape:
        raise ValueError("its parts disagree on the shape")
    return weight
