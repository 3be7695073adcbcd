"""Every field that a quantization config may state. One that is not here could change what the weights stand for.

A field that is null or empty states nothing. Lists of modules are harmless, since each module's own tensors show
whether it is quantized.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# A field's entry is a pattern for its value in lower case, a table for an object, or ANY. "*" stands for every key.
Table = Mapping[str, Any]
ANY = object()
_FLAG = "true|false"
_SIZE = r"[1-9]\d{0,8}"
_BLOCK = rf"\[{_SIZE}, {_SIZE}\]"


def _harmless(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ANY)


_LISTS = _harmless("ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert")
_COMMON = _LISTS | _harmless("quant_method dequantize packed_modules_mapping")

# compressed-tensors' description of one rounding, which ModelOpt borrows.
_ROUNDING = _harmless("observer observer_kwargs zp_dtype") | {
    "num_bits": "[1-8]",
    "type": "int|float",
    "symmetric": _FLAG,
    "strategy": "tensor|channel|group|tensor_group|block",
    "group_size": f"-1|{_SIZE}",
    "block_structure": f"{_BLOCK}|{_SIZE}x{_SIZE}",
    "dynamic": "false",
    "actorder": f"{_FLAG}|weight|static|group|dynamic",
    "scale_dtype": r"(torch\.)?(float32|b?float16|float8_e4m3fn|uint8)",
}
_INPUTS = _ROUNDING | {"strategy": "tensor|token|group|tensor_group|attn_head", "dynamic": f"{_FLAG}|local"}
_CACHE = _ROUNDING | {"num_bits": "4|8", "strategy": "tensor|tensor_group|attn_head", "symmetric": "true"}
_CACHE_TYPE = "fp8|nvfp4|int8|none|auto"

_FORMAT = "dense|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized"
# A rotation that is folded into the weights leaves nothing to do at run time.
_FOLDED_ROTATION = _harmless("type randomize requires_grad head_dim precision") | {
    "apply": _harmless("targets inverse ignore") | {"location": "weight_input|weight_output"}
}
_COMPRESSED = _harmless(
    "version quantization_status global_compression_ratio run_compressed use_optimized_inference"
) | {
    "format": _FORMAT,
    "config_groups": {"*": {"targets": ANY, "format": _FORMAT, "weights": _ROUNDING, "input_activations": _INPUTS}},
    "kv_cache_scheme": _CACHE,
    "transform_config": {"config_groups": {"*": _FOLDED_ROTATION}},
    "sparsity_config": {"format": "dense", "*": ANY},
}

_ALGORITHM = (
    "fp8|fp8_per_channel_per_token|fp8_pb_wo|fp8_block_scales|mxfp8|mxfp4|w4a16_mxfp4|w4a8_mxfp4_fp8"
    "|nvfp4|w4a16_nvfp4|w4a8_nvfp4_fp8|nvfp4_awq|w4a16_awq|w8a16|w8a8_sq_per_channel"
)
_RECIPE = {"quant_algo": _ALGORITHM, "group_size": f"0|{_SIZE}", "has_zero_point": "false", "pre_quant_scale": _FLAG}
_SYMMETRIC = {"symmetric": "true", "actorder": "false"}
_EXPORT = (
    _COMMON
    | _RECIPE
    | {
        "quant_algo": f"{_ALGORITHM}|mixed_precision",
        "quantized_layers": {"*": _RECIPE},
        "moe_quant_algo": "nvfp4",
        "kv_cache_quant_algo": _CACHE_TYPE,
        "kv_cache_quantized_layers": {"*": {"quant_algo": _CACHE_TYPE}},
        "kv_cache_schema_version": "1",
    }
)
# ModelOpt and the FP8 methods share one table: published configs mix their fields.
_SCALED = (
    _EXPORT
    | _harmless("producer quant_library weight_per_tensor act_per_tensor activation_scale_ub")
    | {
        "quantization": _EXPORT,
        "config_groups": {
            "*": _RECIPE | {"targets": ANY, "weights": _ROUNDING | _SYMMETRIC, "input_activations": _INPUTS}
        },
        "kv_cache_scheme": (_CACHE, _CACHE_TYPE),
        "activation_scheme": "static|dynamic",
        "fmt": "e4m3|float8_e4m3fn",
        "weight_block_size": _BLOCK,
        "scale_fmt": "float|ue8m0",
        "expert_dtype": "fp8|fp4",
        "store_dtype": "fp8|mxfp4",
        "routed_experts_quant_method": "mxfp4",
        "mxfp4_block_size": "32",
        "moe_quant_format": "nvfp4-pack-quantized",
    }
)

# How GPTQ and AWQ weights were found, and which kernel their library would run them with.
_CALIBRATION = _harmless(
    "meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse hyb_act dataset tokenizer"
    " batch_size model_seqlen pad_token_id cache_block_outputs block_name_to_quantize modules_in_block_to_quantize"
    " module_name_preceding_first_block lm_head model_name_or_path model_file_base_name max_input_length use_cuda_fp16"
    " use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse"
    " provider autoround_version amp iters lr minmax_lr nsamples seqlen gradient_accumulate_steps low_gpu_mem_usage"
    " enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input scale_dtype to_quant_block_names"
    " quant_block_list"
)
_GROUPS = {"group_size": f"-1|{_SIZE}", "sym": _FLAG, "desc_act": _FLAG, "data_type": "int", "act_bits": "16|32"}
_WORDS = _CALIBRATION | _GROUPS | {"pack_dtype": "int32", "is_marlin_format": "false"}
_GPTQ_MODULE = _CALIBRATION | _GROUPS | {"bits": "2|4|8"}
_GPTQ = (
    _WORDS
    | _GPTQ_MODULE
    | dict.fromkeys(("format", "checkpoint_format"), "gptq(_v2)?")
    | {"method": "gptq", "backend": ANY, "dynamic": {"*": _GPTQ_MODULE}}
)
_AWQ = (
    _WORDS
    | dict.fromkeys(("version", "format", "checkpoint_format"), "gemm")
    | dict.fromkeys(("bits", "w_bit"), "4")
    | {"method": "awq", "backend": "(?!llm.awq).*", "zero_point": _FLAG, "q_group_size": f"-1|{_SIZE}"}
    | {"desc_act": "false"}
)
_BITSANDBYTES = _harmless(
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage"
    " bnb_4bit_use_double_quant llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload"
) | {"bnb_4bit_quant_type": "nf4|fp4", "llm_int8_has_fp16_weight": "false"}

SETTINGS: dict[str, Table] = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", "modelopt"), _SCALED),
    "compressed-tensors": _COMMON | _COMPRESSED,
    "gptq": _COMMON | _GPTQ,
    "awq": _COMMON | _AWQ,
    "bitsandbytes": _COMMON | _BITSANDBYTES,
    "mxfp4": _COMMON,
}


def unknown_settings(value: Any, known: Any, path: str = "") -> Iterator[str]:
    """The fields that a table lacks, or whose values it does not allow, each with its value."""
    if known is ANY or value in (None, {}, []):
        return
    if isinstance(known, tuple):  # an object, or a word for one
        known = known[0] if isinstance(value, dict) else known[1]
    if isinstance(known, Mapping) and isinstance(value, list):
        for item in value:
            yield from unknown_settings(item, known, path)
    elif isinstance(known, Mapping) and isinstance(value, dict):
        for key, item in value.items():
            yield from unknown_settings(item, known.get(key, known.get("*")), f"{path}.{key}".lstrip("."))
    elif not (isinstance(known, str) and re.fullmatch(known, str(value).lower())):
        yield f"{value!s:.60} bits" if path == "bits" else f"{path:.200} {value!s:.60}"
