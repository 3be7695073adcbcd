"""Load a target with transformers, from only the files that it needs, quantized or spread over devices."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from eaglekit.files.quantized import fold_quantized
from eaglekit.files.torch import to_torch
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.models.device import Placement, free_bytes, is_out_of_memory, parameter_count
from eaglekit.recipe.options import Runtime, parse_size
from eaglekit.spec.target import Target

# transformers runs these only through kernel packages that need a compiler or a GPU. Their weights are unpacked
# instead, which computes the same.
_UNPACKED = ("gptq", "awq", "modelopt")
# Tensors that a model may leave unused, and still give the answers that an engine gives.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|_extra_state)$"  # buffers, not weights
    r"|\.([kvq]|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.output_scale$"  # for a quantized cache
    r"|(^|\.)(mtp\w*|v_head|value_head|score)\."  # heads that generation does not use
    r"|(^|\.)(audio_tower|embed_audio)\."  # prompts hold no sound
)


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except EaglekitError:
        raise
    except Exception as error:  # transformers raises many kinds for files that it cannot use
        reason = " ".join(str(error).split())[:400]
        if is_out_of_memory(error):
            fix = "Use --dtype bfloat16, or --max-memory to offload part of it."
        raise EaglekitError(Code.BAD_FILE, f"{what}: {reason or type(error).__name__}", fix) from error


def _without_code_paths(values: Any) -> Any:
    """A config can name kernels on the Hub or another weights file; an untrusted one gets no such say."""
    if not isinstance(values, dict):
        return values
    unsafe = ("_implementation", "_implementation_internal", "transformers_weights")
    return {key: _without_code_paths(value) for key, value in values.items() if not key.endswith(unsafe)}


def load_config(target: Target, folder: Path, runtime: Runtime) -> Any:
    import transformers

    values = _without_code_paths(dict(target.config.values))
    if target.quantization and target.quantization.method in _UNPACKED:
        values.pop("quantization_config", None)
    model_type = values.get("model_type")
    with explained(f"transformers cannot read the config of {target.name}", "Check it, or upgrade transformers."):
        if model_type in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type].from_dict(values | {"name_or_path": str(folder)})
        if "auto_map" in values and runtime.trust_remote_code:
            remote = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
            return type(remote).from_dict(values | {"name_or_path": str(folder)})
    fix = "Pass --trust-remote-code if you trust it." if "auto_map" in values else "Upgrade transformers."
    raise EaglekitError(Code.UNSUPPORTED, f"transformers has no code of its own for a {model_type} target.", fix)


def _device_map(target: Target, placement: Placement, runtime: Runtime, *, offload: str) -> dict[str, Any]:
    if runtime.max_memory:
        limits = {int(key) if key.isdecimal() else key: parse_size(size) for key, size in runtime.max_memory.items()}
        return {"device_map": "auto", "max_memory": limits, "offload_folder": offload}
    too_large = parameter_count(target) * placement.dtype.itemsize > 0.85 * free_bytes(placement.device)
    if too_large and placement.device.type == "cuda":
        return {"device_map": "auto", "offload_folder": offload}
    if too_large and placement.on_cpu:
        return {
            "device_map": "auto",
            "max_memory": {"cpu": free_bytes(placement.device) // 2},
            "offload_folder": offload,
        }
    return {"device_map": {"": placement.device}}


def _unpacked(target: Target, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tensors = fold_quantized(target.tensors(), target.quantization)
    return {name: to_torch(tensor).to(dtype if tensor.parts else None) for name, tensor in tensors.items()}


def _is_harmless(name: str, target: Target) -> bool:
    layer = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", name)
    mtp_layers = range(target.num_layers, target.num_layers + (target.text.integer("num_nextn_predict_layers") or 0))
    return bool(_HARMLESS.search(name) or (layer and int(layer[1]) in mtp_layers))


def _refuse_partial_load(target: Target, info: dict[str, Any]) -> None:
    if missing := sorted(info["missing_keys"]):
        raise EaglekitError(Code.BAD_FILE, f"The target {target.name} lacks {listing(missing)}.", "Download it again.")
    if unused := sorted(name for name in info["unexpected_keys"] if not _is_harmless(name, target)):
        raise EaglekitError(
            Code.UNSUPPORTED,
            f"The target {target.name} holds {listing(unused)}, which its model does not take, so its answers would "
            "be wrong.",
            "Give the unquantized target, or check that its config is the one that belongs to these weights.",
        )


def _module_names(target: Target) -> set[str]:
    """Every module that holds a tensor, and its parents."""
    parts = [name.split(".") for name in target.tensors()]
    return {".".join(name[:end]) for name in parts for end in range(1, len(name))}


def load_model(target: Target, folder: Path, *, config: Any, placement: Placement, runtime: Runtime) -> Any:
    import transformers

    if target.quantization:
        target.quantization.refuse_slow_patterns(_module_names(target))
    auto = transformers.AutoModelForImageTextToText if target.multimodal else transformers.AutoModelForCausalLM
    offload = tempfile.TemporaryDirectory(prefix="eaglekit-offload-")
    options = _device_map(target, placement, runtime, offload=offload.name) | {
        "config": config,
        "dtype": placement.dtype,
        "generation_config": transformers.GenerationConfig(),
        "output_loading_info": True,
    }
    loading = explained(f"transformers cannot load {target.name}", "Check that its weights match its config.")
    with loading, torch.device("cpu"):
        if target.quantization and target.quantization.method in _UNPACKED:
            family = auto._model_mapping[type(config)]
            model, info = family.from_pretrained(None, state_dict=_unpacked(target, placement.dtype), **options)
        else:
            model, info = auto.from_pretrained(folder, trust_remote_code=runtime.trust_remote_code, **options)
        if hasattr(model, "ct_decompress_hook"):  # it would fire only on the outer model, which is never called
            model.hf_quantizer.compressor.decompress_model(model)
    _refuse_partial_load(target, info)
    model.offload_folder = offload  # removed with the model
    return model.eval().requires_grad_(False)
