"""A drafter that a trainer holds in memory, as the checkpoint that saving it would give. Nothing here is collective."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.formats.torch import from_torch
from eaglekit.io.tensors import BY_NAME, Tensor
from eaglekit.io.text import Json, digest, parse_json

InMemory = nn.Module | Mapping[str, torch.Tensor]

_WRAPPERS = ("module", "_orig_mod")  # of DDP and DeepSpeed, and of torch.compile
_WRAPPER_NAMES = re.compile(r"^((module|_orig_mod)\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_SHARD_MARKS = ("ds_id", "_fsdp_flattened", "_is_flat_param")  # on the parameters of ZeRO-3 and of the first FSDP
_BLOCK_VALUES = 1 << 22


def _refusal(message: str, fix: str = "Give a module, or its state_dict().") -> EaglekitError:
    return EaglekitError(Code.BAD_OPTION, message, fix)


def _sharded(name: str) -> EaglekitError:
    fix = "Gather the whole state dict on every rank, as by accelerator.get_state_dict(model), and give that."
    return _refusal(f"The drafter is sharded: this process has only a part of {name}.", fix)


def _unwrapped(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    return next((_unwrapped(children[name]) for name in _WRAPPERS if name in children), module)


def _state_of(module: nn.Module) -> Mapping[str, Any]:
    """FSDP's own `state_dict` would wait for the other ranks."""
    for name, parameter in module.named_parameters():
        if any(getattr(parameter, mark, False) is not False for mark in _SHARD_MARKS):
            raise _sharded(name)
    if any(hasattr(each, "_fsdp_wrapped_module") for each in module.modules()):
        raise _sharded("its weights")
    return module.state_dict()


def _whole(name: object, value: Any) -> torch.Tensor:
    """Without its gradient, and in the caller's own memory."""
    if not (isinstance(name, str) and isinstance(value, torch.Tensor)):
        raise _refusal(f"The entry {name!r:.80} of the state dict is not a tensor with a name.")
    if hasattr(value, "local_shards") or hasattr(value, "ds_id") or "_flat_param" in name:
        raise _sharded(name)
    if hasattr(value, "device_mesh"):
        spread = [each for axis, each in enumerate(value.placements) if value.device_mesh.size(axis) > 1]  # type: ignore[attr-defined]
        if not all(placement.is_replicate() for placement in spread):
            raise _sharded(name)
        value = value.detach().to_local()  # type: ignore[attr-defined]
    if value.is_meta or nn.parameter.is_lazy(value):
        raise _refusal(f"{name} holds no values.", "Load the weights first, or call from the rank that has them.")
    tensor: torch.Tensor = value.detach()
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or str(tensor.dtype).removeprefix("torch.") not in BY_NAME:
        raise _refusal(f"{name} is not a plain, dense tensor.", "Give the weights as they would be saved.")
    return tensor


def _plain(value: object) -> object:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if hasattr(value, "to_json_string"):  # transformers' configs: what `save_pretrained` writes
        return json.loads(value.to_json_string())
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _config_values(config: object, module: nn.Module | None) -> Json:
    """A copy. Where it names no class, a transformers model is saved with its own."""
    fix = "Pass config=, a dict or a transformers config."
    if config is None:
        raise _refusal("A drafter in memory needs its config.", fix)
    try:
        values = parse_json(json.dumps(config, default=_plain), "The drafter's config")
    except (TypeError, ValueError) as error:
        raise _refusal(f"The drafter's config cannot be written as JSON: {error}.", fix) from error
    if not isinstance(values, dict):
        raise _refusal(f"The drafter's config is a {type(config).__name__}.", fix)
    if hasattr(module, "save_pretrained") and not values.get("architectures"):
        values["architectures"] = [type(module).__name__.removeprefix("FSDP")]
    return values


def _resident(value: torch.Tensor) -> Tensor:
    return replace(from_torch(value), resident=value.detach)


def _checksum(value: torch.Tensor) -> str:
    """From the sums of its bits along rows and columns, so that only those leave the device."""
    bits = torch.atleast_2d(value).flatten(1).view(getattr(torch, f"int{8 * value.itemsize}"))
    checksum = hashlib.sha256(f"{value.dtype} {list(value.shape)}".encode())
    for block in bits.split(max(1, _BLOCK_VALUES // max(1, bits.shape[1]))):
        checksum.update(torch.cat([block.sum(0), block.sum(1)]).cpu().numpy().tobytes())
    return checksum.hexdigest()


def checkpoint_in_memory(drafter: object, config: object, name: str) -> Checkpoint:
    """`config` is a dict or a transformers config. None is the module's own."""
    module = _unwrapped(drafter) if isinstance(drafter, nn.Module) else None
    state = drafter if module is None else _state_of(module)
    if not isinstance(state, Mapping):
        message = f"A {type(drafter).__name__} is not a drafter."
        raise _refusal(message, "Give a folder, a Hub id, a module or a state dict.")
    if not state:
        raise _refusal("The drafter holds no weights.", "Call from the rank that gathered them.")
    values = {}
    for stored_name, value in state.items():
        whole = _whole(stored_name, value)
        values[_WRAPPER_NAMES.sub("", stored_name)] = whole
    if len(values) < len(state):
        raise _refusal("The state dict holds a weight twice, with and without a wrapper's prefix.")
    stated = _config_values(getattr(module, "config", None) if config is None else config, module)
    return Checkpoint(
        Fields(stated, f"{name}'s config"),
        {key: _resident(value) for key, value in values.items()},
        label=name,
        checksum=digest({key: _checksum(value) for key, value in values.items()}),
    )


def device_of(checkpoint: Checkpoint) -> str:
    """The one that holds most of it. Trainers leave token maps and frozen embeddings on the CPU."""
    devices = [tensor.resident().device for tensor in checkpoint.tensors.values() if tensor.resident]
    return str(max(devices, key=devices.count))
