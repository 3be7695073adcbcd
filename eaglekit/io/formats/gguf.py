"""GGUF files. The `gguf` package writes and dequantizes them; its reader needs a whole local file, takes seconds
over a vocabulary and trusts the counts in it, so headers are parsed here."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eaglekit.io import limits
from eaglekit.io.checksums import BLANK_SEAL, Checksum, fill_seal
from eaglekit.io.formats.safetensors import damaged, stored_tensor, stream_tensor
from eaglekit.io.local import truncated
from eaglekit.io.source import Source
from eaglekit.io.tensors import DTYPES, Tensor, map_blocks

MAGIC = b"GGUF"
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16"}
_LONGEST_KEPT = 4096  # longer arrays are the tokenizer's: only their length is kept, as a range


class _Cursor:
    def __init__(self, source: Source, file: str) -> None:
        self.source, self.file = source, file
        self.name, self.size = f"{source.name}/{file}", source.size(file)
        self.data, self.offset = b"", 0

    def take(self, length: int) -> bytes:
        end = self.offset + length
        if end > self.size:
            raise truncated(self.name)
        if end > limits.HEADER_BYTES:
            raise damaged(self.name, f"its header is larger than the limit of {limits.HEADER_BYTES >> 20} MiB")
        if end > len(self.data):
            wanted = min(self.size, max(end, 2 * len(self.data), 1 << 20))
            self.data += self.source.read(self.file, len(self.data), wanted - len(self.data)).tobytes()
        self.offset = end
        return self.data[end - length : end]

    def count(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def value(self, kind: int, *, nested: bool = False) -> Any:
        if kind in _SCALARS:
            (number,) = struct.unpack(f"<{_SCALARS[kind]}", self.take(struct.calcsize(_SCALARS[kind])))
            return float(str(np.float32(number))) if _SCALARS[kind] == "f" else number  # 1e-05, not 9.99999974e-06
        if kind == _STRING:
            return self.take(self.count(8)).decode(errors="replace")
        if kind != _ARRAY or nested:
            raise damaged(self.name, f"it has a value of the unsupported type {kind}")
        item, length = self.count(4), self.count(8)
        if length <= _LONGEST_KEPT:
            return [self.value(item, nested=True) for _ in range(length)]
        if item in _SCALARS:
            self.take(length * struct.calcsize(_SCALARS[item]))
        elif item == _STRING and length <= 4 * limits.TENSORS:
            for _ in range(length):
                self.take(self.count(8))
        else:
            raise damaged(self.name, "it has an array beyond the limits")
        return range(length)


def _tensor(cursor: _Cursor, name: str, offset: int, kind: int, shape: tuple[int, ...]) -> Tensor:
    if kind in _TYPES:
        stored = tensor = stored_tensor(cursor.source, cursor.file, offset=offset, dtype=_TYPES[kind], shape=shape)
    else:
        import gguf

        if kind not in set(gguf.GGMLQuantizationType):
            raise damaged(cursor.name, f"{name} has the unknown type {kind}")
        method = gguf.GGMLQuantizationType(kind)
        block, block_bytes = gguf.GGML_QUANT_SIZES[method]
        if len(shape) != 2 or shape[1] % block:
            raise damaged(cursor.name, f"{name} does not fit its type {method.name}")
        packed = (shape[0], shape[1] // block * block_bytes)
        stored = stored_tensor(cursor.source, cursor.file, offset=offset, dtype="U8", shape=packed)
        tensor = map_blocks(stored, lambda rows: gguf.dequantize(rows, method), "F32", shape)
    if offset + stored.nbytes > cursor.size:
        raise truncated(cursor.name)
    return tensor


def read_gguf(source: Source, file: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, in torch's order of dimensions, and the metadata."""
    cursor = _Cursor(source, file)
    if cursor.take(4) != MAGIC or cursor.count(4) not in (2, 3):
        raise damaged(cursor.name, "it is not a little-endian GGUF file of version 2 or 3")
    tensor_count, key_count = cursor.count(8), cursor.count(8)
    if max(tensor_count, key_count) > limits.TENSORS:
        raise damaged(cursor.name, f"it holds more than the limit of {limits.TENSORS} entries")
    metadata = {cursor.value(_STRING): cursor.value(cursor.count(4)) for _ in range(key_count)}
    entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name, dimensions = cursor.value(_STRING), cursor.count(4)
        shape = tuple(cursor.count(8) for _ in range(min(dimensions, limits.DIMENSIONS)))[::-1]
        if name in entries:
            raise damaged(cursor.name, f"it has a duplicate tensor {name}")
        if not 0 < dimensions <= limits.DIMENSIONS or max(shape) > limits.DIMENSION:
            raise damaged(cursor.name, f"{name} has an impossible shape")
        entries[name] = (shape, cursor.count(4), cursor.count(8))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise damaged(cursor.name, "its alignment is not a positive number")
    base = math.ceil(cursor.offset / alignment) * alignment
    return {
        name: _tensor(cursor, name, base + offset, kind, shape) for name, (shape, kind, offset) in entries.items()
    }, metadata


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Gives the file's checksum, with which it is also sealed. Whole numbers are stored as uint32, and the package
    chooses the type of every other value."""
    import gguf

    kinds = {dtype: gguf.GGMLQuantizationType(kind) for kind, dtype in _TYPES.items()}
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.add_string("eaglekit.checksum", BLANK_SEAL)
    for key, value in sorted(metadata.items()):
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in sorted(tensors.items()):
        writer.add_tensor_info(name, tensor.shape, DTYPES[tensor.dtype], tensor.nbytes, kinds[tensor.dtype])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    checksum = Checksum(path.read_bytes())
    with path.open("ab") as file:

        def align() -> None:
            padding = bytes(-file.tell() % writer.data_alignment)
            file.write(padding)
            checksum.update(padding)

        for name, tensor in sorted(tensors.items()):
            align()
            stream_tensor(file, name, tensor, checksum)
        align()
    fill_seal(path, checksum.hexdigest())
    return checksum.hexdigest()
