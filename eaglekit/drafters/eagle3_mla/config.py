"""EAGLE-3 with DeepSeek's latent attention, as released for Kimi and DeepSeek."""

from dataclasses import dataclass

from eaglekit.drafters.eagle3.config import Eagle3
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.latent import LATENT_MODULE
from eaglekit.drafters.spec.stored import Stored


@dataclass(frozen=True, kw_only=True)
class LatentEagle3(Eagle3):
    name = "mla-eagle3"
    title = "EAGLE-3 with MLA"
    has_latents = True

    @classmethod
    def fits(cls, stored: Stored) -> bool:
        has_latents = stored.config.values.get("kv_lora_rank") or f"layers.0.{LATENT_MODULE}.weight" in stored.tensors
        return bool(has_latents) and super().fits(stored)

    def architecture(self, drafter: Drafter) -> str:
        return "Eagle3DeepseekV2ForCausalLM"

    def obstacles(self, drafter: Drafter, layout: str | None) -> dict[str, bool]:
        return super().obstacles(drafter, layout) | {"latent attention": layout is not None}
