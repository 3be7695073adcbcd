"""Rows of CSV, TSV and Parquet files, as records."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.text import Json, parse_json
from eaglekit.prompts.shapes import PROMPT_KEYS

Records = Iterator[tuple[str, Any]]  # each with where it stands, for messages

_DELIMITERS = ",\t;|"
_MOST_TITLE_ROWS = 10
_PARQUET_ROWS = 64
# Tables hold these as JSON text. In any other column, text that looks like JSON is only text.
_STRUCTURED = (
    *("turns", "messages", "conversations", "conversation", "history", "tools", "documents", "images"),
    *("chat_template_kwargs", "request", "body", "prompt_token_ids", "input_ids", "token_ids"),
)


def _column(name: str) -> str:
    key = "_".join(name.lower().split())
    return key.removesuffix("s") if key in ("prompts", "questions") else key


def find_delimiter(start: str) -> str | None:
    """The one under which an early row is a header: it names a column that holds prompts."""
    for line in start.split("\n")[:_MOST_TITLE_ROWS]:
        for delimiter in _DELIMITERS:
            if any(_column(cell.strip('" ')) in PROMPT_KEYS for cell in line.split(delimiter)):
                return delimiter
    return None


def has_columns(start: str) -> bool:
    """Whether its first line is split, and not as prose is, whose commas have a space after them."""
    return bool(re.search(r"\t|[,;|]\S", start.strip().partition("\n")[0]))


def with_parsed_cells(row: Json, where: str) -> Json:
    parsed = dict(row)
    for key, cell in row.items():
        if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
            continue
        if key in _STRUCTURED:
            parsed[key] = parse_json(cell, f"The column {key} in {where[0].lower()}{where[1:]}")
        elif key == "response" and '"choices"' in cell:
            with suppress(EaglekitError):
                parsed[key] = parse_json(cell, where)
    return parsed


def _header(rows: Iterable[list[str]], path: Path) -> list[str]:
    for row in islice(rows, _MOST_TITLE_ROWS):
        names = list(map(_column, row))
        if used := [name for name in names if name in PROMPT_KEYS]:
            if len(set(used)) < len(used):
                raise EaglekitError(Code.BAD_FILE, f"{path} has two columns of one name.", "Rename one of them.")
            return names
    raise csv.Error("its header is inside a quoted cell")


def csv_records(lines: Iterable[str], path: Path, delimiter: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), limits.CONFIG_BYTES))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    fix = "Put each cell that holds a quote, a delimiter or a line break in double quotes, and double its own quotes."
    try:
        names = _header(rows, path)
        for row in rows:
            where, cells = f"Line {rows.line_num} of {path}", [cell if cell.strip() else "" for cell in row]
            if any(cells[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if any(cells) and list(map(_column, cells)) != names:  # files that were joined repeat their header
                yield where, with_parsed_cells(dict(zip(names, cells, strict=False)), where)
    except csv.Error as error:
        raise EaglekitError(Code.BAD_FILE, f"Line {rows.line_num} of {path} cannot be read: {error}.", fix) from error


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def parquet_records(file: IO[bytes], path: Path) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=io.DEFAULT_BUFFER_SIZE << 7, pre_buffer=False)
        rows = (row for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            where = f"Row {number} of {path}"
            yield where, with_parsed_cells({_column(key): cell for key, cell in without_nulls(row).items()}, where)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        message = f"{path} is not a whole Parquet file ({type(error).__name__})."
        raise EaglekitError(Code.BAD_FILE, message, "Download or export it again.") from error
