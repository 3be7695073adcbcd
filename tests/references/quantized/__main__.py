"""Have libraries quantize a seeded module and read it back, and keep both. None of eaglekit's code takes part.

usage: python -m tests.references.quantized LIBRARY...
Each must be installed, and a CPU is enough. `vllm` also uses the compressed-tensors that it requires, which must be
below 0.21: later ones cannot reorder groups. Delete the file of a library's earlier version.
"""

import copy
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from tests.references.quantized import MODULE, Case, probe, save

ROWS, COLUMNS = 16, 64
EXPERTS = "model.layers.0.mlp.experts.down_proj"


def seeded(*shape):
    """Its rows and columns differ in size, so that no two scales are alike."""
    sizes = torch.exp2(3 * torch.rand(*shape[:-1], 1)) * torch.exp2(2 * torch.rand(shape[-1]))
    return torch.randn(shape) * sizes / 64


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def named(parts):
    return {f"{MODULE}.{name}": tensor for name, tensor in parts.items()}


def case(config, tensors, weight, source=None, **notes):
    """A weight that is not near its `source` shows that the library was called wrongly."""
    if source is not None:
        assert (weight.float() - source).norm() < 0.6 * source.norm(), config
    outputs = weight.float() @ probe(weight.shape[-1])
    return Case(json.loads(json.dumps(config)), tensors, outputs, str(weight.dtype).removeprefix("torch."), **notes)


