"""Build a target's model with transformers. Its weights stay in their files until `residency` places them."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from eaglekit.files.quantized import fold_quantized
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.models.device import Placement
from eaglekit.models.rounding import input_rounding
from eaglekit.runner.deferred import Deferred, InFile, deferred
from eaglekit.runner.failures import explained
from eaglekit.spec.target import Target

# Tensors that a model may leave unused, and still give the answers that an engine gives.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|_extra_state)$"  # buffers, not weights
    r"|\.([kvq]|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.output_scale$"  # for a quantized cache
    r"|(^|\.)(mtp\w*|v_head|value_head|score)\."  # heads that generation does not use
    r"|(^|\.)(audio_tower|embed_audio)\."  # prompts hold no sound
)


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


def empty_model(target: Target, config: Any, *, trusted: bool) -> Any:
    """Without weights."""
    with explained(f"transformers cannot build {target.name}", "Check its config."), torch.device("meta"):
        return _auto_class(target).from_config(config, trust_remote_code=trusted)


def _auto_class(target: Target) -> Any:
    import transformers

    return transformers.AutoModelForImageTextToText if target.multimodal else transformers.AutoModelForCausalLM


def _model_class(target: Target, config: Any, *, trusted: bool) -> Any:
    if trusted and getattr(config, "auto_map", None):
        return type(empty_model(target, config, trusted=True))
    return _auto_class(target)._model_mapping[type(config)]


def _deferred_weights(target: Target, config: Any) -> dict[str, torch.Tensor]:
    """Engines ignore a stored head where the config ties it to the embedding."""
    tensors = fold_quantized(target.tensors(), target.quantization)
    if getattr(config, "tie_word_embeddings", False) and target.table("embedding"):
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("lm_head.weight")}
    return {name: deferred(name, tensor, target.quantization) for name, tensor in tensors.items()}


def _round_inputs(model: Any) -> None:
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, Deferred) and isinstance(source := weight.recipe, InFile):
            name = source.name.removesuffix(".weight")
            if rounding := input_rounding(name, source.stored, source.quantization):
                module.register_forward_pre_hook(lambda _, args, rounding=rounding: rounding(args[0]))


def _refuse_unknown_format(target: Target) -> None:
    """transformers would load a method that it does not know as if the weights were plain."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    quantization = target.quantization
    if not quantization or not quantization.unknown_format:
        return
    if quantization.unknown_format not in AUTO_QUANTIZER_MAPPING:
        message = f"The target {target.name} is quantized as {quantization.unknown_format}, which eaglekit cannot run."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give the unquantized target, or use `record --server`.")


def load_model(target: Target, folder: Path, *, config: Any, placement: Placement, trusted: bool) -> Any:
    """A method of quantization that eaglekit cannot unpack is left to its own library, which loads all the weights."""
    import transformers

    if not trusted:
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers would download code for some layers
    options = {
        "config": config,
        "dtype": placement.dtype,
        "generation_config": transformers.GenerationConfig(),
        "output_loading_info": True,
    }
    auto, quantization = _auto_class(target), target.quantization
    loading = explained(f"transformers cannot load {target.name}", "Check that its weights match its config.")
    with loading, torch.device("cpu"):
        if quantization and not quantization.can_be_unpacked:
            quantization.refuse_slow_patterns(_module_names(target))
            _refuse_unknown_format(target)
            free = {
                device.type if device.index is None else device.index: size for device, size in placement.free().items()
            }
            options |= {"device_map": "auto", "max_memory": free, "trust_remote_code": trusted}
            model, info = auto.from_pretrained(folder, **options)
        else:
            family = _model_class(target, config, trusted=trusted)
            model, info = family.from_pretrained(None, state_dict=_deferred_weights(target, config), **options)
        if hasattr(model, "ct_decompress_hook"):  # it would fire only on the outer model, which is never called
            model.hf_quantizer.compressor.decompress_model(model)
    _refuse_partial_load(target, info)
    _round_inputs(model)
    return model.eval().requires_grad_(False)
