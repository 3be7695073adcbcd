"""The checkpoints under a training run's folder, in the order in which they were saved."""

import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from eaglekit.findings import EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import MISTRAL_FILE, STATE_FILE, Checkpoint, read_weights, weights_entry
from eaglekit.io.local import Folder
from eaglekit.io.source import ModelName, Source, open_source
from eaglekit.io.text import read_object

_DEEPEST = 4  # folders below the run's own
_STATE_FILES = ("training_state.json", "trainer_state.json")  # of speculators, and of transformers' Trainer
_STEP = re.compile(r"(?:steps?|iter|iteration|checkpoint|ckpt)[-_=]?(\d{1,12})", re.IGNORECASE)
_EPOCH = re.compile(r"epoch[-_=]?(\d{1,12})", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?:^|[-_/])(\d{1,12})$")  # speculators' `3` and the original trainer's `state_3`


@dataclass(frozen=True, slots=True)
class FoundDrafter:
    name: ModelName
    run: str | None = None  # the folder that it was found under
    step: int | None = None
    in_memory: Checkpoint | None = field(default=None, compare=False)  # then `name` is no path


def _holds_checkpoint(files: tuple[str, ...]) -> bool:
    """Stored hidden states are safetensors too, but have no config beside them."""
    has_config = "config.json" in files or MISTRAL_FILE in files
    has_weights = any(file.endswith(".safetensors") for file in files)
    return bool(weights_entry(Folder(Path(), files))) or (has_config and has_weights)


def _local_folders(root: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each once. Links such as `checkpoint_best` come last, so that a folder goes by its own name."""
    seen = {root.resolve()}
    pending = [root]
    while pending:
        folder = pending.pop(0)
        name = folder.relative_to(root)
        if folder != root and folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        entries = sorted(folder.glob("[!.]*"))
        files = tuple(entry.name for entry in entries if entry.is_file())
        yield name.as_posix(), files
        if len(name.parts) < _DEEPEST and (folder == root or not _holds_checkpoint(files)):
            pending += [
                entry for entry in entries if entry.is_dir() and not root.resolve().is_relative_to(entry.resolve())
            ]
            pending.sort(key=Path.is_symlink)


def _hub_folders(source: Source) -> Iterator[tuple[str, tuple[str, ...]]]:
    by_folder = defaultdict(list)
    for file in source.files:
        by_folder[posixpath.dirname(file) or "."].append(posixpath.basename(file))
    return ((folder, tuple(files)) for folder, files in by_folder.items())


def _last_number(pattern: re.Pattern[str], folder: str) -> int | None:
    found = pattern.findall(folder)
    return int(found[-1]) if found else None


def _step(source: Source, folder: str, files: tuple[str, ...]) -> int | None:
    for file in set(_STATE_FILES).intersection(files):
        with suppress(EaglekitError):  # the name may still tell
            if step := Fields(read_object(source.fetch(f"{folder}/{file}"))).integer("global_step"):
                return step
    if STATE_FILE in files and not _STEP.search(folder):  # a pickle is slow to open, so only for a renamed folder
        with suppress(EaglekitError):
            return Fields(read_weights(source, [f"{folder}/{STATE_FILE}"]).metadata).integer("global_step")
    return _last_number(_STEP, folder)


def _order(folder: str, step: int | None) -> tuple[float, float, str]:
    """Some trainers count steps anew in each epoch. What has no number, such as `final`, comes last."""
    epoch = _last_number(_EPOCH, folder)
    if epoch is None and not _STEP.search(folder):
        epoch = _last_number(_LAST_NUMBER, folder)
    return math.inf if epoch is None else epoch, math.inf if step is None else step, folder


def checkpoints_under(name: ModelName) -> list[FoundDrafter]:
    """Those in its subfolders. Empty for a file."""
    source, chosen = open_source(name)
    if chosen:
        return []
    folders = _local_folders(source.path) if isinstance(source, Folder) else _hub_folders(source)
    held = {folder: files for folder, files in folders if folder != "." and _holds_checkpoint(files)}
    steps = {folder: _step(source, folder, files) for folder, files in held.items()}
    pinned = f"@{source.revision}" if source.revision else ""
    return [
        FoundDrafter(os.path.join(source.name, folder) + pinned, source.name, steps[folder])
        for folder in sorted(held, key=lambda folder: _order(folder, steps[folder]))
    ]


def _is_a_drafter(name: ModelName) -> bool:
    source, chosen = open_source(name)
    at_top = tuple(file for file in source.files if "/" not in file)
    return bool(chosen) or _holds_checkpoint(at_top) or any(file.endswith(".gguf") for file in at_top)


def drafters_in(name: ModelName) -> list[FoundDrafter]:
    """A training run's checkpoints, or else the name itself. Whatever is wrong with that shows when it is opened."""
    with suppress(EaglekitError):
        if not _is_a_drafter(name):
            return checkpoints_under(name) or [FoundDrafter(name)]
    return [FoundDrafter(name)]


def run_around(name: ModelName) -> str | None:
    """The folder above a checkpoint that is named by its step or epoch, if it holds others."""
    parent, folder = os.path.split(os.path.normpath(name))
    is_numbered = any(pattern.search(folder) for pattern in (_STEP, _EPOCH, _LAST_NUMBER))
    if parent and is_numbered and os.path.isdir(name) and len(drafters_in(parent)) > 1:
        return parent
    return None
