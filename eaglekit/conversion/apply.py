"""Write a plan's files into a folder that the caller will put in place."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from eaglekit.conversion.plan import changed_config
from eaglekit.conversion.work import TargetChanges
from eaglekit.files.checkpoint import MODELOPT_FILE, Checkpoint, read_weights
from eaglekit.files.gguf import write_gguf
from eaglekit.files.safetensors import write_safetensors
from eaglekit.files.source import Source
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json, json_bytes, read_object
from eaglekit.findings import Code, EaglekitError
from eaglekit.target import Target

MANIFEST = "eaglekit-manifest.json"
PAPERS = re.compile(r"(readme|model_?card|licen[cs]e|notice|copying|use_policy)[\w.-]*", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def _write_shards(folder: Path, tensors: Mapping[str, Tensor], most: int | None) -> dict[str, str]:
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in sorted(tensors.items()):
        if most and shards[-1] and sum(held.nbytes for held in shards[-1].values()) + tensor.nbytes > most:
            shards.append({})
        shards[-1][name] = tensor
    if len(shards) == 1:
        return {"model.safetensors": write_safetensors(folder / "model.safetensors", tensors)}
    places: dict[str, str] = {}
    checksums = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        checksums[file] = write_safetensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))
    return checksums


def _stays_home(path: Path) -> bool:
    """An untrusted README may be a link to any file of the user's, which a release must not carry off."""
    home = path.parent.resolve()
    return path.resolve().is_relative_to(home.parent.parent if home.parent.name == "snapshots" else home)


def write_drafter(
    folder: Path, output: Checkpoint, source: Source | None, max_shard_bytes: int | None
) -> dict[str, str]:
    """The checkpoint, with the source's model card and licence files. Gives the checksums of the large files."""
    folder.mkdir()
    checksums = {}
    if gguf := output if output.container == "gguf" else output.gguf:
        checksums["model.gguf"] = write_gguf(folder / "model.gguf", gguf.metadata, gguf.tensors)
    if output.container != "gguf":
        checksums |= _write_shards(folder, output.tensors, max_shard_bytes)
        (folder / "config.json").write_bytes(json_bytes(output.config.values))
    if output.modelopt:
        (folder / MODELOPT_FILE).write_bytes(json_bytes(output.modelopt))
    for file in source.files if source else ():
        if source and PAPERS.fullmatch(file) and _stays_home(source.fetch(file)):
            shutil.copyfile(source.fetch(file), folder / file)
    return checksums


def write_overlay(folder: Path, source: Source, target: Target, changes: TargetChanges) -> None:
    """The target again: changed files are written, and the rest are links to the originals."""
    folder.mkdir()
    weights, index = target.weight_files(), target.weight_index()
    written: dict[str, Json] = {"config.json": changed_config(read_object(source.fetch("config.json")), changes)}
    if quantization := changes.quantization:
        written |= {MODELOPT_FILE: quantization.modelopt} if quantization.modelopt else {}
        if "dynamic" in quantization.config and "quantize_config.json" in source.files:
            side = read_object(source.fetch("quantize_config.json"))
            written["quantize_config.json"] = side | {"dynamic": quantization.config["dynamic"]}
    for file, values in written.items():
        (folder / file).write_bytes(json_bytes(values))
    others = [file for file in source.files if "/" not in file and (file == index or not file.endswith(_WEIGHTS))]
    others += [file for file in source.files if file.startswith("additional_chat_templates/")]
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
