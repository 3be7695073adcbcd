"""Build a target's model with transformers. Its weights stay in their files until `residency` places them.

A PEFT adapter is never merged, since the weights under it may still be packed.
"""

import math
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io import tensors as lazy
from eaglekit.io.limits import refuse_slow_patterns
from eaglekit.io.quantization.config import not_covered
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.nn.device import Placement
from eaglekit.nn.linear import input_rounding
from eaglekit.target.errors import explained
from eaglekit.target.load.deferred import Deferred, InFile, deferred

_UNSAFE = ("_implementation", "_implementation_internal", "transformers_weights")
_RUNS_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}  # as in the engines
# Language models that transformers runs only inside a multimodal one, with the smallest vision tower that it takes.
_RUNS_INSIDE: dict[str, Any] = {
    "step3p5": {"model_type": "step3p7", "vision_config": {"width": 16, "layers": 1, "heads": 1}}
}
_TOWER = re.compile("vision|projector")
_TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}  # JSON has no words for them

# Tensors that a model may leave unused, and still give the answers that an engine gives.
_HARMLESS = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|_extra_state)$"  # buffers, not weights
    r"|\.([kvq]|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.output_scale$"  # for a quantized cache
    r"|(^|\.)(mtp\w*|v_head|value_head|score)\."  # heads that generation does not use
    r"|(^|\.)(audio_tower|embed_audio)\."  # prompts hold no sound
)


def _prepared(value: Any) -> Any:
    """A config can name kernels on the Hub or another weights file; an untrusted one gets no such say."""
    if isinstance(value, list):
        return [_prepared(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and str(value["__float__"]) in _TAGGED_FLOATS:
        return _TAGGED_FLOATS[value["__float__"]]
    return {key: _prepared(item) for key, item in value.items() if not key.endswith(_UNSAFE)}


def load_config(target: Target, folder: Path, *, trusted: bool) -> Any:
    import transformers

    values = _prepared(dict(target.config.values)) | {"name_or_path": str(folder)}
    if target.quantization and target.quantization.can_be_unpacked:
        target.quantization.refuse_unknown_settings()
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
    stated = target.config.text("model_type") or ""
    if stated == "mimo_v2_flash" and (window := values.pop("sliding_window_size", None)):
        values["sliding_window"] = window  # as in vLLM; transformers would add one
    if outer := _RUNS_INSIDE.get(stated):
        values.pop("auto_map", None)
        values = outer | {"text_config": values, "tie_word_embeddings": target.ties_embeddings}
        stated = values["model_type"]
    has_own_code = "auto_map" in values and stated not in transformers.CONFIG_MAPPING
    with explained(f"transformers cannot read the config of {target.name}", "Check it, or upgrade transformers."):
        if has_own_code and trusted:
            return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)).from_dict(values)
        if (model_type := _RUNS_AS.get(stated, stated)) in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type].from_dict(values | {"model_type": model_type})
    fix = "Pass --trust-remote-code if you trust it." if has_own_code else "Upgrade transformers."
    raise EaglekitError(Code.UNSUPPORTED, f"transformers has no code of its own for a {stated} target.", fix)


def _is_harmless(name: str, target: Target) -> bool:
    layer = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", name)
    mtp_layers = range(target.num_layers, target.num_layers + (target.text.integer("num_nextn_predict_layers") or 0))
    return bool(_HARMLESS.search(name) or (layer and int(layer[1]) in mtp_layers))


def _refuse_partial_load(target: Target, info: dict[str, Any]) -> None:
    if missing := sorted(info["missing_keys"]):
        message = f"The target {target.name} lacks {listing(missing)}, which a {target.family} model has."
        raise EaglekitError(Code.BAD_FILE, message, "Download it again.")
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

    known, seeing = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_only_causal = target.family in known and known[target.family] not in seeing  # as Phi-4-multimodal
    has_tower = (target.multimodal and not is_only_causal) or target.family in _RUNS_INSIDE
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def _model_class(target: Target, config: Any, *, trusted: bool) -> Any:
    if trusted and getattr(config, "auto_map", None):
        return type(empty_model(target, config, trusted=True))
    return _auto_class(target)._model_mapping[type(config)]


def _deferred_weights(target: Target, config: Any) -> dict[str, torch.Tensor]:
    """Engines ignore a stored head where the config ties it to the embedding."""
    tensors = fold_quantized(target.tensors(), target.quantization)
    if getattr(config, "tie_word_embeddings", False) and target.vocab_weight("embedding"):
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("lm_head.weight")}
    weights = {name: deferred(name, tensor, target.quantization) for name, tensor in tensors.items()}
    if target.family in _RUNS_INSIDE:
        stand_ins = unread_weights(empty_model(target, config, trusted=False), torch.nn.Identity())
        weights |= {name: weight for name, weight in stand_ins.items() if _TOWER.search(name)}
    return weights


def _round_inputs(model: Any) -> None:
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, Deferred) and isinstance(source := weight.origin, InFile):
            name = source.name.removesuffix(".weight")
            if rounding := input_rounding(name, source.stored, source.quantization):
                module.register_forward_pre_hook(lambda _, args, rounding=rounding: rounding(args[0]))


