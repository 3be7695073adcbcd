"""Build a head as SGLang does."""
# mypy: disable-error-code="import-not-found"

import builtins
import copy
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tools.head_modules.probe.standins import anything, forgive

RENAMER = "apply_weight_name_mapper"
_HEAD_MODULE = re.compile(r"^(?!sglang\.srt\.models\.)|mtp|nextn|ernie4_eagle")
vars(builtins)["sgl_kernel"] = anything()  # early releases use it even after they have failed to import it
_iter_modules = pkgutil.iter_modules
# Its registry would import every model.
pkgutil.iter_modules = lambda *a, **b: (each for each in _iter_modules(*a, **b) if _HEAD_MODULE.search(each.name))

from sglang.srt import distributed, server_args, utils  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.layers import dp_attention, linear, quantization, rotary_embedding  # noqa: E402
from sglang.srt.layers.quantization import unquant  # noqa: E402
from sglang.srt.model_loader import loader, weight_utils  # noqa: E402

_ARGUMENTS = server_args.ServerArgs(model_path="dummy", device="cpu", disable_shared_experts_fusion=True)


def plain_method(layer: Any) -> Any:
    if isinstance(layer, linear.LinearBase):
        return unquant.UnquantizedLinearMethod()
    return unquant.UnquantizedFusedMoEMethod() if hasattr(layer, "num_experts") else None


def _call(function: Callable[..., Any], **offered: Any) -> Any:
    """With those of the arguments that this release takes."""
    taken = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in taken})


def follows_overrides(*_: Any) -> bool:
    """It gives every override to the head's config or none, as its faults.toml says."""
    return False


def start(scratch: Path) -> None:
    torch.set_default_dtype(torch.bfloat16)
    forgive(rotary_embedding, "get_rope")
    forgive(rotary_embedding, "get_rope_wrapper")
    for module in [module for name, module in sys.modules.items() if name.startswith(quantization.__name__)]:
        if "verify_marlin_supported" in vars(module):
            forgive(module, "verify_marlin_supported")
    with mock.patch.object(utils, "cpu_has_amx_support", lambda: True), suppress(ImportError):  # which it asserts
        importlib.import_module("sglang.srt.layers.attention.hybrid_linear_attn_backend")
    importlib.import_module("sglang.srt.models.registry")
    try:
        from sglang.srt.runtime_context import SpawnRanks, publish

        publish(_ARGUMENTS, role="scheduler", ranks=SpawnRanks(0))
    except ImportError:
        server_args.set_global_server_args_for_scheduler(_ARGUMENTS)
    distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
    distributed.initialize_model_parallel()


def _build_target(folder: Path) -> None:
    """Some add to a table of fused modules that the head's class inherits. That class has imported theirs."""
    config = ModelConfig(str(folder), trust_remote_code=False).hf_config
    modules = [module for name, module in sys.modules.items() if name.startswith("sglang.srt.models.")]
    for target_class in {vars(module).get(config.architectures[0]) for module in modules} - {None}:
        with suppress(Exception), torch.device("meta"):
            target_class(config)  # type: ignore[misc]


def builder(folder: Path) -> Callable[..., Any]:
    draft = _call(
        ModelConfig, model_path=str(folder), trust_remote_code=False, is_draft_model=True, speculative_algorithm="EAGLE"
    )
    head_class = sys.modules["sglang.srt.models.registry"].ModelRegistry.models.get(draft.hf_config.architectures[0])
    if not head_class:
        raise LookupError("no class")
    _call(dp_attention.initialize_dp_attention, server_args=_ARGUMENTS, model_config=draft)
    _build_target(folder)
    is_per_step = "draft_model_idx" in inspect.signature(head_class).parameters
    loading = LoadConfig(draft_model_idx=0) if is_per_step else LoadConfig()

    def build(names: tuple[str, ...], stated: dict[str, Any] | None, watch: Callable[[Any], Any]) -> Any:
        model = copy.deepcopy(draft)
        model.quantization = next((name for name in names if name in quantization.QUANTIZATION_METHODS), None)
        if stated:
            model.hf_config.quantization_config = stated
            weight_utils.get_quantization_config = lambda name: watch(quantization.QUANTIZATION_METHODS[name])
        table = getattr(head_class, "packed_modules_mapping", {})
        offered = {"model_config": model, "load_config": loading}
        with mock.patch.object(head_class, "packed_modules_mapping", dict(table), create=True):
            if "quant_config" in inspect.signature(loader._initialize_model).parameters:  # under Quark it adds to them
                offered["quant_config"] = loader._get_quantization_config(model, loading)
            return loader._initialize_model(**offered)

    return build
