"""An MTP head: a drafter that lies inside its target's own files. It is known from the config and tensor names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from eaglekit.drafters.mtp.families import Family, Parts, family_of
from eaglekit.drafters.mtp.gaps import expert_count, layer_gaps, module_of, stated_experts
from eaglekit.drafters.spec.target import Target, open_model, open_target
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io import limits
from eaglekit.io.formats.checkpoint import read_weights, require_shards, tensor_files
from eaglekit.io.source import ModelName, Source, open_source
from eaglekit.io.tensors import Tensor

COUNT_FIELDS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
_NAMED_AS_HEAD = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"^((base_model|_orig_mod|module|model|language_model|backbone)\.)*layers\.(?P<number>\d{1,6})\.")
_ONLY_IN_DRAFTERS = re.compile(r"^(model\.)?(fc|context_proj)\.|\bhidden_norm\.")
_QUANTIZED_PART = re.compile(r"weight_(scale|packed)|^(qweight|scales?|SCB)$|_proj_(scale|blocks)")


def _layer_number(tensor: str) -> int:
    found = _LAYER.match(tensor)
    return int(found["number"]) if found else -1


@dataclass(frozen=True)
class Head:
    model: Target
    source: Source
    files: Mapping[str, str]  # the file of every tensor of the model, the head's among them
    unindexed: frozenset[str] = frozenset()  # those of the head's files that the index hides from an engine

    @property
    def family(self) -> Family | None:
        return family_of(self.model)

    @property
    def family_name(self) -> str:
        return self.family.name if self.family else "other"

    @property
    def method(self) -> str:
        """As the releases' faults name it."""
        return f"mtp-{self.family_name}"

    @property
    def declared(self) -> dict[str, int]:
        """The field that counts its layers, if the config has one above zero."""
        for fields in (self.model.text, self.model.config):
            for key in COUNT_FIELDS:
                if fields.integer(key):
                    return {key: fields.required_size(key, limits.LAYERS)}
        return {}

    @property
    def is_undeclared(self) -> bool:
        return not self.declared and bool(self.family and self.family.needs_count)

    @property
    def lost_class(self) -> str | None:
        """The one that engines know its family by, if the config names another."""
        name = self.family and self.family.model_class
        return name if name and name not in self.model.config.texts("architectures") else None

    @property
    def is_counted_out(self) -> bool:
        """By a count of 0. One that is only left out gets the default of transformers' class, if that has one."""
        levels = (self.model.text, self.model.config)
        return self.is_undeclared and any(fields.integer(key) == 0 for fields in levels for key in COUNT_FIELDS)

    @property
    def layer_count(self) -> int:
        if self.declared or not (self.family and self.family.counts_by_tensors):
            return max(self.declared.values(), default=1)
        return max(1, len(self.found_homes))

    @cached_property
    def tensors(self) -> list[str]:
        """Named for the head, or numbered on from the model's layers."""
        depth = self.model.num_layers
        return [name for name in self.files if _NAMED_AS_HEAD.search(name) or _layer_number(name) >= depth]

    @property
    def shards(self) -> list[str]:
        return sorted({self.files[name] for name in self.tensors})

    @cached_property
    def modules(self) -> dict[str, bool]:
        """Whether each is stored quantized."""
        quantized = {module_of(name) for name in self.tensors if _QUANTIZED_PART.search(name.rpartition(".")[2])}
        return {module: module in quantized for module in map(module_of, self.tensors)}

    @cached_property
    def found_homes(self) -> list[str]:
        """What precedes each module's first norm, in the modules' order, whatever the family's makers call that."""
        if not self.family:
            return []
        norm = re.escape(self.family.parts.embedding_norm).replace(r"\{i\}", r"\d+")
        homes = [found[1] for name in self.tensors if (found := re.fullmatch(rf"(.*\.){norm}weight", name))]
        return sorted(homes, key=lambda home: (len(home), home))

    def usual_homes(self, module: int) -> list[str]:
        assert self.family
        return [home.format(i=module, n=self.model.num_layers + module) for home in self.family.homes]

    def home(self, module: int) -> str:
        """What the names of a module's tensors start with. The usual one, if the files hold none."""
        assert self.family
        usual, found = self.usual_homes(module), self.found_homes
        if found and set(found).isdisjoint(self.usual_homes(0)):
            index = module if "{" in self.family.homes[0] else 0
            return found[index] if index < len(found) else usual[0]
        layers = {home: self.family.parts.under(home, i=module).layers for home in usual}
        return next((home for home in usual if any(name.startswith(layers[home]) for name in self.tensors)), usual[0])

    def parts(self, module: int) -> Parts:
        assert self.family
        return self.family.parts.under(self.home(module).replace("{", "{{").replace("}", "}}"), i=module)

    def _absent(self) -> Iterator[str]:
        if not self.family:
            return
        own = [name for name in self.files if 0 <= _layer_number(name) < self.model.num_layers]
        for parts in map(self.parts, range(self.layer_count)):
            blocks = [tuple(layer + block for layer in parts.layers) for block in self.family.blocks]
            for starts in (*((start,) for start in parts.required), *blocks):
                if not any(name.startswith(starts) for name in self.tensors):
                    yield f"{starts[0]}*"
            for layer in parts.layers:
                held = [name.removeprefix(layer) for name in self.tensors if name.startswith(layer)]
                yield from (layer + gap for gap in layer_gaps(held, own, self.family, self.model))

    @cached_property
    def missing(self) -> list[str]:
        """The parts that the files lack."""
        return list(dict.fromkeys(self._absent())) or ([] if self.tensors else ["every tensor"])

    @property
    def surplus_experts(self) -> int:
        """As after the model's own were pruned."""
        stated = stated_experts(self.model)
        return max(0, expert_count(self.tensors) - stated) if stated else 0

    def stored(self) -> dict[str, Tensor]:
        """Its tensors. Only the headers of its own shards are read."""
        held = read_weights(self.source, require_shards(self.source, self.shards)).tensors
        if absent := [name for name in self.tensors if name not in held]:
            message = f"The index of {self.model.name} lists tensors that its shards lack: {listing(absent)}."
            raise EaglekitError(Code.BAD_FILE, message, "Remove them from the index; `convert` can then put them back.")
        return {name: held[name] for name in self.tensors}


