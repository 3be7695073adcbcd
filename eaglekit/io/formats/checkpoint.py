"""A checkpoint as its files spell it: a config and named tensors, whatever container holds them."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.companions import MaskFile, read_mask_file
from eaglekit.io.formats.gguf import MAGIC, read_gguf
from eaglekit.io.formats.safetensors import read_safetensors
from eaglekit.io.source import Source, open_source, subfolder_remedy
from eaglekit.io.tensors import Tensor
from eaglekit.io.text import Json, read_object, refuse_pointer

Container = Literal["safetensors", "pickle", "training state", "gguf"]

MODELOPT_FILE = "hf_quant_config.json"
MISTRAL_FILE = "params.json"  # in place of config.json
MASK_FILE = "mask_embedding.pt"
MANIFEST = "eaglekit-manifest.json"
CARD_FILE = "README.md"
STATE_FILE = "training_state.pt"  # SpecForge's
_TRAINING_KEY = "draft_state_dict"
_INDEX = ".index.json"
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin", STATE_FILE)
MAP_PICKLES = ("vocab_mapping.pt", "cache.pt")  # where SpecForge and the original trainer leave the token map
MAP_ARRAYS = ("d2t.npy", "t2d.npy")  # and speculators
NEMO_FILE = "eagle_meta.pt"  # and NeMo Automodel, as a list of ids
TOKEN_LIST_FILE = "token_map.pt"  # what `convert` writes for an engine that takes such a list
# These are read from beside the weights.
COMPANION_FILES = ("config.json", MISTRAL_FILE, MASK_FILE, MODELOPT_FILE, *MAP_PICKLES, *MAP_ARRAYS, NEMO_FILE)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    config: Fields
    tensors: Mapping[str, Tensor]
    container: Container = "safetensors"
    metadata: Mapping[str, Any] = field(default_factory=dict)  # GGUF's keys, or what a pickle holds beside weights
    modelopt: Json | None = None  # hf_quant_config.json
    source: Source | None = None  # None for one in memory, or planned but not yet written
    files: tuple[str, ...] = ()
    gguf: "Checkpoint | None" = None  # the copy for llama.cpp, in a folder written for several engines
    token_list: str | None = None  # the path of a file with the ids that it may draft
    mask_file: MaskFile | None = None
    config_file: Path | None = None  # None without one, and for a checkpoint that is not yet written
    label: str = "The converted drafter"  # the name of one without a source
    checksum: str | None = None  # of the weights of one in memory

    @property
    def is_mistrals(self) -> bool:
        return "dim" in self.config and "hidden_size" not in self.config

    @property
    def name(self) -> str:
        return self.source.name if self.source else self.label


def _weight_map(source: Source, index: str) -> dict[str, str]:
    listed = Fields(read_object(source.fetch(index)), f"{source.name}/{index}").section("weight_map")
    if not 0 < len(listed.values) <= limits.TENSORS:
        raise EaglekitError(Code.BAD_FILE, f"{listed.name} must list 1 to {limits.TENSORS} tensors.", "Export again.")
    shards = {name: listed.text(name) or "" for name in listed.values}
    plain = {}
    for shard in sorted(set(shards.values())):
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or re.search(r"[\\:]", shard):
            raise EaglekitError(
                Code.BAD_FILE, f"{listed.name} points outside its folder, to {shard}.", "Do not trust this checkpoint."
            )
        plain[shard] = PurePosixPath(shard).as_posix()
    return {name: plain[shard] for name, shard in shards.items()}


def require_shards(source: Source, shards: Iterable[str]) -> list[str]:
    shards = sorted(set(shards))
    if missing := [shard for shard in shards if shard not in source.files]:
        source.raise_if_unlisted()
        message = f"The index of {source.name} lists a missing shard: {listing(missing)}."
        raise EaglekitError(Code.BAD_FILE, message, "Download or copy every shard.")
    return shards


def weights_entry(source: Source) -> str | None:
    """The file or index that the weights start from. Where a folder holds both, the engines follow the index."""
    names = (name for whole in _WHOLE_FILES for name in (whole + _INDEX, whole))
    return next((name for name in names if name in source.files), None)


def whole_file_beside_index(source: Source) -> str | None:
    """One that transformers would load in place of the index's shards."""
    index = weights_entry(source) or ""
    whole = index.removesuffix(_INDEX)
    if whole == index or whole not in source.files:
        return None
    return whole if set(_weight_map(source, index).values()) != {whole} else None


def rival_files(source: Source) -> list[str]:
    """Other files with the same tensors' names. Without an index of them, engines load every safetensors file."""
    entry = weights_entry(source)
    if not entry or entry == _WHOLE_FILES[0] + _INDEX:
        return []
    others = [file for file in source.files if file.endswith(".safetensors") and "/" not in file and file != entry]
    rivals = []
    for file in others:
        with suppress(EaglekitError):  # what is wrong with the weights themselves is said when they are read
            if read_weights(source, [file]).tensors.keys() & tensor_files(source).keys():
                rivals.append(file)
    return rivals


