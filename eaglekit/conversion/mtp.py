"""Plan an overlay of a model whose head an engine would load: its tensors, its config fields and its ignore list."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from eaglekit.conversion.builder import Refusal, Step, TargetChanges
from eaglekit.conversion.grafting import (
    dequantized,
    has_same_format,
    is_same_head,
    missing_fields,
    refuse_rotated,
    refuse_unfit,
    rehomed,
    unstacked,
    with_vocabulary_of,
)
from eaglekit.drafters.mtp.gaps import module_of
from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.mtp.matching import Built, misbuilt_modules
from eaglekit.engines.mtp.modules import STACKED_EXPERTS, UNNAMED, ServedHead, served_head
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared.quantization import Module, with_ignored
from eaglekit.findings import Code, listing
from eaglekit.io.formats.checkpoint import read_weights
from eaglekit.io.tensors import Tensor

_HEAD_FILE = "model-mtp.safetensors"
# transformers would load a file of the usual name alone, and not the index.
_RENAMED = {"model.safetensors": "model-without-mtp.safetensors"}


@dataclass(slots=True)
class Repair:
    head: Head  # as it was given
    releases: Sequence[Release]
    changes: TargetChanges = field(default_factory=TargetChanges)
    kept: dict[str, Tensor] = field(default_factory=dict)  # of the head's tensors, those that stay in their files
    added: dict[str, Tensor] = field(default_factory=dict)  # and those that go into a new one
    steps: list[Step] = field(default_factory=list)

    @property
    def head_file(self) -> str:
        file, taken = _HEAD_FILE, set(self.files_kept.values())
        while file in taken:
            file = f"restored-{file}"
        return file

    @property
    def removed(self) -> set[str]:
        return set(self.head.tensors).difference(self.kept)

    @property
    def has_new_index(self) -> bool:
        return bool(self.added or self.head.unindexed)

    @property
    def files_kept(self) -> dict[str, str]:
        """The given file of each tensor that stays in one."""
        removed = self.removed
        return {name: file for name, file in self.head.files.items() if name not in removed}

    def placed(self, file: str) -> str:
        """A given file's name in the overlay."""
        return _RENAMED.get(file, file) if self.has_new_index else file

    @property
    def files(self) -> dict[str, str]:
        """Of each tensor, in the overlay."""
        kept = {name: self.placed(file) for name, file in self.files_kept.items()}
        return kept | dict.fromkeys(self.added, self.head_file)

    @property
    def repaired(self) -> Head:
        return Head(self.changes.changed_target(self.head.model), self.head.source, self.files)

    @property
    def served(self) -> list[ServedHead]:
        head = self.repaired
        return [served for release in self.releases if (served := served_head(release, head))]

    @property
    def needs_download(self) -> bool:
        """Whether some of the overlay's links lead to files that are still only on the Hub."""
        return not all(map(self.head.source.on_disk, set(self.files_kept.values())))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.kept | self.added

    def hold(self, tensors: Mapping[str, Tensor], what: str, why: str) -> None:
        """These are now all of the head's."""
        self.kept = {name: tensor for name, tensor in self.kept.items() if tensors.get(name) is tensor}
        self.added = {name: tensor for name, tensor in tensors.items() if name not in self.kept}
        self.steps.append(Step("MTP head", True, what, why))


def _index(repair: Repair) -> None:
    """A file that holds other tensors too, or lies in a folder, is not indexed: the head is copied out of it."""
    head, tensors = repair.head, repair.tensors
    for file in head.unindexed:
        if "/" in file or any(head.files.get(name) != file for name in read_weights(head.source, [file]).tensors):
            repair.kept = {name: tensor for name, tensor in repair.kept.items() if head.files[name] != file}
    repair.hold(tensors, f"indexed the tensors of {listing(sorted(head.unindexed))}", "engines load only what it names")


def _graft(repair: Repair, original: Head) -> None:
    """What is left of the same head stays, as it may be quantized. Any other head makes way."""
    head, theirs = repair.head, original.stored()
    refuse_unfit(original, head)
    theirs = with_vocabulary_of(head.model, original, theirs)
    aligned = rehomed(theirs, original, map(head.home, range(original.layer_count))) if head.family else theirs
    if is_same_head(repair.tensors, aligned):
        if not head.missing:
            return
        # Experts are one module, so those that are left cannot stay beside the others.
        is_short = any(part.endswith(" experts") for part in head.missing)
        held = {module for module in head.modules if not (is_short and module.endswith(".experts"))}
        staying = {name: tensor for name, tensor in repair.tensors.items() if module_of(name) in held}
        brought = {name: tensor for name, tensor in aligned.items() if module_of(name) not in held}
        why = "the model's files lack them"
    else:
        staying, brought = {}, aligned if head.tensors else theirs
        why = "they replace another head" if head.tensors else "the model's files lack them"
    refuse_rotated(original.model, head.model)
    if not has_same_format(original.model, head.model):
        brought = dequantized(brought, original.model, head.model)
    repair.hold(staying | brought, f"put in {len(brought)} tensors from {original.model.name}", why)