def _with_overlooked(head: Head) -> Head:
    """Engines load whole files: those that the index names, or without one all at the top. The index's own shards
    are looked into only if they are on disk."""
    if not head.missing:
        return head
    source, listed = head.source, sorted(set(head.files.values()))
    others = sorted(set(source.files).difference(listed), key=lambda file: ("mtp" not in file, len(file), file))
    beside = [file for file in others if "/" not in file or "mtp" in file]
    for file in [*filter(source.on_disk, listed), *beside]:
        if not head.missing or not file.endswith(".safetensors"):
            continue
        with suppress(EaglekitError):  # a stray file need not be sound
            names = dict.fromkeys(read_weights(source, [file]).tensors, file)
            if found := [name for name in replace(head, files=names).tensors if name not in head.files]:
                is_hidden = file not in listed and ("/" in file or head.model.weight_index())
                hidden = head.unindexed.union([file] if is_hidden else [])
                head = replace(head, files={**head.files, **dict.fromkeys(found, file)}, unindexed=hidden)
    return head


def _indexed_head(model: Target) -> Head:
    if not model.source or not (files := tensor_files(model.source)):
        message = f"An MTP head is found by its tensors' names, but {model.name} has no weights."
        raise EaglekitError(Code.BAD_FILE, message, "Give the model with its weights, not only its config.")
    return Head(model, model.source, files)


def head_of(model: Target) -> Head:
    return _with_overlooked(_indexed_head(model))


def may_have_head(model: Target) -> bool:
    """By its config or its family."""
    return bool(family_of(model) or (model.source and Head(model, model.source, {}).declared))


def find_head(name: ModelName) -> Head | None:
    """None unless this is a whole model whose config or family has a head. Many drafters copy such a config."""
    source, chosen = open_source(name)
    with suppress(EaglekitError):  # what is wrong with a drafter is said when it is read as one
        model = open_model(source, chosen, None)
        if not may_have_head(model):
            return None
        head = _indexed_head(model)
        is_whole = any(f"layers.{model.num_layers - 1}." in tensor for tensor in head.files)
        if is_whole and not any(map(_ONLY_IN_DRAFTERS.search, head.files)):
            return _with_overlooked(head)
    return None


def refuse_false_index(head: Head) -> None:
    head.stored()


def refuse_block_drafter(head: Head) -> None:
    if head.missing and any(re.search(r"\.(markov_head|main_proj)\.", name) for name in head.tensors):
        message = f"The mtp tensors of {head.model.name} are a DSpark drafter, which eaglekit does not cover there."
        fix = "Serve it with the engine's DSpark method. Its MTP method finds no head in these files."
        raise EaglekitError(Code.UNSUPPORTED, message, fix)


def _absence(head: Head) -> Finding:
    declared = ", ".join(f"{key} = {count}" for key, count in head.declared.items())
    subject = f"The config declares an MTP head ({declared})" if declared else "The model's family has an MTP head"
    if not head.family:
        message = f"{subject}, but the files hold none. Some makers declare a head that they never release."
        return Finding(Code.MTP_HEAD_MISSING, message, fix="Use a separate drafter.")
    message = f"{subject}, but the files lack {listing(head.missing)}. Fine-tuning and quantizing often drop it."
    return Finding(Code.MTP_HEAD_MISSING, message)


def check_head(head: Head) -> list[Finding]:
    refuse_block_drafter(head)
    if head.missing:
        return [_absence(head)]
    if head.is_undeclared:
        message = "The files hold an MTP head, but the config does not count its modules."
        fix = "Run `eaglekit convert MODEL --target MODEL --target-out DIR`, which writes the count."
        return [Finding(Code.CONFIG_CONTRADICTED, message, fix=fix, undecided=not head.is_counted_out)]
    if head.surplus_experts:
        message = f"The head has {head.surplus_experts} more experts than the config states."
        return [Finding(Code.CONFIG_CONTRADICTED, message, fix="Prune the head's experts as the model's were.")]
    return []


def open_head(model: ModelName) -> Head:
    head = head_of(open_target(model))
    refuse_false_index(head)
    refuse_block_drafter(head)
    return head
