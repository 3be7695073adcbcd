"""Round-to-nearest quantization of a checkpoint folder, in each format's own packing."""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

_FP4 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FORMATS = {"W8A8": "int-quantized", "W4A16": "pack-quantized", "FP8_DYNAMIC": "float-quantized"}
METHODS = (*_FORMATS, "gptq", "awq", "fp8", "modelopt")
_FORMATS |= dict.fromkeys(("NVFP4A16", "NVFP4"), "nvfp4-pack-quantized")


def _scheme(name, group):
    scheme = preset_name_to_scheme(name, ["Linear"])
    scheme.weights.group_size = 16 if name.startswith("NVFP4") else {"W4A16": group}.get(name)
    scheme.format = _FORMATS[name]
    return scheme


def _nvfp4(weight):
    grouped, overall = weight.unflatten(1, (-1, 16)), torch.tensor([448 * 6 / weight.abs().max()])
    stored_scale = (grouped.abs().amax(-1) / 6 * overall).to(torch.float8_e4m3fn)
    scale = stored_scale.float()[..., None] / overall
    values = _FP4[((grouped / scale)[..., None] - _FP4).abs().argmin(-1)]
    parts = {"weight_packed": pack_fp4_to_uint8(values.flatten(1)), "weight_scale": stored_scale}
    return parts | {"weight_global_scale": overall}, (values * scale).flatten(1)


def _compressed(weight, name, group):
    if name.startswith("NVFP4"):
        parts, rounded = _nvfp4(weight)
        return parts | ({"input_global_scale": torch.tensor([400.0])} if name == "NVFP4" else {}), rounded
    scheme = _scheme(name, group)
    grouped = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    scale, zero = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(_FORMATS[name])
    parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    return parts, compressor.decompress(dict(parts), scheme)["weight"].float()


def _pack(values, order=range(8)):
    """Eight 4-bit values of the last axis to a word."""
    fields = values.to(torch.int64).unflatten(-1, (-1, 8))[..., list(order)]
    return (fields << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _four_bits(weight, method, group):
    grouped = weight.unflatten(1, (-1, group))
    if method == "gptq":  # symmetric, as published checkpoints are
        scale = (grouped.abs().amax(-1) / 7).half().float()
        zero = torch.full_like(scale, 8)
    else:
        scale = ((grouped.amax(-1) - grouped.amin(-1)) / 15).half().float()
        zero = (-grouped.amin(-1) / scale).round().clamp(0, 15)
    values = ((grouped / scale[..., None]).round() + zero[..., None]).clamp(0, 15)
    rounded, values = ((values - zero[..., None]) * scale[..., None]).flatten(1), values.flatten(1)
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": _pack(values.T, order), "qzeros": _pack(zero.T, order), "scales": scale.T.half()}, rounded
    groups = (torch.arange(weight.shape[1]) // group).int()
    return {"qweight": _pack(values).T, "qzeros": _pack(zero.T - 1), "scales": scale.T.half(), "g_idx": groups}, rounded


def _eight_bits(weight, method, group):
    if method == "modelopt":
        scale = weight.abs().max() / 448
        values = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(1.0)}, values.float() * scale
    scale = weight.unflatten(1, (-1, group)).unflatten(0, (-1, group)).abs().amax((1, 3)) / 448
    spread = scale.repeat_interleave(group, 0).repeat_interleave(group, 1)
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scale}, values.float() * spread


def quantization_config(method, group=16):
    if method in _FORMATS:
        return {
            "quant_method": "compressed-tensors",
            "format": _FORMATS[method],
            "quantization_status": "compressed",
            "config_groups": {"group_0": _scheme(method, group).model_dump(mode="json", exclude_none=True)},
            "ignore": ["lm_head"],
        }
    return {
        "gptq": {"bits": 4, "group_size": group, "sym": True, "desc_act": False, "dynamic": {"+:.*down_proj": {}}},
        "awq": {
            "bits": 4,
            "group_size": group,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": ["lm_head"],
        },
        "fp8": {
            "activation_scheme": "dynamic",
            "weight_block_size": [group, group],
            "modules_to_not_convert": ["lm_head"],
        },
        "modelopt": {"quant_algo": "FP8", "ignore": ["lm_head"]},
    }[method] | {"quant_method": method}


def rounded_parts(weight, method, group=16):
    """The tensors that store a weight, and the weight that they stand for."""
    rounder = _compressed if method in _FORMATS else _four_bits if method in ("gptq", "awq") else _eight_bits
    return rounder(weight.float(), method, group)


def quantize(source, folder, method, group=16):
    """Quantize the projections of `source` into `folder`. Gives the weights that the result stands for."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    stored, rounded = {}, load_file(source / "model.safetensors")
    for name, weight in rounded.items():
        if name.endswith("_proj.weight"):
            parts, rounded[name] = rounded_parts(weight, method, group)
            stored |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
        else:
            stored[name] = weight
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization_config(method, group)})
    )
    if method == "modelopt":
        side = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
        (folder / "hf_quant_config.json").write_text(json.dumps(side))
    return rounded