def _refuse_unknown_format(target: Target) -> None:
    """transformers would load a method that it does not know as if the weights were plain."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    quantization = target.quantization
    if quantization and quantization.method not in AUTO_QUANTIZER_MAPPING:
        raise not_covered(f"the target {target.name}, which is quantized as {quantization.method}")


def unread_weights(empty: Any, kept: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Stand-ins for the weights of an empty model that lie outside one of its parts. They take no memory."""
    inside = {id(weight) for weight in kept.state_dict(keep_vars=True).values()}
    others = {name: weight for name, weight in empty.state_dict(keep_vars=True).items() if id(weight) not in inside}
    return {name: deferred(name, lazy.filled(tuple(weight.shape), "F32", 0), None) for name, weight in others.items()}


def _loading(target: Target) -> AbstractContextManager[None]:
    what = f"transformers cannot load {target.name}, a {target.family} model"
    return explained(what, "Check that its weights match its config.")


def _from_pretrained(family: Any, target: Target, folder: Path | None, *, trusted: bool, **options: Any) -> Any:
    import transformers

    if not trusted:
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers would download code for some layers
    with _loading(target), torch.device("cpu"):
        generation = transformers.GenerationConfig()
        model, info = family.from_pretrained(folder, generation_config=generation, output_loading_info=True, **options)
        if hasattr(model, "ct_decompress_hook"):  # it would fire only on the outer model, which is never called
            model.hf_quantizer.compressor.decompress_model(model)
    _refuse_partial_load(target, info)
    _round_inputs(model)
    return model.eval().requires_grad_(False)


def model_from_weights(
    target: Target, config: Any, weights: Mapping[str, torch.Tensor], placement: Placement, *, trusted: bool = False
) -> Any:
    with _loading(target):
        family = _model_class(target, config, trusted=trusted)
    options = {"state_dict": weights, "config": config, "dtype": placement.dtype}
    return _from_pretrained(family, target, None, trusted=trusted, **options)


def refuse_unless_causal(target: Target, config: Any) -> None:
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or hasattr(config, "canvas_length"):
        why = "its tokens see later ones"
    elif "reference_sliding_attention" in (getattr(text, "layer_types", None) or ()):
        why = "its window spares the prompt, which a whole pass cannot tell from the answer"
    elif hasattr(config, "backbone_hidden_size"):
        why = "it is a drafter, and runs only on its target's cache"
    else:
        return
    message = f"eaglekit cannot run {target.name}, a {target.family} model, as a target: {why}."
    raise EaglekitError(Code.UNSUPPORTED, message, "Give a plain causal language model.")


def load_model(target: Target, folder: Path, *, config: Any, placement: Placement, trusted: bool) -> Any:
    """A method of quantization that eaglekit cannot unpack is left to its own library, which loads all the weights."""
    quantization = target.quantization
    if not quantization or quantization.can_be_unpacked:
        return model_from_weights(target, config, _deferred_weights(target, config), placement, trusted=trusted)
    quantization.refuse_slow_patterns(_module_names(target))
    _refuse_unknown_format(target)
    free = {device.type if device.index is None else device.index: size for device, size in placement.free().items()}
    options = {"config": config, "dtype": placement.dtype, "device_map": "auto", "max_memory": free}
    return _from_pretrained(_auto_class(target), target, folder, trusted=trusted, trust_remote_code=trusted, **options)


def _patterns(config: Any) -> list[str]:
    """The regular expressions that peft will match against the names of the modules."""
    single = [getattr(config, name, None) for name in ("target_modules", "exclude_modules", "layers_pattern")]
    by_module = [key for name in ("rank_pattern", "alpha_pattern") for key in getattr(config, name, None) or ()]
    return [pattern for pattern in (*single, *by_module) if isinstance(pattern, str)]


def apply_adapter(model: Any, target: Target, folder: Path) -> None:
    import peft

    with explained(f"peft cannot apply the adapter {target.name}", "Check that it belongs to its base model."):
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            message = f"{target.name} is an adapter that acts on the prompt, not on the weights alone."
            raise EaglekitError(Code.UNSUPPORTED, message, "Give a LoRA adapter, or a merged model.")
        refuse_slow_patterns(_patterns(config), [name for name, _ in model.named_modules()], target.name)
        if hasattr(config, "megatron_config"):
            config.megatron_config = None  # with it, peft imports whatever module the config names
        config.inference_mode = True
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        weights = peft.load_peft_weights(str(folder), device="cpu")
        loaded = peft.set_peft_model_state_dict(model, _unprefixed(weights), low_cpu_mem_usage=True)
    unfilled = [name for name, weight in model.named_parameters() if weight.is_meta]
    if misfit := listing([*loaded.unexpected_keys, *unfilled]):
        message = f"The tensors of the adapter {target.name} do not fit its config or its base model: {misfit}."
        raise EaglekitError(Code.BAD_FILE, message, "Check base_model_name_or_path in its adapter_config.json.")
    model.eval().requires_grad_(False)


def _unprefixed(weights: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}