def weight_files(source: Source) -> list[str]:
    """The files that hold the weights; none for a bare config."""
    if entry := weights_entry(source):
        return require_shards(source, _weight_map(source, entry).values()) if entry.endswith(_INDEX) else [entry]
    top = [file for file in source.files if "/" not in file]
    loose = [file for file in top if file.endswith(".safetensors")]
    for file in loose:
        if (shard := re.search(r"-\d+-of-(\d{1,9})\.", file)) and int(shard[1]) > len(loose):
            source.raise_if_unlisted()
            raise EaglekitError(
                Code.BAD_FILE, f"{source.name} has a missing shard beside {file}.", "Download or copy every shard."
            )
    ggufs = [file for file in top if file.endswith(".gguf")]
    if not loose and len(ggufs) > 1:
        raise EaglekitError(Code.BAD_FILE, f"{source.name} holds several GGUF files.", "Give the path of one.")
    return loose or ggufs


def _read_file(source: Source, file: str) -> tuple[Container, dict[str, Tensor], dict[str, Any]]:
    start = source.read(file, 0, min(source.size(file), 64)).tobytes()
    refuse_pointer(start, f"{source.name}/{file}")
    if start.startswith(MAGIC) or file.endswith(".gguf"):
        return "gguf", *read_gguf(source, file)
    if file.endswith(".safetensors") or start[8:10] == b'{"':
        return "safetensors", *read_safetensors(source, file)
    from eaglekit.io.formats.torch import read_pickle

    tensors, beside = read_pickle(source.fetch(file), (_TRAINING_KEY, "state_dict"))
    return "training state" if beside["key"] == _TRAINING_KEY else "pickle", tensors, beside


def read_weights(source: Source, files: list[str]) -> Checkpoint:
    """The tensors of `files` together, under an empty config."""
    tensors: dict[str, Tensor] = {}
    container: Container = "safetensors"
    metadata: dict[str, Any] = {}
    for file in files:
        container, found, metadata = _read_file(source, file)
        if twice := sorted(found.keys() & tensors.keys()):
            raise EaglekitError(
                Code.BAD_FILE,
                f"{source.name} has a duplicate tensor: {listing(twice)} is in {file} and in another file.",
                "Remove the stale file, or export again into an empty folder.",
            )
        tensors |= found
    return Checkpoint(Fields({}), tensors, container, metadata, source=source, files=tuple(files))


def tensor_files(source: Source) -> dict[str, str]:
    """The file of each tensor that engines would load. With an index, no shard is opened."""
    entry = weights_entry(source)
    if entry and entry.endswith(_INDEX):
        return _weight_map(source, entry)
    return {name: file for file in weight_files(source) for name in read_weights(source, [file]).tensors}


def optional_object(source: Source, file: str) -> Json | None:
    return read_object(source.fetch(file)) if file in source.files else None


def open_checkpoint(name: str | os.PathLike[str], *, config: Path | None = None, download: bool = False) -> Checkpoint:
    """Open a drafter's folder, file or Hub id. Without `download`, remote weights are read by range request."""
    source, chosen = open_source(name)
    files = [chosen] if chosen and not chosen.endswith(".json") else weight_files(source)
    if not files:
        source.raise_if_unlisted()
        fix = "Give the folder with model.safetensors, pytorch_model.bin, training_state.pt or a GGUF file."
        raise EaglekitError(Code.BAD_FILE, f"{source.name} holds no weights.", subfolder_remedy(source) or fix)
    if download:
        for file in files:
            source.fetch(file)
    weights = read_weights(source, files)
    config_file = MISTRAL_FILE if MISTRAL_FILE in source.files and "config.json" not in source.files else "config.json"
    own_config = source.fetch(config_file) if config_file in source.files and not config else None
    config_path = Path(config) if config else own_config
    if not config_path and weights.container not in ("gguf", "training state"):
        raise EaglekitError(
            Code.BAD_FILE, f"{source.name} has no config.json.", "Give the drafter's config with --draft-config FILE."
        )
    companion = not chosen and weights.container != "gguf" and "model.gguf" in source.files
    return Checkpoint(
        Fields(read_object(config_path) if config_path else {}, str(config or f"{source.name}/{config_file}")),
        weights.tensors,
        weights.container,
        weights.metadata,
        optional_object(source, MODELOPT_FILE),
        source,
        weights.files,
        read_weights(source, ["model.gguf"]) if companion else None,
        f"{source.name}/{TOKEN_LIST_FILE}" if TOKEN_LIST_FILE in source.files else None,
        read_mask_file(source.fetch(MASK_FILE)) if MASK_FILE in source.files else None,
        config_path,
    )
