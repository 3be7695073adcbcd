"""CUDA devices that are simulated on the CPU.

The values are computed here, and each storage carries a label that says where it would be. An operation on tensors
with different labels raises, as it would on a GPU. The simulator also counts what a GPU makes costly: kernels, waits
of the host, and the shapes given to attention. It says nothing of speed, or of a GPU's own rounding.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")
_H100 = SimpleNamespace(major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)
_READ_BY_THE_HOST = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}
_ONLY_ALLOCATE = {"empty", "empty_like", "new_empty"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__ior__", "__iand__"}


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for each in value for tensor in _tensors(each)] if isinstance(value, list | tuple) else []


def _storage(tensor):
    """None for what has no memory of its own kind, such as a deferred or a packed weight."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
    return tensor.untyped_storage() if is_plain else None


def _place(tensor):
    return getattr(_storage(tensor), "simulated_device", HOST)


def _named_gpu(value):
    if isinstance(value, torch.device | str) and str(value).startswith("cuda"):
        return torch.device("cuda", torch.device(value).index or 0)
    return None


class SimulatedGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.kernels = Counter()  # by the operation's name; one that CUDA splits into several counts once
        self.waits = Counter()
        self.attention_shapes = Counter()
        self.attention_backends = set()
        self.uploaded = Counter()  # bytes, as "pinned" or "pageable"
        self.used = set()
        self.asked = set()  # for their free memory, which opens a context there

    def free_memory(self, device, size):
        self.asked.add(torch.device(device))
        return size, size

    def _described(self, attribute, tensor):
        place = _place(tensor)
        return {"device": place, "is_cpu": False, "is_cuda": True}.get(attribute) if place != HOST else None

    def _copied(self, source, destination, non_blocking):
        origin = _place(source)
        if origin == HOST and destination != HOST:
            is_pinned = getattr(_storage(source), "is_simulated_pinned", False)
            self.uploaded["pinned" if is_pinned else "pageable"] += source.nbytes
        if (origin == HOST) != (destination == HOST) and not non_blocking:
            self.waits["copy"] += 1

    def _moved(self, tensor, *arguments, **options):
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (_place(arguments[0]), arguments[0].dtype, *arguments[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if _storage(tensor) is None or (device and device.type == "meta"):
            return tensor.to(HOST if _named_gpu(device) else device, dtype)
        destination = _named_gpu(device) or device or _place(tensor)
        self._copied(tensor, destination, non_blocking)
        result = tensor.to(dtype or tensor.dtype, copy=destination != _place(tensor))
        return self._labelled("to", result, destination, given=[tensor])

    def _labelled(self, name, result, place, *, given):
        if place != HOST:
            earlier = {id(_storage(tensor)) for tensor in given}
            made = [each for each in map(_storage, _tensors(result)) if each is not None and id(each) not in earlier]
            for storage in made:
                storage.simulated_device = place
            is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            if (made or is_in_place) and name not in _ONLY_ALLOCATE:
                self.kernels[name] += 1
                self.used.add(place)
        return result

    def _check_indices(self, tensor, indices):
        indices = indices if isinstance(indices, tuple) else (indices,)
        for index in indices:
            if isinstance(index, Tensor) and _place(index) not in (HOST, _place(tensor)):
                raise RuntimeError(f"A tensor on {_place(tensor)} is indexed by one on {_place(index)}")
            if _place(tensor) == HOST:
                continue
            if isinstance(index, list | np.ndarray) or (isinstance(index, Tensor) and _place(index) == HOST):
                self.waits["index from the host"] += 1
            elif isinstance(index, Tensor) and (index.dtype == torch.bool or not index.dim()):
                self.waits["index read by the host"] += 1

    def _common_place(self, name, arguments, given):
        """A number on the host goes with any device."""
        if name == "copy_":
            return _place(arguments[0])
        if name in _INDEXING:
            self._check_indices(*arguments[:2])
            given = _tensors([arguments[0], *arguments[2:]])
        places = {_place(each) for each in given if _storage(each) is not None and (each.dim() or _place(each) != HOST)}
        if len(places) > 1 and name not in ("expand_as", "view_as", "_has_compatible_shallow_copy_type"):
            raise RuntimeError(f"{name} got tensors on {' and '.join(sorted(map(str, places)))}")
        return places.pop() if places else HOST

    def _note(self, name, arguments):
        """An operation on a GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on a GPU cannot become an array")
        is_sized = name in _SIZED_BY_VALUES or (name == "where" and len(arguments) == 1)
        if is_sized or name in _READ_BY_THE_HOST or (name == "repeat_interleave" and _tensors(arguments[1:])):
            self.waits[name] += 1
        if name == "scaled_dot_product_attention":
            self.attention_shapes[tuple(tuple(each.shape) for each in arguments[:2])] += 1
            for backend in ("flash", "mem_efficient", "math", "cudnn"):
                if getattr(torch.backends.cuda, f"{backend}_sdp_enabled")():
                    self.attention_backends.add(backend)

    def __torch_function__(self, function, _types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if name == "__get__":
            described = self._described(getattr(function.__self__, "__name__", ""), arguments[0])
            return function(*arguments) if described is None else described
        if name == "to":
            return self._moved(*arguments, **options)
        if name == "cpu":
            return self._moved(arguments[0], HOST)
        if name == "pin_memory":
            pinned = arguments[0].clone()
            pinned.untyped_storage().is_simulated_pinned = True
            return pinned
        if name == "copy_":
            self._copied(arguments[1], _place(arguments[0]), options.get("non_blocking"))

        given = _tensors([arguments, options])
        place = self._common_place(name, arguments, given)
        if place != HOST:
            self._note(name, arguments)
        if gpu := _named_gpu(options.get("device")):
            place, options["device"] = gpu, HOST
            if name in ("tensor", "as_tensor"):
                self.waits["copy"] += 1
        elif options.get("device") is not None:
            place = HOST
        if name == "histc" and place != HOST:  # only a GPU takes integers for it
            counts = function(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
            return self._labelled(name, counts, place, given=given)
        return self._labelled(name, function(*arguments, **options), place, given=given)


@contextmanager
def simulated_gpus(count=1, *, free_bytes=80 << 30, has_bfloat16=True):
    """`has_bfloat16` is false for a card that only emulates it."""
    gpus = SimulatedGpus()
    stand_ins = {
        "torch.cuda.device_count": lambda: count,
        "torch.cuda.mem_get_info": lambda device: gpus.free_memory(device, free_bytes),
        "torch.cuda.memory_reserved": lambda _: 0,
        "torch.cuda.memory_allocated": lambda _: 0,
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: has_bfloat16 or including_emulation,
        "torch.cuda.get_device_properties": lambda _: _H100,
        "torch.cuda.get_device_capability": lambda _: (_H100.major, _H100.minor),
        "torch.cuda.device": lambda _: ExitStack(),
        "torch.accelerator.synchronize": lambda _: gpus.waits.update(["synchronize"]),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield stack.enter_context(gpus)
