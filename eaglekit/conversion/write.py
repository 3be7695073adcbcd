"""Write a plan's files into a folder that the caller will put in place."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from eaglekit.conversion.builder import TargetChanges
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.checkpoint import MANIFEST, MASK_FILE, MODELOPT_FILE, Checkpoint, read_weights
from eaglekit.io.formats.companions import token_list_bytes
from eaglekit.io.formats.gguf import write_gguf
from eaglekit.io.formats.safetensors import write_safetensors
from eaglekit.io.manifest import CARD_OR_LICENCE
from eaglekit.io.source import Source
from eaglekit.io.tensors import Tensor
from eaglekit.io.text import Json, json_bytes, read_object

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def _shards(tensors: Mapping[str, Tensor], most_bytes: int | None) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in sorted(tensors.items()):
        held_bytes = sum(held.nbytes for held in shards[-1].values())
        if most_bytes and shards[-1] and held_bytes + tensor.nbytes > most_bytes:
            shards.append({})
        shards[-1][name] = tensor
    return shards


def _write_shards(folder: Path, tensors: Mapping[str, Tensor], most_bytes: int | None) -> dict[str, str]:
    shards = _shards(tensors, most_bytes)
    if len(shards) == 1:
        return {"model.safetensors": write_safetensors(folder / "model.safetensors", tensors)}
    weight_map: dict[str, str] = {}
    checksums = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        checksums[file] = write_safetensors(folder / file, shard)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))
    return checksums


def _stays_home(path: Path) -> bool:
    """An untrusted README may be a link to any file of the user's, which a release must not carry off."""
    home = path.parent.resolve()
    return path.resolve().is_relative_to(home.parent.parent if home.parent.name == "snapshots" else home)


def _copy_card_and_licence(source: Source, folder: Path) -> None:
    for file in filter(CARD_OR_LICENCE.fullmatch, source.files):
        if _stays_home(source.fetch(file)):
            shutil.copyfile(source.fetch(file), folder / file)


def write_drafter(
    folder: Path, output: Checkpoint, *, source: Source | None, max_shard_bytes: int | None
) -> dict[str, str]:
    """The checkpoint, with the source's model card and licence files. Gives the checksums of the large files."""
    folder.mkdir()
    checksums = {}
    gguf = output if output.container == "gguf" else output.gguf
    if gguf:
        checksums["model.gguf"] = write_gguf(folder / "model.gguf", gguf.metadata, gguf.tensors)
    if output.container != "gguf":
        checksums |= _write_shards(folder, output.tensors, max_shard_bytes)
        (folder / "config.json").write_bytes(json_bytes(output.config.values))
    if output.modelopt:
        (folder / MODELOPT_FILE).write_bytes(json_bytes(output.modelopt))
    if output.mask_file:
        (folder / MASK_FILE).write_bytes(output.mask_file.to_bytes())
    if output.token_list:
        ids = np.flatnonzero(output.tensors["t2d"].array())
        (folder / output.token_list).write_bytes(token_list_bytes(ids))
    if source:
        _copy_card_and_licence(source, folder)
    return checksums


def _changed_configs(source: Source, changes: TargetChanges) -> dict[str, Json]:
    configs = {"config.json": changes.changed_config(read_object(source.fetch("config.json")))}
    quantization = changes.quantization
    if quantization and quantization.modelopt:
        configs[MODELOPT_FILE] = quantization.modelopt
    if quantization and "dynamic" in quantization.config and "quantize_config.json" in source.files:
        side = read_object(source.fetch("quantize_config.json"))
        configs["quantize_config.json"] = side | {"dynamic": quantization.config["dynamic"]}
    return configs


def _files_beside_weights(source: Source, index: str | None) -> list[str]:
    """Other sets of weights are left out."""
    at_top = [file for file in source.files if "/" not in file and (file == index or not file.endswith(_WEIGHTS))]
    templates = [file for file in source.files if file.startswith("additional_chat_templates/")]
    return at_top + templates


def _link(source: Source, file: str, folder: Path) -> None:
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).symlink_to(source.fetch(file).resolve())


def _write_or_link_weights(source: Source, file: str, folder: Path, *, changed: Mapping[str, Tensor]) -> None:
    stored = read_weights(source, [file]) if changed else None
    if not stored or not stored.tensors.keys() & changed.keys():
        _link(source, file, folder)
        return
    if stored.container != "safetensors":
        raise EaglekitError(Code.UNSUPPORTED, "Only a safetensors target can be rewritten.", "Export it so first.")
    (folder / file).parent.mkdir(exist_ok=True)
    write_safetensors(folder / file, {name: changed.get(name, tensor) for name, tensor in stored.tensors.items()})


def write_changed_configs(folder: Path, source: Source, changes: TargetChanges) -> None:
    for file, values in _changed_configs(source, changes).items():
        (folder / file).write_bytes(json_bytes(values))


def link_other_files(folder: Path, source: Source, *, index: str | None) -> None:
    """Those beside the weights that the folder does not hold yet."""
    for file in _files_beside_weights(source, index):
        if file != MANIFEST and not os.path.lexists(folder / file):
            _link(source, file, folder)


def write_overlay(folder: Path, source: Source, *, target: Target, changes: TargetChanges) -> None:
    """The target again: changed files are written, and the rest are links to the originals."""
    folder.mkdir()
    write_changed_configs(folder, source, changes)
    for file in target.weight_files():
        _write_or_link_weights(source, file, folder, changed=changes.tensors)
    link_other_files(folder, source, index=target.weight_index())