def _declare(repair: Repair, original: Head) -> None:
    changes = repair.changes
    changes.fields, changes.text_fields = missing_fields(original.model, repair.head.model)
    head = repair.repaired
    if head.is_undeclared and head.found_homes:
        key = "num_mtp_modules" if head.family_name == "minimax_m3" else "num_nextn_predict_layers"
        changes.text_fields[key] = len(head.found_homes)
    if head.lost_class:
        changes.fields["architectures"] = [head.lost_class]
    if keys := [*changes.fields, *changes.text_fields]:
        repair.steps.append(Step("MTP head", True, f"set {listing(keys)}", "engines build the head from the config"))


def _rename(repair: Repair) -> None:
    head, served = repair.repaired, repair.served
    if not any(each.overlooked_homes for each in served):
        return
    homes = []
    for module in range(head.layer_count):
        choices = head.usual_homes(module)
        homes.append(max(choices, key=lambda home: sum(home in each.prefixes(module) for each in served)))
    what = f"renamed {head.home(0)}* to {homes[0]}*"
    repair.hold(rehomed(repair.tensors, head, homes), what, "engines look for it there")


def _unstack(repair: Repair) -> None:
    is_loaded = all(each.loads_stacked_experts for each in repair.served)
    if any(map(STACKED_EXPERTS.search, repair.tensors)) and not is_loaded:
        repair.hold(unstacked(repair.tensors), "parted the stacked experts", "engines load them one by one")


def _dequantize(repair: Repair) -> None:
    """With the other parts of each fused module."""
    served, model = repair.served, repair.head.model
    plain = {module.weight for each in served for module, form in misbuilt_modules(each).items() if form is Built.PLAIN}
    for each in served:
        fused = {module.name for module in each.linear_modules if module.weight in plain and module.name}
        plain |= {module.weight for module in each.linear_modules if module.name in fused}
    if plain:
        chosen = {name: tensor for name, tensor in repair.tensors.items() if module_of(name) in plain}
        others = {name: tensor for name, tensor in repair.tensors.items() if name not in chosen}
        what = f"dequantized {listing(sorted(plain))}"
        repair.hold(others | dequantized(chosen, model, model), what, "an engine builds them plain")


def _refuse_overreach(head: Head, modules: Sequence[Module]) -> None:
    own = set(map(module_of, head.files)) - head.modules.keys()
    names = {re.sub(r"\.experts\..*", ".experts", name) for module in modules for name in module.names}
    if caught := sorted(own & names):
        message = f"The engine gives the head the names of the model's own {listing(caught)}, so no list can part them."
        raise Refusal(message, "Serve it with another engine, or quantize the head too.", Code.QUANTIZATION_SCOPE)


def _entry(name: str, served: ServedHead) -> str:
    """The name itself, or a pattern for it where the engine would rename that entry as one of the model's own."""
    if not served.scope or served.scope.renamed(name) == name:
        return name
    if served.kind in ("compressed-tensors", "quark"):
        return f"re:{re.escape(name)}$"
    return name.partition(".")[2]  # the others but fp8 look for it inside the name


def _list_plain_modules(repair: Repair) -> None:
    head, forms = repair.repaired, (Built.QUANTIZED, Built.MIXED)
    wanting = [each for each in repair.served if any(form in forms for form in misbuilt_modules(each).values())]
    if not wanting or not (quantization := head.model.quantization):
        return
    listed = []
    for each in wanting:
        named = [module for module in each.linear_modules if module.name not in ("", UNNAMED)]
        plain = [module for module in named if not head.modules[module.weight]]
        _refuse_overreach(head, plain)
        listed += [Module(_entry(name, each), module.weight) for module in plain for name in module.names]
    repair.changes.quantization = with_ignored(quantization, listed)
    what = f"added the head's plain modules to the {quantization.method} ignore list"
    repair.steps.append(Step("ignore list", True, what, "each engine matches its own names for them"))


def plan_repair(head: Head, original: Head, releases: Sequence[Release], *, download: bool) -> Repair:
    """`original` is the model whose head it is to have, which may be the model itself."""
    is_itself = (original.source.name, original.source.revision) == (head.source.name, head.source.revision)
    if download and head.missing and not original.missing:
        for shard in original.shards:
            original.source.fetch(shard)
    repair = Repair(head, releases, kept=head.stored())
    if head.unindexed:
        _index(repair)
    if head.missing or not is_itself:
        _graft(repair, original)
    _declare(repair, original)
    _rename(repair)
    _unstack(repair)
    _dequantize(repair)
    _list_plain_modules(repair)
    if repair.has_new_index and not all(file.endswith(".safetensors") for file in head.files.values()):
        raise Refusal("A head can be put only beside safetensors.", "Export the model so first.")
    return repair
