"""The records of a prompt file, read only as far as they are asked for. Its suffix chooses the format."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.text import check_structure, parse_json, refuse_pointer
from eaglekit.prompts.shapes import PROMPT_KEYS
from eaglekit.prompts.tables import Records, csv_records, find_delimiter, has_columns, parquet_records

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_LIST_KEYS = ("prompts", "data", "questions")
_START = 1 << 20  # characters that are looked at before the rest is read
_BOM = "\ufeff"  # files that were joined keep theirs


def _numbered(lines: Iterable[str], path: Path) -> Records:
    for number, raw in enumerate(lines, 1):
        if line := raw.lstrip(_BOM).strip():
            yield f"Line {number} of {path}", line


def _lines(start: str, rest: TextIO) -> Iterator[str]:
    yield from io.StringIO(start + rest.readline(limits.DATA_BYTES))
    yield from iter(partial(rest.readline, limits.DATA_BYTES), "")


def _is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and "role" in entry


def _entries(entries: Iterable[Any], path: Path) -> Records:
    """Those of one JSON list. A list of messages is one dialogue."""
    entries = iter(entries)
    for number, entry in enumerate(entries, 1):
        is_dialogue = number == 1 and _is_message(entry) and not entry.keys() & set(PROMPT_KEYS) - {"text"}
        check_structure(entry, path)
        yield f"Entry {number} of {path}", [entry, *entries] if is_dialogue else entry


def _long_list(start: str, rest: TextIO, path: Path) -> Iterator[Any]:
    blocks = map(str.encode, chain([start], iter(partial(rest.read, _START), "")))
    try:
        yield from ijson.items(
            SimpleNamespace(read=lambda size: next(blocks, b"") if size else b""), "item", use_float=True
        )
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0]
        raise EaglekitError(Code.BAD_FILE, f"{path} is not valid JSON: {reason}", "Repair or replace it.") from error


def _first_line(start: str) -> Any:
    """As JSON; None unless it is a whole value."""
    with suppress(RecursionError, ValueError):
        return json.loads(start.lstrip().partition("\n")[0])
    return None


def _json_records(start: str, rest: TextIO, path: Path) -> Records:
    """One JSON value, or one on each line."""
    is_long = len(start) == _START
    if start.lstrip().startswith("[") and is_long and _first_line(start) is None:
        return _entries(_long_list(start, rest, path), path)
    if is_long:
        start += rest.readline(limits.DATA_BYTES) + rest.read(_START)
    if _first_line(start) is not None and "\n" in start.strip():
        return ((where, parse_json(line, where)) for where, line in _numbered(_lines(start, rest), path))
    document = parse_json(start + rest.read(limits.DATA_BYTES), path)
    if isinstance(document, dict):
        document = next((document[key] for key in _LIST_KEYS if key in document), [document])
    return _entries(document if isinstance(document, list) else [document], path)


def _is_json_under_another_name(start: str) -> bool:
    """A pipe has no suffix, and JSON that is named .txt must not be measured as if it were the prompts' text."""
    first = _first_line(start)
    if isinstance(first, dict) and first.keys() & set(PROMPT_KEYS):
        return True
    with suppress(ijson.JSONError):
        parser = ijson.basic_parse_coro(ijson.sendable_list(), multiple_values=True)
        parser.send(start.replace(_BOM, "").encode())
        if len(start) < _START:
            parser.close()
        return start.lstrip().startswith(("[", "{"))
    return False


def _text_records(text: TextIO, path: Path, suffix: str) -> Records:
    start = text.read(_START)
    if not start.strip() and len(start) < _START:
        return iter(())
    if suffix in _TABLE_SUFFIXES and (delimiter := find_delimiter(start)):
        return csv_records((line.lstrip(_BOM) for line in _lines(start, text)), path, delimiter)
    if suffix in _JSON_SUFFIXES or _is_json_under_another_name(start):
        return _json_records(start, text, path)
    if suffix in _TABLE_SUFFIXES and has_columns(start):
        fix = "Name its column of prompts `prompt` in a header; or name the file .txt, to take each line as a prompt."
        raise EaglekitError(Code.BAD_FILE, f"{path} has several columns, and none is named as the prompts'.", fix)
    return _numbered(_lines(start, text), path)


def file_records(path: Path) -> Records:
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            refuse_pointer(file.peek(64), path)
            if name.endswith(".gz"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            if suffix == ".parquet":
                yield from parquet_records(file, path)
            else:
                yield from _text_records(io.TextIOWrapper(file, json.detect_encoding(file.peek(4))), path, suffix)
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8 text (it holds the byte {error.object[error.start]:#x})."
        raise EaglekitError(Code.BAD_FILE, message, "Save it as UTF-8.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise EaglekitError(Code.BAD_FILE, f"{path} is not a whole gzip file.", "Copy it again.") from error
    except OSError as error:
        raise EaglekitError(
            Code.BAD_FILE, f"Cannot read {path}: {error.strerror or error}.", "Check the path."
        ) from error
