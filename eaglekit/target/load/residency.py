"""Which of a target's weights stay on a device. The rest are read and unpacked each time that their layer runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from eaglekit.io import tensors as lazy
from eaglekit.nn.device import Placement
from eaglekit.nn.linear import PackedLinear
from eaglekit.target.load.deferred import Deferred, deferred

_SHARE_FOR_WEIGHTS = 0.85  # of a device's memory; the rest is for caches and activations
_SHARED_BY_LAYERS = ["cache", "past_key_values", "shared_kv_states"]  # arguments that must not be copied


@dataclass(frozen=True, slots=True)
class _Slot:
    owner: nn.Module
    name: str
    weight: Deferred
    is_projection: bool  # nothing reads it but its own module's multiplication


def _is_projection(path: str, owner: nn.Module) -> bool:
    """Latent attention also reads the weight of kv_b_proj."""
    name = path.removesuffix(".base_layer")
    return type(owner) is nn.Linear and (not name or name.endswith("_proj")) and not name.endswith("kv_b_proj")


class Weights:
    """The deferred weights of one module and of those inside it."""

    def __init__(
        self, module: nn.Module, *, recurse: bool = True, only: Callable[[Deferred], bool] = lambda _: True
    ) -> None:
        self.module = module
        self.device = torch.device("cpu")
        self._users = 0
        self._slots = [
            _Slot(owner, name, weight, _is_projection(path, owner))
            for path, owner in (module.named_modules() if recurse else [("other", module)])
            for name, weight in owner.named_parameters(recurse=False)
            if isinstance(weight, Deferred) and only(weight)
        ]
        self._sources = [source for slot in self._slots for source in slot.weight.origin.sources()]
        self.bytes = sum(slot.weight.numel() * slot.weight.element_size() for slot in self._slots)
        self.packed_bytes = sum(source.packed_bytes for source in self._sources)

    @property
    def is_loaded(self) -> bool:
        return self._users > 0 or not self._slots

    def hold_packed(self) -> None:
        for source in self._sources:
            source.hold_packed(self.device)

    def load(self, *, for_good: bool = False) -> None:
        self._users += 1
        if self._users > 1:
            return
        try:
            for slot in self._slots:
                value = slot.weight.origin.compute(self.device)
                if slot.is_projection and self.device.type == "cpu":
                    bias: Any = slot.owner.bias
                    slot.owner.forward = PackedLinear(value, bias, reorder=for_good).forward
                else:
                    setattr(slot.owner, slot.name, nn.Parameter(value, requires_grad=False))
        except BaseException:  # as when memory runs out
            self.release()
            raise

    def release(self) -> None:
        self._users = max(0, self._users - 1)
        for slot in () if self._users else self._slots:
            slot.owner._parameters[slot.name] = slot.weight  # type: ignore[assignment]
            if slot.is_projection:
                vars(slot.owner).pop("forward", None)

    @contextmanager
    def loaded(self) -> Iterator[None]:
        self.load()
        try:
            yield
        finally:
            self.release()

    def load_on_demand(self) -> None:
        self.module.register_forward_pre_hook(lambda *_: self.load())
        self.module.register_forward_hook(lambda *_: self.release(), always_call=True)


def move_loaded(module: nn.Module, device: torch.device) -> None:
    """`Module.to` would touch the deferred weights too."""
    for owner in module.modules():
        stores: list[dict[str, Any]] = [owner._parameters, owner._buffers]
        for store in stores:
            for name, value in store.items():
                if isinstance(value, Deferred) and store is owner._buffers:
                    store[name] = value.origin.compute(device)
                elif value is not None and not isinstance(value, Deferred):
                    store[name] = value.detach().to(device)


def _sent(values: Any, device: torch.device) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device(values, device, skip_keys=_SHARED_BY_LAYERS)


def _receive_inputs(module: nn.Module, device: torch.device) -> None:
    module.register_forward_pre_hook(lambda _, args, kwargs: _sent((args, kwargs), device), with_kwargs=True)


def _spread(layers: Sequence[Weights], room: Mapping[torch.device, float]) -> None:
    """In order, and in proportion to each device's room. The first device alone takes them if it can."""
    total = sum(layer.bytes for layer in layers)
    sizes = [max(1.0, size) for size in room.values()]
    ends = [total] if total <= sizes[0] else [total * end / sum(sizes) for end in accumulate(sizes)]
    for layer, end in zip(layers, accumulate(layer.bytes for layer in layers), strict=True):
        middle = end - layer.bytes / 2
        layer.device = next((device for device, last in zip(room, ends, strict=False) if middle <= last), layer.device)


