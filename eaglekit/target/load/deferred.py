"""Tensors that stand for weights which are still in their files.

transformers renames, stacks and splits a checkpoint's tensors as it loads a model. Given these, it does all that
without reading a byte: each operation is only noted, and is carried out when the weight is needed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from eaglekit.drafters.spec.footprint import HEAD_BLOCK
from eaglekit.io import tensors as lazy
from eaglekit.io.formats.torch import read_torch
from eaglekit.io.quantization.config import Quantization
from eaglekit.io.quantization.folding import unpacked
from eaglekit.io.tensors import NAMES

_aten = torch.ops.aten
_UNCHANGING = (_aten.detach.default, _aten.alias.default, _aten.clone.default)
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)  # a deferred tensor seems contiguous, whatever it comes to


class WeightSource(Protocol):
    def compute(self, device: torch.device) -> Tensor: ...

    def sources(self) -> list["InFile"]: ...

    def entry(self, index: int, device: torch.device) -> Tensor:
        """One along its first dimension, such as an expert. It reads no more than it must."""


@dataclass(frozen=True, slots=True)
class InFile:
    name: str
    stored: lazy.Tensor
    quantization: Quantization | None
    dtype: torch.dtype
    held: dict[str, Tensor] = field(default_factory=dict)  # its packed parts, once they are kept on a device

    @property
    def packed_bytes(self) -> int:
        return sum(part.nbytes for part in self.stored.parts.values())

    def _parts(self, device: torch.device) -> dict[str, Tensor]:
        return self.held or {name: read_torch(part).to(device) for name, part in self.stored.parts.items()}

    def hold_packed(self, device: torch.device) -> None:
        self.held.update(self._parts(device))

    def rows(self, start: int, stop: int, device: torch.device) -> Tensor:
        return read_torch(lazy.from_array(self.stored.read(start, stop))).to(device).to(self.dtype)

    def compute(self, device: torch.device) -> Tensor:
        if self.stored.parts and self.quantization:
            module = self.name.removesuffix(".weight")
            return unpacked(module, self._parts(device), self.quantization, shape=self.stored.shape, dtype=self.dtype)
        return read_torch(self.stored).to(device).to(self.dtype)

    def sources(self) -> list["InFile"]:
        return [self]

    def entry(self, index: int, device: torch.device) -> Tensor:
        return self.compute(device)[index] if self.stored.parts else self.rows(index, index + 1, device)[0]


@dataclass(frozen=True, slots=True)
class _Operation:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], Mapping[str, Any]]
    output: int  # which of the function's

    def compute(self, device: torch.device) -> Tensor:
        args, kwargs = _computed(self.arguments, device)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": device}
        function = _aten.reshape.default if self.function in _VIEWS else self.function
        result: Tensor = tree_leaves(function(*args, **kwargs))[self.output]
        return result

    def sources(self) -> list[InFile]:
        inputs = [each for each in tree_leaves(self.arguments) if isinstance(each, Deferred)]
        return [source for each in inputs for source in each.origin.sources()]

    def entry(self, index: int, device: torch.device) -> Tensor:
        (inputs, *others), _ = self.arguments
        if self.function is _aten.stack.default and not any(others):
            return _computed(inputs[index], device)  # type: ignore[no-any-return]
        if self.function is _aten.cat.default and any(others) and (dimension := others[0] % inputs[0].dim()):
            return torch.cat([each.origin.entry(index, device) for each in inputs], dimension - 1)
        return self.compute(device)[index]


@dataclass(frozen=True, slots=True)
class _Changed:
    """A weight that was changed in place, and so must be kept."""

    value: Tensor

    def compute(self, device: torch.device) -> Tensor:
        return self.value.to(device)

    def sources(self) -> list[InFile]:
        return []

    def entry(self, index: int, device: torch.device) -> Tensor:
        return self.value[index].to(device)


def _computed(values: Any, device: torch.device) -> Any:
    return tree_map_only(Deferred, lambda each: each.origin.compute(device), values)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _embed(matrix: InFile, tokens: Tensor) -> Tensor:
    wanted, places = tokens.unique(return_inverse=True)
    return torch.cat([matrix.rows(token, token + 1, tokens.device) for token in wanted.tolist()])[places]


def _multiply(inputs: Tensor, matrix: InFile) -> Tensor:
    rows, columns = matrix.stored.shape
    step = math.ceil(HEAD_BLOCK / columns)
    blocks = (matrix.rows(start, min(start + step, rows), inputs.device) for start in range(0, rows, step))
    return torch.cat([functional.linear(inputs, block) for block in blocks], dim=-1)


class Deferred(Tensor):
    """Used with a real tensor, it is computed for that one use. An embedding or LM head is read only in parts."""

    origin: WeightSource

    @staticmethod
    def __new__(cls, like: Tensor, origin: WeightSource) -> "Deferred":
        made: Deferred = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"))
        made.origin = origin
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @property
    def by_rows(self) -> InFile | None:
        """Its source, if single rows of it can be read."""
        return self.origin if isinstance(self.origin, InFile) and not self.origin.stored.parts else None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_rows = function in (functional.embedding, functional.linear) and isinstance(args[1], Deferred)
        if takes_rows and (matrix := args[1].by_rows):
            if function is functional.embedding:
                return _embed(matrix, args[0])
            bias = args[2] if len(args) > 2 else None
            return _multiply(args[0], matrix) if bias is None else _multiply(args[0], matrix) + bias
        if function is Tensor.__getitem__ and isinstance(args[1], Tensor) and not args[1].dim():
            return args[0].origin.entry(int(args[1]), args[1].device)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if function in _UNCHANGING:
            return Deferred(first, first.origin)
        if function is _aten._to_copy.default and isinstance(first.origin, InFile):
            dtype = kwargs.get("dtype") or first.dtype
            return Deferred(_like(first).to(dtype), replace(first.origin, dtype=dtype))
        real = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and not isinstance(each, cls)]
        if function._schema.is_mutable and isinstance(first, cls):
            first.origin = _Changed(first.origin.compute(first.device))
        gives_tensors = all("Tensor" in str(result.type) for result in function._schema.returns)
        if real or function._schema.is_mutable or not gives_tensors:
            args, kwargs = _computed((args, kwargs), real[0].device if real else torch.device("cpu"))
            return function(*args, **kwargs)
        like_args, like_kwargs = tree_map_only(cls, _like, (args, kwargs))
        outputs = function(*like_args, **like_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        made = [Deferred(each, _Operation(function, (args, kwargs), i)) for i, each in enumerate(tree_leaves(outputs))]
        return made[0] if isinstance(outputs, Tensor) else type(outputs)(made)


def deferred(name: str, stored: lazy.Tensor, quantization: Quantization | None) -> Tensor:
    """Norms, biases and the like are read at once."""
    if stored.parts and stored.verify:
        stored.verify()  # a format that is not known is refused before anything runs
    if len(stored.shape) < 2:
        return read_torch(stored)
    like = torch.empty(stored.shape, dtype=getattr(torch, NAMES[stored.dtype]), device="meta")
    return Deferred(like, InFile(name, stored, quantization, like.dtype))
