"""What a command reads and writes. Each command declares both, and conflicts are refused before any work."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import permutations
from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import manifest
from eaglekit.io.atomic import is_stream, real_path, refuse_unwritable, staged
from eaglekit.io.checksums import sealed_kind
from eaglekit.io.formats.checkpoint import COMPANION_FILES
from eaglekit.io.formats.gguf import MAGIC

Name = str | os.PathLike[str]


class Kind(StrEnum):
    """As a file's seal names it."""

    REPORT = "report"  # of a run that measured nothing
    MEASUREMENT = "measurement"
    REPAIR = "repair"
    TRACE = "trace"
    GGUF = "gguf"
    FOLDER = "folder"

    @property
    def is_report(self) -> bool:
        return self in (Kind.REPORT, Kind.MEASUREMENT)


OVERWRITE_FIX = "Choose a new path, or pass --overwrite to replace it."


@dataclass(frozen=True, slots=True)
class Input:
    path: Path
    is_model: bool = False


@dataclass(frozen=True, slots=True)
class Output:
    path: Path
    kind: Kind
    overwrite: bool = False
    renews: bool = False  # whether eaglekit's own unchanged files in this folder are replaced without `overwrite`
    holds_reports: bool = False  # whether the same command may put its reports in this folder


@dataclass(frozen=True, slots=True)
class Access:
    inputs: tuple[Input, ...] = ()
    outputs: tuple[Output, ...] = ()

    def __add__(self, other: "Access") -> "Access":
        return Access(self.inputs + other.inputs, self.outputs + other.outputs)


def _model_paths(path: Path) -> list[Path]:
    """A model is read through its links, and a single file together with its companions."""
    if os.path.isdir(path):
        return [path, *(entry for entry in path.glob("*") if entry.is_symlink())]
    if os.path.isfile(path):
        return [path, *(path.with_name(name) for name in COMPANION_FILES)]
    return [path]


def input_access(
    *, models: Iterable[Name | None] = (), files: Iterable[Name | None] = (), absent_too: bool = False
) -> Access:
    """A model that is no local path is taken for a Hub id, unless `absent_too`. A file always counts."""
    paths = [Path(os.path.expanduser(name)) for name in models if name]
    local = [path for path in paths if absent_too or os.path.exists(path)]
    inputs = [Input(path, is_model=True) for model in local for path in _model_paths(model)]
    inputs += [Input(Path(name)) for name in files if name]
    return Access(inputs=tuple(inputs))


def output_access(
    path: Name | None, kind: Kind, *, overwrite: bool = False, renews: bool = False, holds_reports: bool = False
) -> Access:
    if path is None:
        return Access()
    return Access(outputs=(Output(Path(path), kind, overwrite, renews, holds_reports),))


def drafter_kind(path: Name) -> Kind:
    return Kind.GGUF if Path(path).suffix == ".gguf" else Kind.FOLDER


def _is_within(inner: Path, outer: Path) -> bool:
    """By identity too: a file system that ignores case, or a second mount, gives one place several names."""
    inner, outer = real_path(inner), real_path(outer)
    if inner.is_relative_to(outer):
        return True
    existing = (place for place in (inner, *inner.parents) if os.path.exists(place))
    return os.path.exists(outer) and any(os.path.samefile(place, outer) for place in existing)


def _is_left_alone(file: Path, output: Output) -> bool:
    """Whether a file inside an output folder is no part of what is written there."""
    return output.kind is Kind.FOLDER and manifest.is_free_name(real_path(output.path), real_path(file))


def _refuse_input_conflict(output: Output, given: Input) -> None:
    inside = _is_within(output.path, given.path)
    contains = _is_within(given.path, output.path)
    if inside or (contains and (given.is_model or not _is_left_alone(given.path, output))):
        raise EaglekitError(
            Code.BAD_OUTPUT,
            f"The output {output.path} is, lies inside or contains the input {given.path}.",
            "Inputs are never modified: choose a place apart from them.",
        )


def _refuse_output_conflict(inner: Output, outer: Output) -> None:
    if not _is_within(inner.path, outer.path):
        return
    if inner.kind.is_report and outer.holds_reports and _is_left_alone(inner.path, outer):
        return
    if _is_within(outer.path, inner.path):
        message = f"Two things would be written to the same output, {inner.path}."
    else:
        message = f"The output {inner.path} lies inside the output {outer.path}."
    raise EaglekitError(Code.BAD_OUTPUT, message, "Give each a place of its own.")


def _refuse_hub_cache(output: Output) -> None:
    for folder in real_path(output.path).parents:
        if folder.name.startswith(("models--", "datasets--")) and (folder / "snapshots").is_dir():
            message = f"The output {output.path} leads into the Hub's cache."
            raise EaglekitError(Code.BAD_OUTPUT, message, "Choose another.")


def refuse_conflicts(access: Access, only: Output | None = None) -> None:
    """Refuse outputs that touch an input, each other or the Hub's cache; with `only`, where that one takes part."""
    outputs = [output for output in access.outputs if not is_stream(output.path)]
    for output in outputs:
        if only in (None, output):
            _refuse_hub_cache(output)
            for given in access.inputs:
                _refuse_input_conflict(output, given)
    for inner, outer in permutations(outputs, 2):
        if only in (None, inner, outer):
            _refuse_output_conflict(inner, outer)


def _stored_kind(path: Path) -> str | None:
    """A GGUF's seal names no kind."""
    kind = sealed_kind(path)
    with path.open("rb") as file:
        return Kind.GGUF if kind == "" and file.read(len(MAGIC)) == MAGIC else kind


def _refuse_loss_of_file(output: Output) -> None:
    path = output.path
    if not path.is_file():
        what = "a folder" if path.is_dir() else "a device or a pipe"
        raise EaglekitError(Code.BAD_OUTPUT, f"{path} is {what}.", "Give the name of a file.")
    if output.overwrite or not path.stat().st_size:
        return
    stored = _stored_kind(path)
    if stored == output.kind or (stored, output.kind) == (Kind.REPORT, Kind.MEASUREMENT):
        return
    if not stored:
        why = "it has no checksum of eaglekit's, or it has changed since"
    elif stored == Kind.MEASUREMENT and output.kind is Kind.REPORT:
        why = "it holds a measurement, and this run has none"
    else:
        why = "it is another kind of output"
    raise EaglekitError(Code.BAD_OUTPUT, f"The output {path} already exists, and is kept: {why}.", OVERWRITE_FIX)


def refuse_loss(output: Output) -> None:
    """The one rule for replacing: without `overwrite`, only what eaglekit wrote and nobody has changed since."""
    path = output.path
    if not os.path.exists(path) or (output.kind.is_report and is_stream(path)):
        return
    if output.kind is not Kind.FOLDER:
        _refuse_loss_of_file(output)
    elif output.overwrite or output.renews:
        manifest.replaceable_files(path)
    else:
        fix = "Choose a new path, or pass --overwrite to replace an earlier output of eaglekit."
        raise EaglekitError(Code.BAD_OUTPUT, f"The output {path} already exists.", fix)


def permit(access: Access, *, only: Output | None = None, dry_run: bool = False) -> None:
    """Raise unless every output, or `only` that one, can be written without harm."""
    refuse_conflicts(access, only)
    for output in [only] if only else access.outputs:
        if dry_run or is_stream(output.path):
            refuse_loss(output)
            continue
        # Whether a place can be written shows only by trying. While another run is writing there, the answer must
        # wait: every writer asks `refuse_loss` again before it replaces anything.
        with suppress(TimeoutError), staged(output.path, timeout=0):
            refuse_unwritable(output.path)
            refuse_loss(output)
