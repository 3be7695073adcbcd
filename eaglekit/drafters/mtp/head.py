"""An MTP head: a drafter that lies inside its target's own files. It is known from the config and tensor names."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from eaglekit.drafters.mtp.families import Family, Parts, family_of
from eaglekit.drafters.spec.target import Target, open_model, open_target
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io import limits
from eaglekit.io.formats.checkpoint import read_weights, require_shards, tensor_files
from eaglekit.io.source import ModelName, Source, open_source
from eaglekit.io.tensors import Tensor

COUNT_FIELDS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
_NAMED_AS_HEAD = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"^(model\.)?(language_model\.)?(model\.)?layers\.(?P<number>\d{1,6})\.")
_ONLY_IN_DRAFTERS = re.compile(r"^(model\.)?(fc|context_proj)\.|\bhidden_norm\.")
_QUANTIZED_PART = re.compile(r"scale|zero|packed|qweight|g_idx|absmax|blocks")


def module_of(tensor: str) -> str:
    """All the experts of a layer are one module."""
    home, experts, _ = tensor.partition(".experts.")
    return f"{home}.experts" if experts else tensor.rpartition(".")[0]


def _layer_number(tensor: str) -> int:
    found = _LAYER.match(tensor)
    return int(found["number"]) if found else -1


@dataclass(frozen=True, slots=True)
class Head:
    model: Target
    source: Source
    files: Mapping[str, str]  # the file of every tensor of the model, the head's among them

    @property
    def family(self) -> Family | None:
        return family_of(self.model)

    @property
    def family_name(self) -> str:
        return self.family.name if self.family else "other"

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
    def layer_count(self) -> int:
        if self.declared or not (self.family and self.family.counts_by_tensors):
            return max(self.declared.values(), default=1)
        return max(1, sum(f".{self.family.parts.state_norm}" in name for name in self.tensors))

    @property
    def tensors(self) -> list[str]:
        """Named for the head, or numbered on from the model's layers."""
        depth = self.model.num_layers
        return [name for name in self.files if _NAMED_AS_HEAD.search(name) or _layer_number(name) >= depth]

    @property
    def shards(self) -> list[str]:
        return sorted({self.files[name] for name in self.tensors})

    @property
    def modules(self) -> dict[str, bool]:
        """Whether each is stored quantized."""
        quantized = {module_of(name) for name in self.tensors if _QUANTIZED_PART.search(name.rpartition(".")[2])}
        return {module: module in quantized for module in map(module_of, self.tensors)}

    def parts(self, module: int) -> Parts:
        """Under the home that its tensors lie in, or else the usual one."""
        assert self.family
        homes, numbers = self.family.homes, {"i": module, "n": self.model.num_layers + module}
        choices, held = [self.family.parts.under(home, **numbers) for home in homes], self.tensors
        return next((each for each in choices if any(name.startswith(each.layers) for name in held)), choices[0])

    def _required(self) -> Iterable[tuple[str, ...]]:
        """For each part, the ways in which its names may begin."""
        if not self.family:
            return
        for parts in map(self.parts, range(self.layer_count)):
            yield from ((start,) for start in parts.required)
            yield from (tuple(layer + block for layer in parts.layers) for block in self.family.blocks)

    @property
    def missing(self) -> list[str]:
        """The parts that the files lack."""
        held = self.tensors
        absent = [f"{starts[0]}*" for starts in self._required() if not any(name.startswith(starts) for name in held)]
        return list(dict.fromkeys(absent)) or ([] if held else ["every tensor"])

    def stored(self) -> dict[str, Tensor]:
        """Its tensors. Only the headers of its own shards are read."""
        held = read_weights(self.source, require_shards(self.source, self.shards)).tensors
        if absent := [name for name in self.tensors if name not in held]:
            message = f"The index of {self.model.name} lists tensors that its shards lack: {listing(absent)}."
            raise EaglekitError(Code.BAD_FILE, message, "Remove them from the index; `convert` can then put them back.")
        return {name: held[name] for name in self.tensors}


def head_of(model: Target) -> Head:
    if not model.source or not (files := tensor_files(model.source)):
        message = f"An MTP head is found by its tensors' names, but {model.name} has no weights."
        raise EaglekitError(Code.BAD_FILE, message, "Give the model with its weights, not only its config.")
    return Head(model, model.source, files)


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
        head = head_of(model)
        is_whole = any(f"layers.{model.num_layers - 1}." in tensor for tensor in head.files)
        if is_whole and not any(map(_ONLY_IN_DRAFTERS.search, head.files)):
            return head
    return None


def refuse_false_index(head: Head) -> None:
    head.stored()


def check_head(head: Head) -> list[Finding]:
    findings = []
    if head.missing:
        declared = ", ".join(f"{key} = {count}" for key, count in head.declared.items())
        subject = f"The config declares an MTP head ({declared})" if declared else "The model's family has an MTP head"
        message = f"{subject}, but the files lack {listing(head.missing)}. Quantizers often drop it."
        findings.append(Finding(Code.MTP_HEAD_MISSING, message))
    elif head.is_undeclared:
        message = "The files hold an MTP head, but num_nextn_predict_layers does not declare it."
        fix = "Set that field, or let `convert --target-out` copy it from the unquantized model."
        findings.append(Finding(Code.CONFIG_CONTRADICTED, message, fix=fix))
    return findings


def open_head(model: ModelName) -> Head:
    head = head_of(open_target(model))
    refuse_false_index(head)
    return head
