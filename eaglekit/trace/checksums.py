"""A trace's tensors are held against their checksums as they are read."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.checksums import Checksum
from eaglekit.io.tensors import Array, Tensor, raw_bytes
from eaglekit.migration import damage_by_value

DAMAGE_FIX = "Copy it again, or record it again."


def damaged_trace(path: Path, why: str) -> EaglekitError:
    return EaglekitError(Code.BAD_FILE, f"The trace {path} is damaged: {why}.", DAMAGE_FIX)


def _is_read_by_row(name: str) -> bool:
    """A drafter reads only its own layers, so each has a checksum. Any other tensor has one."""
    return name.endswith(".features")


def _checksum(tensor: Tensor, blocks: Iterable[Array]) -> str:
    checksum = Checksum(f"{tensor.dtype}{tensor.shape}".encode())
    for block in blocks:
        checksum.update(raw_bytes(block))
    return checksum.hexdigest()[:16]


def checksums_of(name: str, tensor: Tensor) -> list[str]:
    if _is_read_by_row(name):
        return [_checksum(tensor, [tensor.read(row, row + 1)]) for row in range(tensor.rows)]
    return [_checksum(tensor, tensor.blocks())]


def checked(tensor: Tensor, checksums: Sequence[str] | None, *, path: Path, name: str) -> Tensor:
    """The same tensor, which raises instead of giving damaged values. Each part is checked once."""
    sound: set[int] = set()

    def check(part: int, blocks: Iterable[Array]) -> None:
        if checksums is None:
            if damage := damage_by_value(blocks, is_hidden_states=_is_read_by_row(name)):
                raise damaged_trace(path, f"{name} {damage}")
        elif list(checksums[part : part + 1]) != [_checksum(tensor, blocks)]:
            raise damaged_trace(path, f"{name} does not match its checksum")
        sound.add(part)

    def check_whole() -> None:
        if not sound:
            check(0, tensor.blocks())

    def read_whole(start: int, stop: int) -> Array:
        check_whole()
        return tensor.read(start, stop)

    def read_rows(start: int, stop: int) -> Array:
        block = tensor.read(start, stop)
        for row, values in enumerate(block, start):
            if row not in sound:
                check(row, [values])
        return block

    if _is_read_by_row(name):
        return replace(tensor, read=read_rows, location=None)
    return replace(tensor, read=read_whole, verify=check_whole)
