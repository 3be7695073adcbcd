"""Whether a release builds one of a head's modules quantized. Each engine has its own rule for each method."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from fnmatch import fnmatchcase

from eaglekit.engines.mtp.facts import Scope
from eaglekit.engines.mtp.modules import UNNAMED, ServedHead, renumbered
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.shared.quantization import (
    Module,
    explained_patterns,
    gptq_allow_list,
    gptq_excludes,
    is_named,
    modelopt_entries,
    quantizes,
    refuse_slow_patterns,
)
from eaglekit.io.quantization.config import Quantization

_LATENT_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


class Built(Enum):
    PLAIN = auto()
    QUANTIZED = auto()
    MIXED = auto()  # the list names only some shards of a fused module, which stops the engine
    UNLISTABLE = auto()  # quantized, whatever the list says
    UNKNOWN = auto()


def _parted(entries: Iterable[str]) -> tuple[str, ...]:
    """Where any of its classes renames entries, vLLM parts ModelOpt's `a*` into `a` and `a.*`."""
    return tuple(re.sub(r"(?<=[^.])\*$", end, entry) for entry in entries for end in ("", ".*"))


class Matcher:
    def __init__(self, served: ServedHead, quantization: Quantization, scope: Scope) -> None:
        self.served = served
        self.quantization = quantization
        self.scope = scope
        self.method = quantization.method
        self.is_sglang = served.release.engine == "sglang"
        self.entries = self._entries()
        self.always_plain = {""} | {
            renumbered(name, index)
            for index, facts in enumerate(served.facts)
            for name in facts.scopes[served.kind].plain
        }

    def _entries(self) -> list[str]:
        """As they are once the engine's classes have renamed them."""
        fields = self.quantization.fields
        usual = () if self.served.has(Fault.MTP_READS_ONE_LIST) else fields.texts("modules_to_not_convert")
        entries = {
            "compressed-tensors": fields.texts("ignore"),
            "fp8": fields.texts("ignored_layers") or usual,
            "awq": usual,
            "modelopt": modelopt_entries(self.quantization),
            "quark": fields.texts("exclude"),
        }.get(self.method, ())
        if self.method == "modelopt" and self.scope.renames and not self.is_sglang:
            entries = _parted(entries)
        keeps_patterns = self.method == "compressed-tensors" and not self.is_sglang
        renamed = (each if keeps_patterns and each.startswith("re:") else self.scope.renamed(each) for each in entries)
        return list(filter(None, renamed))

    def _names_path(self, entry: str, name: str) -> bool:
        if not self.is_sglang:
            return entry == name
        if self.served.has(Fault.MTP_MATCHES_SUBSTRINGS):
            return entry in name
        path = entry.removeprefix("model.") if self.method == "fp8" else entry
        return f".{path.rstrip('.')}." in f".{name}."

    def _is_wildcard_for(self, entry: str, name: str) -> bool:
        """ModelOpt's, which see a fused module's own name alone."""
        if not self.is_sglang:
            return entry in name or fnmatchcase(name, entry)
        tail = entry.rpartition(".")[2]
        is_latent = tail in _LATENT_PROJECTIONS and tail in name.rpartition(".")[2]
        return is_latent or any(fnmatchcase(part, entry) for part in (name, *name.split(".")))

    def _lists(self, name: str) -> bool:
        match self.method:
            case "compressed-tensors" | "quark":
                return any(is_named(name, entry) for entry in self.entries)
            case "gptq":
                return gptq_excludes(self.quantization.fields, name)
            case "awq":
                return any(entry in name for entry in self.entries)
        return any(self._names_path(entry, name) for entry in self.entries)

    def _lists_own_name(self, module: Module) -> bool:
        """Under fp8 and ModelOpt, an entry need only contain the name of experts, shared ones too, if not fused."""
        is_whole = "experts" in module.name and (module.weight.endswith(".experts") or not module.shards)
        is_inside = (
            is_whole and self.method in ("fp8", "modelopt") and any(module.name in each for each in self.entries)
        )
        return is_inside or self._lists(module.name)

    def _lists_experts(self, module: Module) -> set[bool]:
        """Only compressed-tensors asks for each of their projections."""
        by_name, by_shards = (
            "experts" not in ignored for ignored in (self.scope.ignores_name, self.scope.ignores_shards)
        )
        if self.method == "compressed-tensors" and by_shards:
            return {True} if by_name and self._lists(module.name) else set(map(self._lists, module.shards))
        if self.method == "modelopt" and self.is_sglang and not by_shards:
            return set()
        is_inside = any(entry.startswith(f"{module.name}.") for entry in self.entries)
        return {(by_name and self._lists_own_name(module)) or (by_shards and is_inside)}

    def _lists_shards(self, module: Module) -> set[bool]:
        """The answers for each shard, or for the module as one."""
        leaf = module.name.rpartition(".")[2]
        if module.weight.endswith(".experts"):
            return self._lists_experts(module)
        if leaf not in self.scope.ignores_name and self._lists_own_name(module):
            return {True}
        return set() if leaf in self.scope.ignores_shards else set(map(self._lists, module.shards))

    def _is_excluded_whole(self, module: Module) -> bool:
        says_mtp = any(
            key.startswith("-:") and "mtp" in key for key in self.quantization.fields.section("dynamic").values
        )
        return says_mtp and self.served.has(Fault.MTP_PLAIN_IF_EXCLUDED) and module.name != "mtp.fc"

    def _may_be_excluded_whole(self) -> bool:
        """Under Quark, some of SGLang's classes take an entry for the head, or for its experts, to mean all of it."""
        if not (self.is_sglang and self.method == "quark"):
            return False
        homes = ("model.decoder", f"model.layers.{self.served.head.model.num_layers}")
        whole = r"mtp\." if self.served.head.family_name == "deepseek_v4" else r"mtp\..*mlp\.experts"
        entries = (*self.entries, *self.quantization.fields.texts("exclude"))
        return any(re.match(whole, entry) or any(is_named(home, entry) for home in homes) for entry in entries)

    def _is_left_out(self, module: Module) -> bool:
        """By some other means than the ignore list."""
        fields, is_plain = self.quantization.fields, not self.served.head.modules[module.weight]
        names = module.shards or module.names
        if self.method == "modelopt":
            return any(self._is_wildcard_for(entry, module.name) for entry in self.entries)
        if self.method == "compressed-tensors":  # by the targets of its groups
            unlisted = Quantization(self.method, self.quantization.config | {"ignore": []})
            return not any(quantizes(unlisted, name) for name in module.names)
        if self.is_sglang or module.name.endswith(".experts"):
            return False
        # Where the config has no list, vLLM draws one from the files.
        if self.method == "gptq" and (allowed := gptq_allow_list(fields)):
            return not any(entry in name for entry in allowed for name in names)
        return is_plain and (self.method == "gptq" or (self.method == "awq" and not self.entries))

    def _by_its_own_table(self, module: Module) -> Built:
        """ModelOpt's mixed precision names each quantized module. How engines rename those is not known."""
        named = self.quantization.modelopt_section("quantized_layers")
        is_named = any(name.startswith(module.names) for name in named if module.name)
        return Built.UNKNOWN if is_named or self.served.head.modules[module.weight] else Built.PLAIN

    def built(self, module: Module) -> Built:
        if self.quantization.algorithm == "MIXED_PRECISION":
            return self._by_its_own_table(module)
        if module.name in self.always_plain or "*" in self.always_plain or self._is_excluded_whole(module):
            return Built.PLAIN
        leaf = module.name.rpartition(".")[2]
        if module.name == UNNAMED or (leaf in self.scope.ignores_name and leaf in self.scope.ignores_shards):
            has_patterns = any(entry.startswith("re:") for entry in self.entries)  # they may name what was not tried
            return Built.UNKNOWN if has_patterns else Built.UNLISTABLE
        listed = self._lists_shards(module)
        if listed == {True}:
            return Built.PLAIN
        if len(listed) < 2 and self._is_left_out(module):
            may_part = self.method == "modelopt" and not self.is_sglang
            is_sure = not may_part or any(self._is_wildcard_for(entry, module.name) for entry in _parted(self.entries))
            return Built.PLAIN if is_sure else Built.UNKNOWN
        if self._may_be_excluded_whole():
            return Built.UNKNOWN
        return Built.MIXED if len(listed) > 1 else Built.QUANTIZED


def built_modules(served: ServedHead) -> dict[Module, Built]:
    """Empty unless the model is quantized in a way that is known."""
    quantization, scope = served.head.model.quantization, served.scope
    if not quantization or not scope:
        return {}
    matcher = Matcher(served, quantization, scope)
    refuse_slow_patterns(quantization, served.linear_modules)
    with explained_patterns(quantization):
        return {module: matcher.built(module) for module in served.linear_modules}


def misbuilt_modules(served: ServedHead) -> dict[Module, Built]:
    """Those that the release builds otherwise than they are stored, or may."""
    fitting = {True: (Built.QUANTIZED, Built.UNLISTABLE), False: (Built.PLAIN,)}
    built, is_quantized = built_modules(served), served.head.modules
    return {module: form for module, form in built.items() if form not in fitting[is_quantized[module.weight]]}
