"""Build a head as vLLM does on a GPU."""
# mypy: disable-error-code="import-not-found"

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm.platforms

from tools.head_modules.probe.models import quantization_config
from tools.head_modules.probe.standins import anything, forgive

RENAMER = "apply_vllm_mapper"
vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"

from vllm import config, distributed, triton_utils  # noqa: E402
from vllm.model_executor.layers import fused_moe, linear, quantization, rotary_embedding  # noqa: E402
from vllm.model_executor.model_loader import utils  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

Backend = anything()
_MARK = 777
_rope_sizes: list[Any] = []


def _plain_experts() -> Any:
    return getattr(fused_moe, "UnquantizedFusedMoEMethod", None) or fused_moe.layer.UnquantizedFusedMoEMethod


def plain_method(layer: Any) -> Any:
    if isinstance(layer, linear.LinearBase):
        return linear.UnquantizedLinearMethod()
    return _plain_experts()(layer.moe_config) if hasattr(layer, "moe_config") else None


def follows_overrides(build: Callable[..., Any], rebuild: Callable[[], Any]) -> bool:
    """Whether the head takes its RoPE from the target's config, which alone is overridden, and not from its own."""
    text = build.target.hf_text_config  # type: ignore[attr-defined]
    with mock.patch.object(text, "max_position_embeddings", _MARK):
        _rope_sizes.clear()
        rebuild()
    return _MARK in _rope_sizes


def _note_rope(*arguments: Any, **options: Any) -> Any:
    _rope_sizes.extend((*arguments, *options.values()))
    return anything()


def start(scratch: Path) -> None:
    torch.set_default_dtype(torch.bfloat16)
    registry._run_in_subprocess = lambda inspect: inspect()
    vars(triton_utils.tl)["__getattr__"] = lambda name: getattr(anything(), name)
    with suppress(ImportError):
        vars(importlib.import_module("vllm.utils.import_utils"))["has_tilelang"] = lambda: True
    platform = type(vllm.platforms.current_platform)
    platform.check_and_update_config = lambda *_: None
    platform.get_attn_backend_cls = lambda *_, **__: f"{__name__}.Backend"
    platform.get_device_capability = lambda *_, **__: vllm.platforms.interface.DeviceCapability(9, 0)
    rotary_embedding.get_rope = _note_rope
    experts = sys.modules[_plain_experts().__module__]
    if usual := getattr(experts, "select_unquantized_moe_backend", None):
        choice = usual.__globals__["UnquantizedMoeBackend"].TRITON
        is_pair = "tuple" in str(usual.__annotations__["return"])
        experts.select_unquantized_moe_backend = lambda *_, **__: (choice, anything()) if is_pair else choice  # type: ignore[attr-defined]
    for home in ("vllm.attention.layer", "vllm.model_executor.layers.attention"):
        for name in ("Attention", "MLAAttention"):
            with suppress(ImportError, AttributeError):
                forgive(getattr(importlib.import_module(home), name), "__init__")
    with config.set_current_vllm_config(config.VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)


def _class_on_a_gpu(model: Any, file: str) -> Any:
    """Some families have a package for each make of device."""
    registered = registry.ModelRegistry.models[model.architecture]
    with suppress(ModuleNotFoundError, AttributeError):
        if importlib.util.find_spec(module := f"{registered.module_name}.nvidia.{file}"):
            return getattr(importlib.import_module(module), registered.class_name)
    return registered.load_model_cls()


def _left_by_target(whole: Any, target_class: Any) -> tuple[list[Any], dict[str, list[str]]]:
    """What the target's classes do to a quantization config: rename its entries, and tell it the fused modules."""
    mappers: list[Any] = []
    noting = {
        "apply_vllm_mapper": lambda _, mapper: mappers.append(mapper),
        "get_quant_method": lambda _, layer, prefix: plain_method(layer),
    }
    stated = quantization_config("fp8", [])
    whole.quant_config = type("Noting", (quantization.get_quantization_config("fp8"),), noting).from_config(stated)  # type: ignore[attr-defined]
    with suppress(Exception), torch.device("meta"):  # both come before its layers, which may not be built here
        utils.initialize_model(whole, model_class=target_class)
    return mappers, whole.quant_config.packed_modules_mapping


def builder(folder: Path) -> Callable[..., Any]:
    target = config.ModelConfig(model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=256)
    cache = config.CacheConfig(enable_prefix_caching=False)
    whole = config.VllmConfig(model_config=target, cache_config=cache)
    if target.hf_config.model_type == "deepseek_v4":
        cache.cache_dtype = "fp8"
    whole.speculative_config = config.SpeculativeConfig(
        method="mtp", num_speculative_tokens=1, target_model_config=target, target_parallel_config=whole.parallel_config
    )
    draft = whole.speculative_config.draft_model_config
    if draft.architectures == target.architectures:
        raise LookupError("no class")
    target_class, head_class = _class_on_a_gpu(target, "model"), _class_on_a_gpu(draft, "mtp")
    type(vllm.platforms.current_platform).is_cuda_alike = lambda _: True
    mappers, fused = _left_by_target(whole, target_class)

    def build(names: tuple[str, ...], stated: dict[str, Any] | None, watch: Callable[[Any], Any]) -> Any:
        def read(*_: Any) -> Any:
            return name and watch(quantization.get_quantization_config(name)).from_config(copy.deepcopy(stated))

        names = (*(f"{target.hf_config.model_type}_{name}" for name in names), *names)  # a family may have its own
        name = next((name for name in names if name in quantization.QUANTIZATION_METHODS), None)
        for each in (target, draft):
            each.quantization = name
            each.hf_config.quantization_config = {"scale_fmt": "ue8m0"} | copy.deepcopy(stated or {})
        config.VllmConfig._get_quantization_config = staticmethod(read)
        whole.compilation_config.static_forward_context.clear()
        whole.quant_config = read()
        if name:  # the head gets the config as the target has left it
            for mapper in mappers:
                whole.quant_config.apply_vllm_mapper(mapper)
            whole.quant_config.packed_modules_mapping = dict(fused)
        return utils.initialize_model(whole, model_class=head_class, model_config=draft)

    build.target = target  # type: ignore[attr-defined]
    return build