def _keep_what_fits(groups: Sequence[Weights], room: float) -> None:
    """Packed weights first: they take little, and reading them again would cost as much as unpacking them."""
    packed = []
    for group in groups:
        if 0 < group.packed_bytes <= room:
            packed.append(group)
            room -= group.packed_bytes
    for group in groups:
        growth = group.bytes - (group.packed_bytes if group in packed else 0)
        if growth <= room:
            room -= growth
            group.load(for_good=True)
        elif group in packed:
            group.hold_packed()


def _room(free: int, reserved: int = 0) -> float:
    return min(_SHARE_FOR_WEIGHTS * free, free - reserved)


def place_weights(
    model: nn.Module,
    layers: Sequence[nn.Module],
    *,
    vocab_modules: Sequence[nn.Module],
    free: Mapping[torch.device, int],
    reserved: int = 0,
    is_read_once: bool,
) -> list[Weights]:
    """Put the weights in their places, and give each layer's. The first device takes all that is outside the layers,
    and leaves the `reserved` bytes free.

    A target that `is_read_once` runs layer by layer over many requests, so it keeps all its layers or none."""
    first = next(iter(free))
    by_layer, by_vocab_module = [Weights(layer) for layer in layers], [Weights(module) for module in vocab_modules]
    apart = {id(inner) for module in (*layers, *vocab_modules) for inner in module.modules()}
    others = [Weights(module, recurse=False) for module in model.modules() if id(module) not in apart]
    room = {device: _room(size) for device, size in free.items()} | {first: _room(free[first], reserved)}
    for group in (*by_layer, *by_vocab_module, *others):
        group.device = first
    for group in others:
        room[first] -= group.bytes
        group.load(for_good=True)

    move_loaded(model, first)
    _spread(by_layer, room | {first: room[first] - sum(group.bytes for group in by_vocab_module)})
    is_spread = any(layer.device != first for layer in by_layer)
    for layer in by_layer if is_spread else ():
        move_loaded(layer.module, layer.device)
        _receive_inputs(layer.module, layer.device)
    if is_spread:
        layers[-1].register_forward_hook(lambda _, __, output: _sent(output, first))

    working = 2 * max(layer.bytes for layer in by_layer)  # a layer, and what unpacking or reordering it takes
    for device, size in room.items():
        own = [layer for layer in by_layer if layer.device == device]
        own_vocab = by_vocab_module if device == first else []
        is_all_kept = sum(group.bytes for group in (*own, *own_vocab)) + working / 2 <= size
        if is_all_kept and not (is_read_once and any(layer.packed_bytes for layer in own)):
            _keep_what_fits([*own_vocab, *own], size)
        else:
            _keep_what_fits(own_vocab if is_read_once else [*own, *own_vocab], (size - working) / (1 + is_read_once))
    for group in (*by_layer, *(group for group in by_vocab_module if group.packed_bytes)):
        if not group.is_loaded:
            group.load_on_demand()
    for group in by_vocab_module:
        if first.type != "cpu" and not group.is_loaded:  # Llama 4 sends its tokens to where the embedding seems to be
            _receive_inputs(group.module, first)
    return by_layer


def room_for_weights(placement: Placement) -> float:
    return _room(placement.free_on(placement.device), placement.reserved)


def place_drafting_layers(text: Any, device: torch.device, room: float) -> None:
    """For the language model that holds a head's layers. Experts that do not fit are read one at a time, as chosen."""
    move_loaded(text, device)
    dense = Weights(text, only=lambda weight: weight.dim() < 3 and weight is not text.get_input_embeddings().weight)
    experts = Weights(text, only=lambda weight: weight.dim() == 3)
    dense.device = experts.device = device
    dense.load(for_good=True)
    if 2 * experts.bytes <= room - dense.bytes:  # they are held twice while they are stacked
        experts.load(for_good=True)
        return
    text.config._experts_implementation = "eager"
    if experts.packed_bytes <= room - dense.bytes:
        experts.hold_packed()


def linear_within(weight: lazy.Tensor, placement: Placement, room: float) -> nn.Module:
    """An output layer. If it does not fit, it is read in blocks at each use."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear._parameters["weight"] = deferred("lm_head.weight", weight, None).to(placement.dtype)  # type: ignore[assignment]
    weights = Weights(linear)
    weights.device = placement.device
    if 2 * weights.bytes <= room:
        weights.load(for_good=True)
    return linear
