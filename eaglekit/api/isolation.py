"""A call from a training loop: it computes as it would in a process of its own, and leaves that one as it found it."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def _restore_environment(earlier: dict[str, str]) -> None:
    for name in os.environ.keys() - earlier.keys():
        del os.environ[name]
    os.environ.update(earlier.items() - os.environ.items())


def _keep_random_state(stack: ExitStack) -> None:
    """eaglekit has generators of its own, but transformers initialises some modules from the global ones."""
    stack.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy.random"):
        stack.callback(numpy.set_state, numpy.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        gpus = torch.cuda.default_generators  # empty until CUDA is in use, and reading one opens no context
        for generator in (torch.default_generator, *gpus):
            stack.callback(generator.set_state, generator.get_state())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())


@contextmanager
def _exact_float32(torch: Any) -> Iterator[None]:
    """Without TF32. torch has an old switch and new ones, which must agree, and a new one may inherit its value."""
    precisions = {each: each.fp32_precision for each in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)}
    if set(precisions.values()) <= {"none", "ieee"}:
        yield
        return
    try:
        old_switch = torch.get_float32_matmul_precision()
    except RuntimeError:  # only the new ones were set
        old_switch = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_switch)
        for backend, precision in precisions.items():
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def _use_torch_defaults(stack: ExitStack, torch: Any) -> None:
    stack.enter_context(torch.inference_mode(False))  # which also enables gradients, as `diagnose` needs
    stack.enter_context(_exact_float32(torch))
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
        stack.callback(torch.set_autocast_enabled, device, True)
        torch.set_autocast_enabled(device, False)
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    if torch.get_default_device().type != "cpu":
        stack.enter_context(torch.device("cpu"))
    if torch.are_deterministic_algorithms_enabled():  # CUDA would refuse some of the sampler's operations
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
        torch.use_deterministic_algorithms(False)


def _load_models_whole(stack: ExitStack) -> None:
    """Under FSDP, transformers would leave the target empty on later ranks. Under ZeRO-3 it would wait for them."""
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    deepspeed = sys.modules.get("transformers.integrations.deepspeed")
    if deepspeed and deepspeed.is_deepspeed_zero3_enabled():
        stack.callback(deepspeed.set_hf_deepspeed_config, deepspeed._hf_deepspeed_config_weak_ref())
        deepspeed.unset_hf_deepspeed_config()


@contextmanager
def isolated() -> Iterator[None]:
    """It imports nothing: a library that the caller has not imported holds no state of theirs."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        _keep_random_state(stack)
        _load_models_whole(stack)
        if torch := sys.modules.get("torch"):
            _use_torch_defaults(stack, torch)
        yield
