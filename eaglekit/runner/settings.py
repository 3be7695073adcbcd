"""The settings that a target's answers depend on."""

from dataclasses import dataclass, field
from typing import Any

from eaglekit.recipe.options import Options


@dataclass(frozen=True, slots=True)
class Settings:
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    dtype: str = "float32"
    system: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    all_turns: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # vLLM's threshold


def stated_settings(options: Options) -> dict[str, Any]:
    """Only those that the user gave. The rest are a given trace's, or else the defaults."""
    decoding, prompts = options.decoding, options.prompts
    settings = {
        "max_new_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "seed": decoding.seed,
        "top_k": 0 if decoding.top_k == -1 else decoding.top_k,  # both mean every token
        "dtype": None if options.runtime.dtype == "auto" else options.runtime.dtype,
        "system": prompts.system,
        "template_options": prompts.template_options or None,
        "all_turns": prompts.all_turns or None,
        "hf_overrides": options.serving.hf_overrides or None,
    }
    stated: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    for name in stated.keys() & {"temperature", "top_p"}:
        stated[name] = float(stated[name])  # 1 and 1.0 must give one fingerprint
    return stated
