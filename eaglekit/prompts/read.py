"""Read a prompt set from a file, a Hub dataset or the package."""

import json
from collections.abc import Iterable, Iterator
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


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (RecursionError, ValueError):
        return False


def _file_records(path: Path) -> Iterator[tuple[str, Any]]:
    if not path.exists():
        fix = f"Give a file, or a Hub dataset as {DATASET_PREFIX}OWNER/NAME."
        raise EaglekitError(Code.BAD_FILE, f"The prompt file {path} does not exist.", fix)
    text = read_text(path, limits.DATA_BYTES)
    # Only newlines end a line: JSON strings may hold the other separators that `splitlines` knows.
    lines = [(number, line) for number, raw in enumerate(text.split("\n"), 1) if (line := raw.lstrip("\ufeff").strip())]
    by_line = len(lines) > 1 and _is_json(lines[0][1])
    named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if by_line or (lines and lines[0][1].startswith('"') and named):
        yield from ((f"Line {n} of {path}", parse_json(line, f"Line {n} of {path}")) for n, line in lines)
    elif lines and (named or lines[0][1].startswith('{"') or _is_json(text)):
        whole = parse_json(text, path)
        if isinstance(whole, dict):
            whole = next((whole[key] for key in ("prompts", "data", "questions") if key in whole), [whole])
        dialogue = isinstance(whole, list) and all(isinstance(item, dict) and "role" in item for item in whole)
        records = whole if isinstance(whole, list) and not (whole and dialogue) else [whole]
        yield from ((f"Entry {number} of {path}", record) for number, record in enumerate(records, 1))
    else:
        yield from ((f"Line {number} of {path}", line) for number, line in lines)


def _dataset_records(name: str) -> Iterator[tuple[str, Any]]:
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
    local = options.file is not None and not str(options.file).startswith(DATASET_PREFIX)
    return Path(options.file) if options.file is not None and local else None


def read_prompts(options: Prompts) -> list[Conversation]:
    path = prompt_file(options) or BUILT_IN
    remote = options.file is not None and not prompt_file(options)
    records: Iterable[tuple[str, Any]] = _dataset_records(str(options.file)) if remote else _file_records(path)
    conversations = [
        to_conversation(record, index, where, Path() if remote else path.parent, all_turns=options.all_turns)
        for index, (where, record) in enumerate(islice(records, options.limit))
    ]
    if not conversations:
        raise EaglekitError(Code.BAD_FILE, f"{options.file} holds no prompts.", "Give a file with at least one.")
    return conversations
