"""Read a prompt set from a file, a Hub dataset or the package."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from eaglekit.files import limits
from eaglekit.files.text import parse_json, read_text
from eaglekit.findings import Code, EaglekitError
from eaglekit.prompts.conversation import Conversation, to_conversation
from eaglekit.recipe.options import Prompts

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
DATASET_PREFIX = "hf:"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LIST_KEYS = ("prompts", "data", "questions")

Records = Iterator[tuple[str, Any]]  # each with where it stands, for messages


def _lines(text: str, path: Path) -> Records:
    """Only newlines end a line: JSON strings may hold the other separators that `splitlines` knows."""
    for number, raw in enumerate(text.split("\n"), 1):
        if line := raw.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
            yield f"Line {number} of {path}", line


def _entries(document: Any) -> list[Any]:
    """The records of a file that holds one JSON value."""
    if isinstance(document, dict):
        document = next((document[key] for key in _LIST_KEYS if key in document), [document])
    if not isinstance(document, list):
        return [document]
    is_one_dialogue = document and all(isinstance(item, dict) and "role" in item for item in document)
    return [document] if is_one_dialogue else document


def _json_records(text: str, path: Path) -> Records:
    """One JSON value, or one on each line."""
    try:
        document = parse_json(text, path)
    except EaglekitError as error:
        cause = error.__cause__
        if not (isinstance(cause, json.JSONDecodeError) and cause.msg == "Extra data"):
            raise
        yield from ((where, parse_json(line, where)) for where, line in _lines(text, path))
    else:
        yield from ((f"Entry {number} of {path}", entry) for number, entry in enumerate(_entries(document), 1))


def _is_json_under_another_name(text: str, path: Path) -> bool:
    """A pipe has no suffix, and JSON that is named .txt must not be measured as if it were the prompts' text."""
    if text.startswith("[") or (text.startswith("{") and not text.startswith('{"')):
        with suppress(EaglekitError):
            return bool(list(_json_records(text, path))) or text.endswith("]")
    return text.startswith('{"')


def _file_records(path: Path) -> Records:
    if not path.exists():
        fix = f"Give a file, or a Hub dataset as {DATASET_PREFIX}OWNER/NAME."
        raise EaglekitError(Code.BAD_FILE, f"The prompt file {path} does not exist.", fix)
    text = read_text(path, limits.DATA_BYTES)
    if not text.strip():
        return iter(())
    if path.suffix.lower() in _JSON_SUFFIXES or _is_json_under_another_name(text.strip(), path):
        return _json_records(text, path)
    return _lines(text, path)


def _dataset_records(name: str) -> Records:
    try:
        import datasets
    except ImportError as error:
        fix = "Install eaglekit with its `datasets` extra."
        raise EaglekitError(Code.BAD_OPTION, "Hub datasets need the datasets package.", fix) from error
    located, *rest = name.removeprefix(DATASET_PREFIX).split(":")
    repository, _, revision = located.partition("@")
    config, split = (None, None, *rest)[-2:]
    try:
        splits = datasets.load_dataset(repository, config, revision=revision or None, streaming=True)
        split = split or ("train" if "train" in splits else next(iter(splits)))
        yield from ((f"Row {number} of {name}", row) for number, row in enumerate(splits[split], 1))
    except Exception as error:  # datasets raises many kinds, whose text can hold signed addresses
        message = f"Could not read the dataset {name} ({type(error).__name__})."
        raise EaglekitError(Code.HUB, message, "Check hf:DATASET[:CONFIG][:SPLIT], and your access.") from error


def prompt_file(options: Prompts) -> Path | None:
    """The local file that the options name."""
    if options.file is None or str(options.file).startswith(DATASET_PREFIX):
        return None
    return Path(options.file)


def read_prompts(options: Prompts) -> list[Conversation]:
    path = BUILT_IN if options.file is None else prompt_file(options)
    if path:
        records, image_folder = _file_records(path), path.parent
    else:
        records, image_folder = _dataset_records(str(options.file)), Path()
    conversations = [
        to_conversation(record, index=index, where=where, folder=image_folder, all_turns=options.all_turns)
        for index, (where, record) in enumerate(islice(records, options.limit))
    ]
    if not conversations:
        raise EaglekitError(Code.BAD_FILE, f"{options.file} holds no prompts.", "Give a file with at least one.")
    return conversations
