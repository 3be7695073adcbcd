"""Whether a release builds one of a head's modules quantized. Each engine has its own rule for each method."""

from enum import Enum, auto
from fnmatch import fnmatchcase

from eaglekit.engines.mtp.modules import ServedHead
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.shared.quantization import (
    Module,
    gptq_allow_list,
    gptq_excludes,
    is_named,
    modelopt_entries,
    quantizes,
)
from eaglekit.io.quantization.config import Quantization

_LATENT_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


class Built(Enum):
    PLAIN = auto()
    QUANTIZED = auto()
    MIXED = auto()  # the list names only some shards of a fused module, which stops the engine


class Matcher:
    def __init__(self, served: ServedHead, quantization: Quantization) -> None:
        self.served = served
        self.quantization = quantization
        self.method = quantization.method
        self.is_sglang = served.release.engine == "sglang"
        self.is_stored_quantized = served.head.modules
        self.entries = self._entries()

    def _entries(self) -> list[str]:
        fields = self.quantization.fields
        entries = {
            "compressed-tensors": fields.texts("ignore"),
            "fp8": fields.texts("ignored_layers") or fields.texts("modules_to_not_convert"),
            "awq": fields.texts("modules_to_not_convert"),
            "modelopt": modelopt_entries(self.quantization),
        }.get(self.method, ())
        if self.served.has(Fault.MTP_RENAMES_LAYER_61) and self.method != "awq":
            return [entry.replace("model.layers.61", "model.decoder") for entry in entries]
        return list(entries)

    def _names_path(self, entry: str, name: str) -> bool:
        if not self.is_sglang:
            return entry == name
        if self.served.has(Fault.MTP_MATCHES_SUBSTRINGS):
            return entry in name
        return f".{entry.removeprefix('model.').rstrip('.')}." in f".{name}."

    def _is_wildcard_for(self, entry: str, name: str) -> bool:
        """ModelOpt's, which see a fused module's own name alone."""
        if not self.is_sglang:
            return entry in name or fnmatchcase(name, entry)
        tail = entry.rpartition(".")[2]
        is_latent = tail in _LATENT_PROJECTIONS and tail in name.rpartition(".")[2]
        return is_latent or any(fnmatchcase(part, entry) for part in (name, *name.split(".")))

    def _lists(self, name: str) -> bool:
        match self.method:
            case "compressed-tensors":
                return any(is_named(name, entry) for entry in self.entries)
            case "gptq":
                return gptq_excludes(self.quantization.fields, name)
            case "awq":
                return any(entry in name for entry in self.entries)
        if "experts" in name and any(name in entry for entry in self.entries):
            return True
        return any(self._names_path(entry, name) for entry in self.entries)

    def _names_that_count(self, module: Module) -> tuple[list[str], tuple[str, ...]]:
        """The fused module's own name, and its shards'."""
        if module.name.endswith(".experts"):
            return ([], module.shards) if self.method == "compressed-tensors" else ([module.name], ())
        if self.is_sglang:
            knows_shards = not self.served.has(Fault.MTP_IGNORES_SHARD_NAMES) and "fused_qkv_a" not in module.name
            is_special = self.method in ("fp8", "modelopt") and module.name.endswith(".gate_up_proj")
            return [module.name], module.shards if knows_shards or is_special else ()
        if self.method == "gptq":
            return [module.name], ()
        return [] if module.shards and self.served.has(Fault.MTP_IGNORES_FUSED_NAMES) else [module.name], module.shards

    def _is_left_out(self, module: Module) -> bool:
        """By some other means than the ignore list."""
        fields, is_plain = self.quantization.fields, not self.is_stored_quantized[module.weight]
        names = module.shards or module.names
        if self.served.modelopt_algorithm == "MIXED_PRECISION":  # its config names each quantized module
            return is_plain
        if self.method == "modelopt":
            return any(self._is_wildcard_for(entry, module.name) for entry in self.entries)
        if self.method == "compressed-tensors":  # by the targets of its groups
            unlisted = Quantization(self.method, self.quantization.config | {"ignore": []})
            return not any(quantizes(unlisted, name) for name in module.names)
        says_mtp = any(key.startswith("-:") and "mtp" in key for key in fields.section("dynamic").values)
        if says_mtp and self.served.has(Fault.MTP_PLAIN_IF_EXCLUDED) and module.name != "mtp.fc":
            return True
        if self.is_sglang or module.name.endswith(".experts"):
            return False
        # Where the config has no list, vLLM draws one from the files.
        if self.method == "gptq" and (allowed := gptq_allow_list(fields)):
            return not any(entry in name for entry in allowed for name in names)
        return is_plain and (self.method == "gptq" or (self.method == "awq" and not self.entries))

    def built(self, module: Module) -> Built:
        own, shards = self._names_that_count(module)
        if self.served.is_always_plain(module) or any(map(self._lists, own)):
            return Built.PLAIN
        listed = set(map(self._lists, shards))
        if len(listed) > 1:
            return Built.MIXED
        return Built.PLAIN if True in listed or self._is_left_out(module) else Built.QUANTIZED
