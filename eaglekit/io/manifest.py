"""An output folder that people also use. Its manifest says which files are ours, and only those are ever replaced."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.checksums import file_checksum, sealed_kind
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import CARD_FILE, MANIFEST
from eaglekit.io.text import Json, digest, json_bytes, read_object

MANIFEST_VERSION = 1
# A conversion writes these, or an engine would read them in place of what it writes.
_MODEL_FILES = re.compile(
    r"(config|hf_quant_config|quantize_config)\.json|model\.gguf|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)

CARD_OR_LICENCE = re.compile(r"(readme|model_?card|licen[cs]e|notice|copying|use_policy)[\w.-]*", re.IGNORECASE)


def _signature(path: Path) -> str:
    return f"link:{digest(os.readlink(path))}" if path.is_symlink() else file_checksum(path)


def _files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def write_manifest(folder: Path, described: Json, checksums: Mapping[str, str], without: Collection[str] = ()) -> None:
    """List the folder's files. `checksums` holds those that are known, which spares reading them again."""
    names = [name for name in _files_under(folder) if name not in (MANIFEST, *without)]
    files = {name: checksums.get(name) or _signature(folder / name) for name in names}
    values = json.loads(json_bytes({"version": MANIFEST_VERSION, **described, "files": files}))
    (folder / MANIFEST).write_bytes(json_bytes(values | {"checksum": digest(values)}))


def list_again(folder: Path, *, without: Collection[str] = (), changes: Json | None = None) -> None:
    """After files were added or removed, or the model card was extended. What is not listed is the user's."""
    described = read_object(folder / MANIFEST) | (changes or {})
    checksums = described.pop("files") | {CARD_FILE: None}
    del described["checksum"]
    write_manifest(folder, described, checksums, without)


def _manifest(folder: Path) -> Fields | None:
    if not os.path.isfile(folder / MANIFEST):
        return None
    with suppress(EaglekitError):
        manifest = Fields(read_object(folder / MANIFEST), str(folder / MANIFEST))
        manifest.required_size("version")
        manifest.section("files")
        return manifest
    return None


def has_same_manifest(first: Path, second: Path) -> bool:
    manifests = [_manifest(folder) for folder in (first, second)]
    return manifests[0] is not None and manifests[1] is not None and manifests[0].values == manifests[1].values


def _unchanged_files(folder: Path, manifest: Fields) -> set[str]:
    listed = manifest.section("files").values
    # Only names that a walk of the folder gives: an untrusted manifest may name any path.
    unchanged = {name for name in _files_under(folder) if name in listed and listed[name] == _signature(folder / name)}
    sealed = {key: value for key, value in manifest.values.items() if key != "checksum"}
    if manifest.values.get("checksum") == digest(sealed):
        unchanged.add(MANIFEST)
    return unchanged


def _in_the_way(folder: Path, names: list[str]) -> EaglekitError:
    return EaglekitError(
        Code.BAD_OUTPUT,
        f"The output {folder} holds {listing(sorted(names))}, which eaglekit did not write or which changed since.",
        "Move that away, or choose a new path.",
    )


def replaceable_files(folder: Path) -> set[str]:
    """The files that eaglekit wrote and that are unchanged. Refuses a folder where others are in the way."""
    manifest = _manifest(folder)
    if manifest is None or "files" not in manifest:
        if folder.is_dir() and all(
            path.is_file() and sealed_kind(path) in ("report", "measurement") for path in folder.iterdir()
        ):
            return set()  # empty, or left with only the report of a run that failed
        message = f"The output {folder} already exists, and no checksums show that eaglekit wrote it, so it is kept."
        raise EaglekitError(Code.BAD_OUTPUT, message, "Choose a new path, or remove it yourself.")
    if manifest.required_size("version") > MANIFEST_VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"A newer eaglekit wrote {folder}.", "Upgrade eaglekit.")
    ours = _unchanged_files(folder, manifest)
    needed = [name for name in os.listdir(folder) if name == MANIFEST or _MODEL_FILES.fullmatch(name)]
    if blocking := [name for name in needed if name not in ours]:
        raise _in_the_way(folder, blocking)
    return ours


def is_free_name(folder: Path, file: Path) -> bool:
    """Whether a file inside an output folder is safe from this and every later replacement."""
    name = Path(os.path.relpath(file, folder)).as_posix()
    manifest = _manifest(folder)
    listed = manifest.section("files").values if manifest else {}
    return name not in (".", MANIFEST, *listed) and not _MODEL_FILES.fullmatch(name)


def make_way(new: Path, folder: Path, extended: Collection[str]) -> tuple[set[str], list[str]]:
    """Get `new` ready to replace `folder`. Gives the files to replace there, and the user's model card and licence
    files, which stay in place of ours. Of the `extended` ones, `new` holds all the user's text."""
    if not folder.exists():
        return set(), []
    replaced = replaceable_files(folder) | set(extended)
    clashes = [name for name in _files_under(new) if name not in replaced and os.path.lexists(folder / name)]
    if blocking := [name for name in clashes if not CARD_OR_LICENCE.fullmatch(name)]:
        raise _in_the_way(folder, blocking)
    if clashes:
        for name in clashes:
            (new / name).unlink()
        list_again(new, without=extended)
    return replaced, clashes
