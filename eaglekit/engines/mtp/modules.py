"""A head's linear modules, under the names that one release gives them at run time."""

import re
from dataclasses import dataclass

from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.releases.release import Fault, Release, matches
from eaglekit.engines.shared.quantization import Module
from eaglekit.io.fields import Fields

_LINEAR = re.compile(r"\.self_attn\.(?!.*norm)|\.(gate|up|down)_proj$|\.experts$|^mtp\.fc$")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LATENT_SHARDS = ("q_a_proj", "kv_a_proj_with_mqa")
_FUSED_LATENT = {"vllm": "fused_qkv_a_proj", "sglang": "fused_qkv_a_proj_with_mqa"}
_SGLANG_NAMES = {  # a pattern in the stored names, and what it becomes
    "qwen3_next": (r"^mtp\.layers", "model.layers"),
    "deepseek": (r"^model\.layers\.\d+", "model.decoder"),
    "glm": (r"^model\.layers\.\d+", "model.decoder"),
}


@dataclass(frozen=True, slots=True)
class ServedHead:
    """One head before one release."""

    head: Head
    release: Release

    def has(self, name: Fault) -> bool:
        quantization = self.head.model.quantization
        return any(
            matches(f"mtp-{self.head.family_name}", fault.methods)
            and matches(quantization.method if quantization else "", fault.quantizations)
            for fault in self.release.faults
            if fault.name is name
        )

    @property
    def modelopt_algorithm(self) -> str:
        quantization = self.head.model.quantization
        if not quantization:
            return ""
        side = Fields(quantization.modelopt or {}, "hf_quant_config.json").section("quantization")
        return (side.text("quant_algo") or quantization.fields.text("quant_algo") or "").upper()

    def is_always_plain(self, module: Module) -> bool:
        """Whatever the ignore list says."""
        is_nvfp4, is_fc, family = "NVFP4" in self.modelopt_algorithm, module.name == "mtp.fc", self.head.family_name
        if self.release.engine == "sglang":
            is_skipped_whole = is_nvfp4 and family in ("qwen3_5", "deepseek", "glm")
            return is_skipped_whole or (is_fc and not self.has(Fault.MTP_FC_QUANTIZED))
        return is_fc and is_nvfp4 and family == "qwen3_5" and not self.has(Fault.MTP_FC_QUANTIZED_TO_NVFP4)

    def _runtime_name(self, stored: str) -> str:
        if self.release.engine == "sglang" and self.head.family_name in _SGLANG_NAMES:
            return re.sub(*_SGLANG_NAMES[self.head.family_name], stored)
        return stored

    def linear_modules(self) -> list[Module]:
        """Each one's `weight` is the stored name of its first part."""
        stored = [name for name in self.head.modules if _LINEAR.search(name)]
        fused = dict(_FUSED)
        if any(name.endswith(".q_a_proj") for name in stored):
            fused[_FUSED_LATENT[self.release.engine]] = _LATENT_SHARDS
        modules: dict[str, Module] = {}
        for name in stored:
            home, _, leaf = self._runtime_name(name).rpartition(".")
            whole = next((whole for whole, shards in fused.items() if leaf in shards), leaf)
            shards = [f"{home}.{shard}" for shard in fused.get(whole, ())]
            if leaf == "experts":  # the first expert stands for all
                shards = [f"{home}.experts.0.{part}_proj" for part in ("gate", "up", "down")]
            modules.setdefault(f"{home}.{whole}", Module(f"{home}.{whole}", name, tuple(shards)))
        return list(modules.values())
