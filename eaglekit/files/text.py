"""Text and JSON files as people save them."""

import codecs
import hashlib
import json
from pathlib import Path
from typing import Any

from eaglekit.files import limits
from eaglekit.findings import Code, EaglekitError

Json = dict[str, Any]

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def refuse_pointer(start: bytes, name: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise EaglekitError(
            Code.BAD_FILE,
            f"{name} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in its repository, or pass the Hub id.",
        )


def read_text(path: Path, limit: int) -> str:
    """The file's text with plain newlines: UTF-8, or UTF-16 or UTF-32 with a byte-order mark."""
    try:
        too_large = path.stat().st_size > limit
        with path.open("rb") as file:
            raw = b"" if too_large else file.read() if path.is_file() else file.read(limit + 1)
    except OSError as error:
        raise EaglekitError(Code.BAD_FILE, f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if too_large or len(raw) > limit:
        raise EaglekitError(Code.BAD_FILE, f"{path} is larger than the limit of {limit >> 20} MiB.", "Check the path.")
    refuse_pointer(raw, path)
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
        line = text.count("\n", 0, text.index("\0")) + 1 if "\0" in text else None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
    if line:
        raise EaglekitError(
            Code.BAD_FILE,
            f"{path} is not UTF-8 text (line {line}), and its encoding cannot be told for certain.",
            "Save it as UTF-8.",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_structure(value: object, name: object) -> None:
    """Refuse nesting past the limit, which would otherwise overflow the stack of whatever walks it."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        if not nested:
            return
    raise too_deep(name)


def too_deep(name: object) -> EaglekitError:
    return EaglekitError(
        Code.BAD_FILE, f"{name} is nested deeper than the limit of {limits.NESTING} levels.", "Check the file's origin."
    )


def parse_json(text: str | bytes, name: object) -> Any:
    """Parse JSON, refusing a key that appears twice with different values."""

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        found: Json = {}
        for key, item in pairs:
            if found.setdefault(key, item) is not item and found[key] != item:
                raise EaglekitError(Code.BAD_FILE, f"{name} has a duplicate entry for {key!r}.", "Keep one of them.")
        return found

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except RecursionError as error:
        raise too_deep(name) from error
    except ValueError as error:
        raise EaglekitError(Code.BAD_FILE, f"{name} is not valid JSON: {error}.", "Repair or replace it.") from error
    check_structure(value, name)
    return value


def read_object(path: Path, limit: int = limits.CONFIG_BYTES) -> Json:
    value = parse_json(read_text(path, limit), path)
    if not isinstance(value, dict):
        raise EaglekitError(Code.BAD_FILE, f"{path} does not hold a JSON object.", "Check that it is the right file.")
    return value


def json_bytes(value: object) -> bytes:
    """Keys keep their order, which GPTQ's `dynamic` table depends on."""
    return (json.dumps(value, indent=2, default=str) + "\n").encode()


def digest(value: object) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
