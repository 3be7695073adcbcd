"""Text and JSON files as people save them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits

Json = dict[str, Any]


def refuse_pointer(start: bytes, name: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise EaglekitError(
            Code.BAD_FILE,
            f"{name} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in its repository, or pass the Hub id.",
        )


def _read_bytes(path: Path, limit: int) -> bytes:
    too_large = EaglekitError(
        Code.BAD_FILE, f"{path} is larger than the limit of {limit >> 20} MiB.", "Check the path."
    )
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            raw = file.read(-1 if path.is_file() else limit + 1)  # a pipe states no size
    except OSError as error:
        raise EaglekitError(Code.BAD_FILE, f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if len(raw) > limit:
        raise too_large
    return raw


def read_text(path: Path, limit: int) -> str:
    """The file's text with plain newlines, from UTF-8, UTF-16 or UTF-32."""
    raw = _read_bytes(path, limit)
    refuse_pointer(raw, path)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise EaglekitError(Code.BAD_FILE, f"{path} is not UTF-8 text (line {line}).", "Save it as UTF-8.") from error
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


class RunningDigest:
    """`digest` of a list, or of a dict in the order of its keys, that comes piece by piece."""

    def __init__(self, brackets: str) -> None:
        self._hash, self._end, self._separator = hashlib.sha256(brackets[0].encode()), brackets[1], ""

    def add(self, piece: list[Any] | dict[Any, Any]) -> None:
        self._hash.update((self._separator + json.dumps(piece, sort_keys=True)[1:-1]).encode())
        self._separator = ", "

    @property
    def value(self) -> str:
        whole = self._hash.copy()
        whole.update(self._end.encode())
        return whole.hexdigest()[:32]


def digest(value: object) -> str:
    """A fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
