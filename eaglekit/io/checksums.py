"""Checksums that tell whether a file is still as eaglekit wrote it. They catch accidents, not forgery.

A *seal* is a file's own checksum, held inside it and computed with its digits set to zero. It lies at the end of a
text, and in the header of a binary file. A word after it says what kind of file that is.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128 as Checksum

__all__ = ["BLANK_SEAL", "Checksum", "blank_seal", "file_checksum", "fill_seal", "sealed", "sealed_kind"]

_LABEL = "eaglekit-checksum:"
_ZEROS = "0" * 32
BLANK_SEAL = _LABEL + _ZEROS
_SEAL = re.compile(rb"eaglekit-checksum:(?P<digits>[0-9a-f]{32})(:(?P<kind>[a-z]+))?")
_BLOCK_BYTES = 1 << 20
_END_BYTES = 128


@dataclass(frozen=True, slots=True)
class _Seal:
    offset: int  # of its digits
    digits: str
    kind: str


def blank_seal(kind: str) -> str:
    return f"{BLANK_SEAL}:{kind}"


def sealed(text: str) -> str:
    """The text with its last blank seal filled in."""
    before, _, after = text.rpartition(BLANK_SEAL)
    return before + _LABEL + Checksum(text.encode()).hexdigest() + after


def _find_seal(file: BinaryIO) -> _Seal | None:
    for start, length in ((max(0, file.seek(0, 2) - _END_BYTES), _END_BYTES), (0, _BLOCK_BYTES)):
        file.seek(start)
        if found := _SEAL.search(file.read(length)):
            return _Seal(start + found.start("digits"), found["digits"].decode(), (found["kind"] or b"").decode())
    return None


def fill_seal(path: Path, checksum: str) -> None:
    with path.open("r+b") as file:
        file.seek(file.read(_BLOCK_BYTES).index(BLANK_SEAL.encode()) + len(_LABEL))
        file.write(checksum.encode())


def file_checksum(path: Path) -> str:
    """Its seal counts as blank."""
    with path.open("rb") as file:
        seal, checksum = _find_seal(file), Checksum()
        file.seek(0)
        if seal:
            checksum.update(file.read(seal.offset) + _ZEROS.encode())
            file.seek(len(_ZEROS), 1)
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()


def sealed_kind(path: Path) -> str | None:
    """What its seal calls it, which may be nothing. None unless it has a seal, and is unchanged."""
    with path.open("rb") as file:
        seal = _find_seal(file)
    return seal.kind if seal and seal.digits == file_checksum(path) else None
