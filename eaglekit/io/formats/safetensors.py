"""Safetensors by header and byte range, for reading from the Hub and for streaming. The library needs whole local
files and whole tensors in memory; `torch.py` uses it where those are wanted."""

import json
import math
import os
import re
import struct
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.checksums import Checksum
from eaglekit.io.local import truncated
from eaglekit.io.source import Source
from eaglekit.io.tensors import DTYPES, Array, Tensor, is_finite, raw_bytes
from eaglekit.io.text import parse_json, refuse_pointer

_FLUSH_BYTES = 32 << 20
_BLOCKS_AHEAD = 2
_OTHER_DTYPES = re.compile(r"F4|F6_E\dM\d|F8_E\dM\dFNUZ|C64")  # the format has them too


def damaged(name: object, why: str) -> EaglekitError:
    return EaglekitError(Code.BAD_FILE, f"{name} is damaged: {why}.", "Download, copy or export it again.")


def stored_tensor(source: Source, file: str, *, offset: int, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """The tensor whose bytes lie in `file` from `offset`."""
    row_bytes = math.prod(shape[1:]) * DTYPES[dtype].itemsize

    def read(start: int, stop: int) -> Array:
        data = source.read(file, offset + start * row_bytes, (stop - start) * row_bytes)
        return data.view(DTYPES[dtype]).reshape(stop - start, *shape[1:])

    return Tensor(dtype, shape, read, remote=source.on_disk(file) is None)


def _counts(value: Any, most: int) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item <= most for item in value)


def _entry(name: str, tensor: str, entry: Any) -> tuple[int, int, str, tuple[int, ...]]:
    if not isinstance(entry, dict):
        raise damaged(name, f"the entry for {tensor} is not an object")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape", ""), entry.get("data_offsets", "")
    if isinstance(dtype, str) and _OTHER_DTYPES.fullmatch(dtype):
        message = f"In {name}, {tensor} has the dtype {dtype}, which eaglekit does not cover."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give the unquantized model.")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise damaged(name, f"{tensor} has the unknown dtype {dtype!r:.40}")
    if not _counts(shape, limits.DIMENSION) or len(shape) > limits.DIMENSIONS:
        raise damaged(name, f"{tensor} has an impossible shape")
    if not _counts(offsets, 1 << 63) or len(offsets) != 2:
        raise damaged(name, f"{tensor} has impossible offsets")
    if offsets[1] - offsets[0] != math.prod(shape) * DTYPES[dtype].itemsize:
        raise damaged(name, f"the bytes of {tensor} do not match its shape")
    return offsets[0], offsets[1], dtype, tuple(shape)


def _header(source: Source, file: str, name: str, size: int) -> tuple[dict[str, Any], int]:
    start = source.read(file, 0, min(size, 64)).tobytes()
    refuse_pointer(start, name)
    if size < 10:
        raise truncated(name)
    (length,) = struct.unpack("<Q", start[:8])
    if start[8:9] not in b"{ ":
        raise EaglekitError(Code.BAD_FILE, f"{name} is not a safetensors file.", "Download or export it again.")
    if length > limits.HEADER_BYTES:
        raise damaged(name, f"its header is larger than the limit of {limits.HEADER_BYTES >> 20} MiB")
    if 8 + length > size:
        raise truncated(name)
    raw = source.read(file, 8, length).tobytes()
    if raw.count(b'"data_offsets"') > limits.TENSORS:
        raise damaged(name, f"it holds more than the limit of {limits.TENSORS} tensors")
    header = parse_json(raw, f"The header of {name}")
    if not isinstance(header, dict):
        raise damaged(name, "its header is not an object")
    return header, 8 + length


def read_safetensors(source: Source, file: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The file's tensors and metadata, having checked that the header accounts for every byte."""
    name, size = f"{source.name}/{file}", source.size(file)
    header, base = _header(source, file, name, size)
    metadata = header.pop("__metadata__", None)
    entries = {tensor: _entry(name, tensor, entry) for tensor, entry in sorted(header.items())}
    end = 0
    for tensor, (start, stop, _, _) in sorted(entries.items(), key=lambda item: item[1][:2]):
        if start != end:
            raise damaged(name, f"{tensor} overlaps another tensor or leaves a gap")
        end = stop
    if base + end > size:
        raise truncated(name)
    if base + end < size:
        raise damaged(name, "it has bytes after its last tensor")
    path = source.on_disk(file)
    tensors = {}
    for tensor, (start, _, dtype, shape) in entries.items():
        stored = stored_tensor(source, file, offset=base + start, dtype=dtype, shape=shape)
        tensors[tensor] = replace(stored, location=(path, tensor)) if path else stored
    return tensors, metadata if isinstance(metadata, dict) else {}


def _checked_blocks(name: str, tensor: Tensor, checksum: Checksum) -> Iterator[memoryview]:
    for block in tensor.blocks():
        if not is_finite(block):
            raise EaglekitError(Code.NOT_FINITE, f"{name} holds NaN or infinite values.")
        data = raw_bytes(block)
        checksum.update(data)
        yield data


def _write_back(file: BinaryIO, start: int, length: int) -> None:
    """Starts the disk writing now, so that the final fsync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def stream_tensor(file: BinaryIO, name: str, tensor: Tensor, checksum: Checksum) -> None:
    """Write the tensor's bytes in blocks, refusing NaN and infinity. A second thread writes a large one's, while this
    one reads and checks the next."""
    blocks = _checked_blocks(name, tensor, checksum)
    if tensor.nbytes < _FLUSH_BYTES:
        file.writelines(blocks)
        return
    start, unflushed = file.tell(), 0
    with ThreadPoolExecutor(1) as writer:
        writes: deque[Future[int]] = deque()
        for data in blocks:
            writes.append(writer.submit(file.write, data))
            unflushed += len(data)
            if unflushed >= _FLUSH_BYTES:
                writer.submit(_write_back, file, start, unflushed)
                start, unflushed = start + unflushed, 0
            if len(writes) > _BLOCKS_AHEAD:
                writes.popleft().result()
        for write in writes:
            write.result()


def write_safetensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None, *, mode: int = 0o666
) -> str:
    """Gives the file's checksum. Widest dtypes come first, which aligns every tensor."""
    names = sorted(tensors, key=lambda name: (-DTYPES[tensors[name].dtype].itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    raw = json.dumps(header, separators=(",", ":")).encode()
    raw += b" " * (-len(raw) % 8)
    raw = struct.pack("<Q", len(raw)) + raw
    checksum = Checksum(raw)
    with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
        file.write(raw)
        for name in names:
            stream_tensor(file, name, tensors[name], checksum)
    return checksum.hexdigest()