def _compressed(preset, *, reordered=False, shape=(ROWS, COLUMNS), **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, source = preset_name_to_scheme(preset, ["Linear"]), seeded(*shape)
    weights = scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    whole_row = [1, weights.group_size or shape[1]]
    height, width = weights.block_structure or (shape if weights.strategy == "tensor" else whole_row)
    order = torch.randperm(shape[1]) if reordered else torch.arange(shape[1])
    padded = torch.nn.functional.pad(source[:, order], (0, -shape[1] % width, 0, -shape[0] % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if weights.strategy == "tensor":
        low, high = low.flatten(), high.flatten()
    plain = {"weight": source}
    if weights.strategy == "tensor_group":
        plain["weight_global_scale"] = generate_gparam(source.min(), source.max())
    plain["weight_scale"], plain["weight_zero_point"] = calculate_qparams(
        low, high, weights, plain.get("weight_global_scale")
    )
    if reordered:
        plain["weight_g_idx"] = (order.argsort() // width).int()
    if scheme.input_activations and scheme.input_activations.dynamic is not True:
        plain["input_global_scale" if scheme.input_activations.dynamic else "input_scale"] = torch.tensor([0.5])
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
    parts = compressor.compress(plain, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format.value).model_dump(mode="json")
    return case(config, named(parts), compressor.decompress(dict(parts), scheme)["weight"], source)


def compressed_tensors():
    cases = {name: _compressed(name) for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4", "MXFP8")}
    cases |= {f"W{bits}A16": _compressed("W4A16", group_size=32, num_bits=bits) for bits in (2, 3, 4, 5, 6, 7, 8)}
    return cases | {
        "W4A16_ASYM": _compressed("W4A16_ASYM", group_size=16),
        "W3A16_ASYM": _compressed("W4A16_ASYM", group_size=16, num_bits=3),
        "W4A16 by row": _compressed("W4A16", strategy="channel", group_size=None, shape=(ROWS, 60)),
        "W8A8 asymmetric": _compressed("W8A8", symmetric=False),
        "FP8_BLOCK": _compressed("FP8_BLOCK", block_structure=[5, 48], shape=(12, 128)),
    }


def transformers():
    from transformers import FineGrainedFP8Config
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantized(name, source, renamed="weight_scale_inv", **options):
        config = FineGrainedFP8Config(**options)
        parts = fp8.Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: source})
        weight = fp8.Fp8Dequantize(None)._dequantize_one(*parts.values(), torch.float32)
        parts = {key.replace("weight_scale_inv", renamed): value for key, value in parts.items()}
        return case(config.to_dict(), parts, weight, source)

    def random(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8)

    name, block = f"{MODULE}.weight", {"weight_block_size": (8, 16)}
    cases = {
        "fp8 by tensor": quantized(name, seeded(ROWS, COLUMNS), weight_block_size=None),
        "fp8 by block": quantized(name, seeded(ROWS, COLUMNS), **block),
        "fp8 with exponents": quantized(name, seeded(ROWS, COLUMNS), "scale", scale_fmt="ue8m0", **block),
        "fp8 experts": quantized(EXPERTS, seeded(2, ROWS, 32), **block),
    }
    # It has no packer for the rest.
    values, scales = (seeded(ROWS, COLUMNS) * 99).to(torch.float8_e4m3fn), torch.rand(3, 3)
    weight = fp8._dequantize_fp8_weight(values, scales, [6, 24], torch.float32)
    config = FineGrainedFP8Config(weight_block_size=(6, 24)).to_dict()
    cases["fp8 with partial blocks"] = case(config, named({"weight": values, "weight_scale_inv": scales}), weight)

    values = random(0, 256, ROWS, COLUMNS // 2).view(torch.int8)
    scales = random(120, 126, ROWS, COLUMNS // 32).view(torch.float8_e8m0fnu)
    weight = fp8.Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    config = FineGrainedFP8Config(scale_fmt="ue8m0").to_dict()
    cases["fp4 experts of DeepSeek-V4"] = case(config, named({"weight": values, "scale": scales}), weight)

    blocks, scales = random(0, 256, 2, ROWS, 2, 16), random(120, 126, 2, ROWS, 2)
    tensors = {f"{EXPERTS}_blocks": blocks, f"{EXPERTS}_scales": scales}
    weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return cases | {"mxfp4": case({"quant_method": "mxfp4"}, tensors, weight)}


def bitsandbytes():
    import bitsandbytes as library
    from transformers import BitsAndBytesConfig

    cases = {}
    for table, is_nested in (("nf4", False), ("nf4", True), ("fp4", False)):
        source = seeded(ROWS, 96)  # a block runs on into the next row
        layer = library.nn.Linear4bit(96, ROWS, bias=False, quant_type=table, compress_statistics=is_nested)
        layer.load_state_dict({"weight": source})
        layer = layer.to("cpu")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=table, bnb_4bit_use_double_quant=is_nested)
        weight = library.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        cases[table + " nested" * is_nested] = case(config.to_dict(), named(layer.state_dict()), weight, source)
    source = seeded(ROWS, COLUMNS)
    layer = library.nn.Linear8bitLt(COLUMNS, ROWS, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": source})
    parts = layer.to("cpu").state_dict()
    weight = library.functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    return cases | {"int8": case(BitsAndBytesConfig(load_in_8bit=True).to_dict(), named(parts), weight, source)}


def _ranges(grouped, bits, *, symmetric=False):
    """A scale that float16 holds, and a zero point, for each group."""
    high = grouped.abs().amax(-1) if symmetric else grouped.amax(-1).clamp(min=0)
    low = -high if symmetric else grouped.amin(-1).clamp(max=0)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()


def _gptq(bits, form="gptq", *, group_size=16, sym=False, desc_act=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.utils import model as formats

    config = GPTQConfig(
        bits=bits, group_size=group_size, sym=sym, desc_act=desc_act, format=form, offload_to_disk=False
    )
    config.meta_set_versionable("quantizer", [f"gptqmodel:{version('gptqmodel')}"])
    source, width = seeded(ROWS, COLUMNS), COLUMNS if group_size < 0 else group_size
    if not sym:
        source[1] = source[1].abs()  # so that its zero points are 0
    order = torch.randperm(COLUMNS) if desc_act else torch.arange(COLUMNS)
    layer = TorchLinear(bits, group_size, sym, desc_act, in_features=COLUMNS, out_features=ROWS)
    scales, zeros = _ranges(source[:, order].unflatten(1, (-1, width)), bits, symmetric=sym)
    layer.pack_original(linear(source), scales, zeros, (order.argsort() // width).int())
    layer.post_init()
    stored_scales, layer.scales = layer.scales, layer.scales.float()
    weight = layer.dequantize_weight().T
    if form == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(layer, config)
    parts = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")} | {"scales": stored_scales}
    stated = config.to_dict()
    stated["meta"] = {"quantizer": stated["meta"]["quantizer"]}
    return case(stated, named(parts), weight, source)


def gptqmodel():
    cases = {f"{form} of {bits} bits": _gptq(bits, form) for form in ("gptq", "gptq_v2") for bits in (2, 4, 8)}
    return cases | {"desc_act": _gptq(4, sym=True, desc_act=True), "by row": _gptq(4, sym=True, group_size=-1)}


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    source = seeded(32, COLUMNS)
    scales, zeros = _ranges(source.unflatten(1, (-1, 16)), 4)
    levels = (source.unflatten(1, (-1, 16)) / scales[..., None]).round() + zeros[..., None]
    rounded = ((levels.clamp(0, 15) - zeros[..., None]) * scales[..., None]).flatten(1)  # its packer does not clamp
    layer = WQLinear_GEMM.from_linear(linear(rounded), 4, 16, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 16).T
    return {"gemm": case(AwqConfig(q_group_size=16).to_transformers_dict(), named(layer.state_dict()), weight, source)}


def exported(folder, recipe, *, smoothed=False):
    """A Llama of one layer as ModelOpt exports it. Gives the model as it was before that, and before quantizing."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": COLUMNS, "num_attention_heads": 2, "vocab_size": 64}
    source = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)).eval()
    source.get_submodule(MODULE).weight.data = seeded(32, COLUMNS)
    tokens = torch.randint(64, (2, 16))
    model = mtq.quantize(copy.deepcopy(source), recipe, lambda model: model(tokens))
    if smoothed:  # its search for these needs a GPU
        for layer in model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.input_quantizer._enable_pre_quant_scale = True
                layer.input_quantizer.pre_quant_scale = 0.8 + 0.4 * torch.rand(layer.in_features)
    before = copy.deepcopy(model)
    export_hf_checkpoint(model, export_dir=folder)
    return before, source


def _modelopt(recipe, **options):
    from modelopt.torch.quantization import qtensor

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, source = exported(folder, recipe, **options)
        stored = load_file(f"{folder}/model.safetensors")
        config, side = (json.loads(Path(folder, name).read_text()) for name in ("config.json", "hf_quant_config.json"))
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(MODULE)}
    parts = {name.removeprefix(f"{MODULE}."): tensor for name, tensor in tensors.items()}
    layer, scale = model.get_submodule(MODULE), parts["weight_scale"]
    if scale.dtype == torch.float32:  # the module that simulates it runs on a CPU
        layer.input_quantizer.disable_quant()
        weight = layer(torch.eye(COLUMNS)).T
    else:
        kind = qtensor.MXFP8QTensor if parts["weight"].is_floating_point() else qtensor.MXFP4QTensor
        kind = qtensor.NVFP4QTensor if "weight_scale_2" in parts else kind
        weight = kind(layer.weight.shape, torch.float32, parts["weight"]).dequantize(
            scale=scale, double_scale=parts.get("weight_scale_2"), block_sizes={-1: COLUMNS // scale.shape[-1]}
        )
        weight = weight * parts.get("pre_quant_scale", 1)  # SGLang multiplies the inputs by it
    return case(config["quantization_config"], tensors, weight, source.get_submodule(MODULE).weight, modelopt=side)


def recipes():
    import modelopt.torch.quantization as mtq

    def narrowed(recipe):
        """Blocks of 128 are wider than the module."""
        if isinstance(recipe, dict):
            return {key: 16 if key in (-1, -2) and value == 128 else narrowed(value) for key, value in recipe.items()}
        return [narrowed(item) for item in recipe] if isinstance(recipe, list) else recipe

    names = "FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY MXFP8_DEFAULT MXFP4_DEFAULT"
    names += " W4A8_MXFP4_FP8 NVFP4_DEFAULT W4A16_NVFP4 W4A8_NVFP4_FP8 INT4_AWQ INT8_WEIGHT_ONLY INT8_SMOOTHQUANT"
    found = {name: narrowed(getattr(mtq, f"{name}_CFG")) for name in names.split()}
    mixed = found["MIXED_PRECISION"] = copy.deepcopy(found["NVFP4_DEFAULT"])
    fp8 = {"num_bits": (4, 3), "axis": None}
    mixed["quant_cfg"] += [{"quantizer_name": f"*attn.*.{side}_quantizer", "cfg": fp8} for side in ("weight", "input")]
    return found


def nvidia_modelopt():
    cases = {name: _modelopt(recipe) for name, recipe in recipes().items()}
    return cases | {"NVFP4_AWQ": _modelopt(recipes()["NVFP4_DEFAULT"], smoothed=True)}


def vllm():
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils, quant_utils

    source = seeded(ROWS, COLUMNS)
    values, scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(source)
    config = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    weight = mxfp8_utils.dequant_mxfp8_to_bf16(values, scales)
    cases = {"mxfp8": case(config, named({"weight": values, "weight_scale_inv": scales}), weight, source)}

    by_row = quant_utils.GroupShape(1, COLUMNS)
    values, scales = quant_utils.scaled_quantize(source, by_row, torch.float8_e4m3fn)
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}
    weight = quant_utils.scaled_dequantize(values, scales, by_row)
    cases["fbgemm_fp8"] = case(config, named({"weight": values, "weight_scale": scales}), weight, source)
    return cases | {"reordered W4A16": _compressed("W4A16", group_size=16, actorder="group", reordered=True)}


if __name__ == "__main__":
    for library in sys.argv[1:]:
        torch.manual_seed(0)
        save(library, version(library).partition("+")[0], globals()[library.replace("-", "_")]())
