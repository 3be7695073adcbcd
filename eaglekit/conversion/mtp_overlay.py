"""Write the overlay that repairs an MTP head."""

from pathlib import Path

from eaglekit.conversion.mtp import Repair
from eaglekit.conversion.write import link_other_files, write_changed_configs
from eaglekit.io.formats.checkpoint import read_weights
from eaglekit.io.formats.safetensors import write_safetensors
from eaglekit.io.text import json_bytes, read_object

_INDEX = "model.safetensors.index.json"


def _write_index(folder: Path, repair: Repair) -> None:
    head, source = repair.head, repair.head.source
    metadata = read_object(source.fetch(_INDEX)).get("metadata") if _INDEX in source.files else None
    if isinstance(metadata, dict) and isinstance(metadata.get("total_size"), int):
        counted = (tensor for name, tensor in head.stored().items() if head.files[name] not in head.unindexed)
        metadata["total_size"] += sum(each.nbytes for each in repair.tensors.values())
        metadata["total_size"] -= sum(each.nbytes for each in counted)
    (folder / _INDEX).write_bytes(json_bytes({"metadata": metadata or {}, "weight_map": repair.files}))


def write_repair(folder: Path, repair: Repair) -> dict[str, str]:
    """Gives the checksums of the large files. Of a model on the Hub only the head's shards are downloaded: the other
    links lead to where `hf download` puts them. Engines load whole files, so one that loses tensors is written anew."""
    head, source, removed, checksums = repair.head, repair.head.source, repair.removed, {}
    folder.mkdir()
    write_changed_configs(folder, source, repair.changes)
    if repair.added:
        checksums[repair.head_file] = write_safetensors(folder / repair.head_file, repair.added)
    if repair.has_new_index:
        _write_index(folder, repair)
    home, cut = source.fetch("config.json").parent.resolve(), {head.files[name] for name in removed}
    for file in sorted(set(repair.files_kept.values())):
        name = repair.placed(file)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if file in head.shards:
            source.fetch(file)
        if file in cut:
            held = read_weights(source, [file]).tensors
            checksums[name] = write_safetensors(folder / name, {key: held[key] for key in held if key not in removed})
        else:
            (folder / name).symlink_to(home / file)
    link_other_files(folder, source, index=head.model.weight_index())
    return checksums
