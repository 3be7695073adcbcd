"""Write a plan's files into a folder that the caller will put in place."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from eaglekit.conversion.plan import changed_config
from eaglekit.conversion.work import TargetChanges
from eaglekit.files.checkpoint import MODELOPT_FILE, Checkpoint, read_weights, weight_files
from eaglekit.files.gguf import read_gguf, write_gguf
from eaglekit.files.safetensors import write_safetensors
from eaglekit.files.source import Folder, Source
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json, json_bytes, read_object
from eaglekit.findings import Code, EaglekitError
from eaglekit.layouts.gguf import GGUF_KEY

MANIFEST = "eaglekit-manifest.json"
MANIFEST_VERSION = 1
_PAPERS = re.compile(r"(readme|model_?card|licen[cs]e|notice|copying|use_policy)[\w.-]*", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def is_ours(place: Path) -> bool:
    """Whether replacing it would lose nothing but an earlier output."""
    if place.is_symlink() or not place.is_file():
        return not place.is_symlink() and place.is_dir() and ((place / MANIFEST).is_file() or not any(place.iterdir()))
    try:
        return GGUF_KEY in read_gguf(Folder(place.parent, (place.name,)), place.name)[1]
    except EaglekitError:
        return False


def _write_shards(folder: Path, tensors: Mapping[str, Tensor], most: int | None) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in sorted(tensors.items()):
        if most and shards[-1] and sum(held.nbytes for held in shards[-1].values()) + tensor.nbytes > most:
            shards.append({})
        shards[-1][name] = tensor
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))


def _stays_home(path: Path) -> bool:
    """An untrusted README may be a link to any file of the user's, which a release must not carry off."""
    home = path.parent.resolve()
    return path.resolve().is_relative_to(home.parent.parent if home.parent.name == "snapshots" else home)


def write_drafter(folder: Path, output: Checkpoint, source: Source | None, max_shard_bytes: int | None) -> None:
    """The checkpoint, with the source's model card and licence files."""
    folder.mkdir()
    if gguf := output if output.container == "gguf" else output.gguf:
        write_gguf(folder / "model.gguf", gguf.metadata, gguf.tensors)
    if output.container != "gguf":
        _write_shards(folder, output.tensors, max_shard_bytes)
        (folder / "config.json").write_bytes(json_bytes(output.config.values))
    if output.modelopt:
        (folder / MODELOPT_FILE).write_bytes(json_bytes(output.modelopt))
    for file in source.files if source else ():
        if source and _PAPERS.fullmatch(file) and _stays_home(source.fetch(file)):
            shutil.copyfile(source.fetch(file), folder / file)


def write_overlay(folder: Path, source: Source, changes: TargetChanges) -> None:
    """The target again: changed files are written, and the rest are links to the originals."""
    folder.mkdir()
    weights = weight_files(source)
    written: dict[str, Json] = {"config.json": changed_config(read_object(source.fetch("config.json")), changes)}
    if quantization := changes.quantization:
        written |= {MODELOPT_FILE: quantization.modelopt} if quantization.modelopt else {}
        if "dynamic" in quantization.config and "quantize_config.json" in source.files:
            side = read_object(source.fetch("quantize_config.json"))
            written["quantize_config.json"] = side | {"dynamic": quantization.config["dynamic"]}
    for file, values in written.items():
        (folder / file).write_bytes(json_bytes(values))
    indexes = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
    others = [file for file in source.files if "/" not in file and (file in indexes or not file.endswith(_WEIGHTS))]
    for file in (file for file in (*weights, *others) if file not in (*written, MANIFEST)):
        (folder / file).parent.mkdir(exist_ok=True)
        original = source.fetch(file)
        stored = read_weights(source, [file]) if changes.tensors and file in weights else None
        if not stored or not stored.tensors.keys() & changes.tensors.keys():
            (folder / file).symlink_to(original.resolve())
        elif stored.container == "safetensors":
            write_safetensors(folder / file, {name: changes.tensors.get(name, t) for name, t in stored.tensors.items()})
        else:
            raise EaglekitError(Code.UNSUPPORTED, "Only a safetensors target can be rewritten.", "Export it so first.")
