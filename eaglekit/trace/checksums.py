"""A trace's tensors are held against their checksums as they are read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.checksums import Checksum
from eaglekit.io.tensors import Array, Tensor, raw_bytes

DAMAGE_FIX = "Copy it again, or record it again."
_SECTION_BYTES = 4 << 20

Check = Callable[[int, Iterable[Array]], None]  # raises unless these blocks are that section of a tensor, undamaged


def damaged_trace(name: object, why: str) -> EaglekitError:
    return EaglekitError(Code.BAD_FILE, f"The trace {name} is damaged: {why}.", DAMAGE_FIX)


def checksum(tensor: Tensor, blocks: Iterable[Array]) -> str:
    """64 bits, which also cover the tensor's dtype and shape."""
    running = Checksum(f"{tensor.dtype}{tensor.shape}".encode())
    for block in blocks:
        running.update(raw_bytes(block))
    return running.hexdigest()[:16]


def section_rows(tensor: Tensor) -> int:
    """Each section of a tensor has a checksum, so that a few rows can be read without the rest."""
    return max(1, _SECTION_BYTES * tensor.rows // max(1, tensor.nbytes))


def _blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Array]:
    step = section_rows(tensor)
    return (tensor.read(low, min(low + step, stop)) for low in range(start, stop, step))


def checksums_of(tensor: Tensor) -> list[str]:
    return [checksum(tensor, [block]) for block in _blocks(tensor, 0, tensor.rows)]


def against(checksums: Sequence[str], tensor: Tensor, *, trace: str, name: str) -> Check:
    def check(section: int, blocks: Iterable[Array]) -> None:
        if list(checksums[section : section + 1]) != [checksum(tensor, blocks)]:
            raise damaged_trace(trace, f"{name} does not match its checksum")

    return check


def checked(tensor: Tensor, check: Check, rows: int) -> Tensor:
    """The same tensor, which raises instead of giving damaged values. Each section of so many rows is checked once."""
    sound: set[int] = set()

    def unchecked(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for section in range(start // rows, -(-stop // rows)):
            if section not in sound:
                yield section, section * rows, min((section + 1) * rows, tensor.rows)
                sound.add(section)

    def read(start: int, stop: int) -> Array:
        block = tensor.read(start, stop)
        for section, low, high in unchecked(start, stop):
            is_at_hand = start <= low and high <= stop
            check(section, [block[low - start : high - start]] if is_at_hand else _blocks(tensor, low, high))
        return block

    def verify() -> None:
        for section, low, high in unchecked(0, tensor.rows):
            check(section, _blocks(tensor, low, high))

    return replace(tensor, read=read, verify=verify)
