"""Checksums that tell whether a file is still as eaglekit wrote it. They catch accidents, not forgery."""

import re
from pathlib import Path

from xxhash import xxh3_128 as Checksum

__all__ = ["BLANK_SEAL", "Checksum", "file_checksum", "fill_seal", "is_intact", "is_intact_file", "sealed"]

# A seal is a file's own checksum, held inside it. It is computed with its digits set to zero.
_LABEL = "eaglekit-checksum:"
BLANK_SEAL = _LABEL + "0" * 32
_SEAL = re.compile(_LABEL + "([0-9a-f]{32})")
_BLOCK_BYTES = 1 << 20  # a binary file's seal lies in its first block


def sealed(text: str) -> str:
    """The text with its last blank seal filled in."""
    before, _, after = text.rpartition(BLANK_SEAL)
    return before + _LABEL + Checksum(text.encode()).hexdigest() + after


def is_intact(text: str) -> bool | None:
    """Whether the text matches its last seal; None if it has none."""
    seals = list(_SEAL.finditer(text))
    if not seals:
        return None
    blank = text[: seals[-1].start()] + BLANK_SEAL + text[seals[-1].end() :]
    return sealed(blank) == text


def _first_seal(block: bytes) -> re.Match[bytes] | None:
    return re.search(_SEAL.pattern.encode(), block)


def file_checksum(path: Path) -> str:
    """A seal in the first block counts as blank."""
    with path.open("rb") as file:
        block = file.read(_BLOCK_BYTES)
        if seal := _first_seal(block):
            block = block.replace(seal[0], BLANK_SEAL.encode(), 1)
        checksum = Checksum(block)
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum.hexdigest()


def fill_seal(path: Path, checksum: str) -> None:
    with path.open("r+b") as file:
        file.seek(file.read(_BLOCK_BYTES).index(BLANK_SEAL.encode()) + len(_LABEL))
        file.write(checksum.encode())


def is_intact_file(path: Path) -> bool | None:
    """Whether a binary file matches its seal; None if it has none."""
    with path.open("rb") as file:
        seal = _first_seal(file.read(_BLOCK_BYTES))
    return seal[1].decode() == file_checksum(path) if seal else None
