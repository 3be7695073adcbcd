"""Read a prompt set from a file, a Hub dataset or the package."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.options import DATASET_PREFIX, Prompts, require
from eaglekit.prompts.conversation import Conversation
from eaglekit.prompts.files import file_records
from eaglekit.prompts.shapes import to_conversation
from eaglekit.prompts.tables import Records, with_parsed_cells, without_nulls

BUILT_IN = Path(__file__).with_name("built_in.jsonl")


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
        for number, row in enumerate(splits[split], 1):
            where = f"Row {number} of {name}"
            yield where, with_parsed_cells(without_nulls(row), where)
    except EaglekitError:
        raise
    except Exception as error:  # datasets raises many kinds, whose text can hold signed addresses
        message = f"Could not read the dataset {name} ({type(error).__name__})."
        raise EaglekitError(Code.HUB, message, "Check hf:DATASET[:CONFIG][:SPLIT], and your access.") from error


def stream_prompts(options: Prompts, *, with_settings: bool = True) -> Iterator[Conversation]:
    """`with_settings` reads each record's own sampling too."""
    require(options.file or not options.is_logged, "--answers logged needs the log, as --prompts FILE.")
    path = BUILT_IN if options.file is None else options.local_file
    if path and not path.exists():
        fix = f"Give a file, or a Hub dataset as {DATASET_PREFIX}OWNER/NAME."
        raise EaglekitError(Code.BAD_FILE, f"The prompt file {path} does not exist.", fix)
    records = file_records(path) if path else _dataset_records(str(options.file))
    image_folder, where = path.parent if path else Path(), None
    for index, (where, record) in enumerate(islice(records, options.limit)):
        yield to_conversation(
            record, index=index, where=where, folder=image_folder, options=options, with_settings=with_settings
        )
    if where is None:
        raise EaglekitError(Code.BAD_FILE, f"{options.file} holds no prompts.", "Give a file with at least one.")


def read_prompts(options: Prompts, *, with_settings: bool = True) -> list[Conversation]:
    return list(stream_prompts(options, with_settings=with_settings))
