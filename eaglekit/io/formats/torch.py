"""The bridge between lazy tensors and torch's, and the only place that unpickles."""

import argparse
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import libc, limits
from eaglekit.io.formats.safetensors import damaged
from eaglekit.io.local import truncated
from eaglekit.io.tensors import BY_NAME, DTYPES, NAMES, Array, Tensor
from eaglekit.io.text import refuse_pointer

_MOST_VALUES = 1_000_000  # items and characters, in all that is stored beside the weights


def _wrap(array: Array, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    kind = getattr(torch, NAMES[dtype])
    if not array.size:
        return torch.empty(shape, dtype=kind, device="cpu")
    aligned = np.require(array, requirements=["C", "W", "A"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(aligned).view(kind).reshape(shape)


def read_torch(tensor: Tensor) -> torch.Tensor:
    """On the CPU, in memory that is given back with the result."""
    return _wrap(tensor.array(), tensor.dtype, tensor.shape)


def to_torch(tensor: Tensor) -> torch.Tensor:
    """On the CPU, unless it is resident: that one is a trainer's own memory, never to be written to. The library maps
    a file rather than reading it, so that rows never used cost no memory."""
    if tensor.resident:
        held: torch.Tensor = tensor.resident()
        return held
    if not tensor.location:
        return read_torch(tensor)
    if tensor.verify:
        tensor.verify()
    path, name = tensor.location
    try:
        with safetensors.safe_open(path, "pt") as file, torch.device("cpu"):
            loaded: torch.Tensor = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise damaged(path, str(error)) from error
    return loaded


def from_torch(value: torch.Tensor) -> Tensor:
    dtype = BY_NAME[str(value.dtype).removeprefix("torch.")]
    rows = torch.atleast_1d(value.detach())

    def read(start: int, stop: int) -> Array:
        block = rows[start:stop].cpu()
        flat = block.reshape(-1).clone(memory_format=torch.contiguous_format)
        return np.reshape(flat.view(torch.uint8).numpy().view(DTYPES[dtype]), block.shape)

    return Tensor(dtype, tuple(value.shape), read)


def unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    refuse_pointer(start, path)
    archive = start.startswith(b"PK")
    if not start or (archive and not zipfile.is_zipfile(path)):
        raise truncated(path)
    # Trainers store their arguments beside the weights, and a namespace only holds attributes. Leaving the block takes
    # it off torch's list, even if the caller had put it there.
    allowed: list[Any] = [] if argparse.Namespace in torch.serialization.get_safe_globals() else [argparse.Namespace]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=archive)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if not needed:
            raise damaged(path, "it is not a pickle of weights only") from error
        raise EaglekitError(
            Code.BAD_FILE,
            f"{path} is a pickle that would run code ({needed[1]}); pickles are loaded weights-only.",
            "Ask its author for safetensors, or export them where you trust the file.",
        ) from error
    except Exception as error:  # torch raises many kinds for a broken archive
        raise damaged(path, f"torch cannot read it ({type(error).__name__})") from error


def _require_plain(path: Path, name: object, value: Any) -> None:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.device.type == "cpu"
    if not (isinstance(name, str) and dense and str(value.dtype).removeprefix("torch.") in BY_NAME):
        raise damaged(path, f"its entry {name!r:.80} is not a plain tensor")
    if value.nbytes > value.untyped_storage().nbytes():
        raise damaged(path, f"{name} is larger than its storage")


def plain_vector(path: Path, key: str, value: Any) -> Tensor:
    _require_plain(path, key, value)
    return from_torch(value.reshape(-1))


def _plain_entries(stored: dict[Any, Any]) -> dict[Any, Any]:
    """What JSON could not hold, such as an optimizer's state, is replaced by its type. So is what passes the limits:
    a pickle's lists can contain themselves, or each other many times over."""
    entries, count = {}, 0
    for name, value in stored.items():
        entries[name], level = type(value), [value]
        for _ in range(limits.NESTING):
            if not all(isinstance(each, str | int | float | list | tuple | dict | None) for each in level):
                break
            count += sum(len(each) for each in level if isinstance(each, Collection))
            if count > _MOST_VALUES:
                break
            nested = [each.items() if isinstance(each, dict) else each for each in level if not isinstance(each, str)]
            level = [child for each in nested if isinstance(each, Collection) for child in each]
            if not level:
                entries[name] = value
                break
    return entries


def _unchanged_mappings(path: Path) -> list[range]:
    """torch swaps the bytes of another machine's file where they are mapped."""
    if not (ranges := libc.mapped_ranges(path) if zipfile.is_zipfile(path) else []):
        return []
    with zipfile.ZipFile(path) as archive:
        orders = {archive.open(name).read(8) for name in archive.namelist() if name.endswith("/byteorder")}
    return ranges if (orders or {b"little"}) == {sys.byteorder.encode()} else []


def _from_mapped(value: torch.Tensor, mappings: Sequence[range]) -> Tensor:
    """What has been read would otherwise count as the process's memory for the rest of the run."""
    tensor, first = from_torch(value), value.data_ptr()
    is_mapped = any(first in each and first + value.nbytes <= each.stop for each in mappings)
    if not (is_mapped and value.is_contiguous() and value.numel()):
        return tensor
    row_bytes = value.nbytes // tensor.rows

    def read(start: int, stop: int) -> Array:
        block = tensor.read(start, stop)
        libc.drop_pages(first + start * row_bytes, first + start * row_bytes + block.nbytes)
        return block

    return replace(tensor, read=read)


def read_pickle(path: Path, keys: tuple[str, ...]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, at the top or under the first of `keys` present, and the plain values stored beside them."""
    stored = unpickle(path)
    key = next((key for key in keys if key in stored), None) if isinstance(stored, dict) else None
    state = stored[key] if key else stored
    if not isinstance(state, dict) or len(state) > limits.TENSORS:
        raise damaged(path, f"it does not hold a dictionary of at most {limits.TENSORS} tensors")
    for name, value in state.items():
        _require_plain(path, name, value)
    beside = _plain_entries({name: value for name, value in stored.items() if name != key}) if key else {}
    mappings = _unchanged_mappings(path)
    return {name: _from_mapped(value, mappings) for name, value in state.items()}, {**beside, "key": key}
