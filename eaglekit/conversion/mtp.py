"""Repair a head's packaging in an overlay of its model: put back what was dropped, and write the ignore list."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from eaglekit.conversion.builder import Refusal, Step, TargetChanges
from eaglekit.conversion.write import link_other_files, write_changed_configs
from eaglekit.drafters.mtp.head import Head, module_of
from eaglekit.engines.mtp.modules import ServedHead
from eaglekit.engines.mtp.reader import knows_ignore_list, misbuilt_modules
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared.quantization import Module, with_ignored
from eaglekit.findings import Code, listing
from eaglekit.io.formats.checkpoint import read_weights, require_shards
from eaglekit.io.formats.safetensors import write_safetensors
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.tensors import BY_NAME, Tensor, cast, map_blocks
from eaglekit.io.text import json_bytes, read_object

_HEAD_FILE = "model-mtp.safetensors"
_INDEX = "model.safetensors.index.json"
# transformers would load a file of the usual name alone, and not the index.
_RENAMED = {"model.safetensors": "model-without-mtp.safetensors"}
_GIVE_THE_SOURCE = "Give the model that it was quantized from: `eaglekit convert UNQUANTIZED --target MODEL ...`."


@dataclass(slots=True)
class Repair:
    head: Head  # as it was given
    changes: TargetChanges = field(default_factory=TargetChanges)
    restored: dict[str, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    @property
    def head_file(self) -> str:
        return f"restored-{_HEAD_FILE}" if _HEAD_FILE in self.head.files.values() else _HEAD_FILE

    @property
    def files(self) -> dict[str, str]:
        """Of each tensor, in the overlay."""
        if not self.restored:
            return dict(self.head.files)
        kept = {name: _RENAMED.get(file, file) for name, file in self.head.files.items()}
        return kept | dict.fromkeys(self.restored, self.head_file)

    @property
    def repaired(self) -> Head:
        return replace(self.head, model=self.changes.changed_target(self.head.model), files=self.files)

    @property
    def needs_download(self) -> bool:
        """Whether some of the overlay's links lead to files that are still only on the Hub."""
        return not all(map(self.head.source.on_disk, set(self.head.files.values())))


def _refuse_unfit(original: Head, head: Head) -> None:
    if original.missing:
        raise Refusal(f"{original.model.name} lacks the head too: {listing(original.missing)}.", _GIVE_THE_SOURCE)
    for size in ("model_type", "num_layers", "hidden_size", "vocab_size"):
        theirs, ours = getattr(original.model, size), getattr(head.model, size)
        if theirs != ours:
            message = f"{original.model.name} is another model: its {size} is {theirs}, not {ours}."
            raise Refusal(message, _GIVE_THE_SOURCE, Code.WRONG_TARGET)
    if head.model.quantization and head.model.quantization.config.get("transform_config"):
        message = f"The weights of {head.model.name} were rotated, so a head from before that may not fit them."
        raise Refusal(message, "Quantize it again, with the head loaded.")
    if not all(file.endswith(".safetensors") for file in head.files.values()):
        raise Refusal("A head can be put back only beside safetensors.", "Export the model so first.")


def _restore(repair: Repair, original: Head, *, download: bool) -> None:
    head = repair.head
    _refuse_unfit(original, head)
    shards = require_shards(original.source, original.shards)
    for shard in shards if download else ():
        original.source.fetch(shard)
    stored, held = read_weights(original.source, shards).tensors, head.modules
    dropped = {name: stored[name] for name in original.tensors if module_of(name) not in held}
    dtype = BY_NAME.get(head.model.dtype or "", "BF16")
    for name, tensor in fold_quantized(dropped, original.model.quantization).items():
        repair.restored[name] = map_blocks(tensor, lambda block: cast(block, dtype), dtype) if tensor.parts else tensor
    what = f"put back {len(repair.restored)} tensors from {original.model.name}, unquantized"
    repair.steps.append(Step("MTP head", True, what, "the model's files lack them"))


def _declare(repair: Repair, original: Head) -> None:
    repair.changes.text_fields |= original.declared
    repair.steps.append(Step("MTP head", True, f"set {listing(original.declared)}", "engines build the head from it"))


def _refuse_overreach(head: Head, modules: Sequence[Module]) -> None:
    own = set(map(module_of, head.files)) - head.modules.keys()
    if caught := sorted(own.intersection(name for module in modules for name in module.names)):
        message = f"The engine gives the head the names of the model's own {listing(caught)}, so no list can part them."
        raise Refusal(message, "Serve it with vLLM, or quantize the head too.", Code.QUANTIZATION_SCOPE)


def _list_plain_modules(repair: Repair, releases: Sequence[Release]) -> None:
    head = repair.repaired
    quantization, is_quantized = head.model.quantization, head.modules
    if not quantization or not knows_ignore_list(head):
        return
    served = [ServedHead(head, release) for release in releases]
    if all(is_quantized[module.weight] for each in served for module in misbuilt_modules(each, quantization)):
        return
    plain = [module for each in served for module in each.linear_modules() if not is_quantized[module.weight]]
    _refuse_overreach(head, plain)
    repair.changes.quantization = with_ignored(quantization, plain)
    what = f"added the head's plain modules to the {quantization.method} ignore list"
    repair.steps.append(Step("ignore list", True, what, "each engine matches its own names for them"))


def plan_repair(head: Head, original: Head, releases: Sequence[Release], *, download: bool) -> Repair:
    """`original` is the same model before it was quantized, or the model itself."""
    repair = Repair(head)
    if head.missing:
        _restore(repair, original, download=download)
    if original.declared and not head.declared:
        _declare(repair, original)
    _list_plain_modules(repair, releases)
    return repair


def _write_index(folder: Path, repair: Repair) -> None:
    source = repair.head.source
    index = read_object(source.fetch(_INDEX)) if _INDEX in source.files else {}
    metadata = index.get("metadata")
    if isinstance(metadata, dict) and isinstance(metadata.get("total_size"), int):
        metadata["total_size"] += sum(tensor.nbytes for tensor in repair.restored.values())
    (folder / _INDEX).write_bytes(json_bytes({"metadata": metadata or {}, "weight_map": repair.files}))


def write_repair(folder: Path, repair: Repair) -> dict[str, str]:
    """Gives the checksums of the large files. Of a model on the Hub only the head's shards are downloaded: the other
    links lead to where `hf download` puts them."""
    head, source, checksums = repair.head, repair.head.source, {}
    folder.mkdir()
    write_changed_configs(folder, source, repair.changes)
    if repair.restored:
        checksums[repair.head_file] = write_safetensors(folder / repair.head_file, repair.restored)
        _write_index(folder, repair)
    for shard in head.shards:
        source.fetch(shard)
    home, placed = source.fetch("config.json").parent.resolve(), repair.files
    links = {placed[name]: file for name, file in head.files.items()}
    for name, file in links.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(home / file)
    link_other_files(folder, source, index=head.model.weight_index())
    return checksums
