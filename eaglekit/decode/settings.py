"""What a recording depends on: the settings, and fingerprints of the target, its tokenizer and the prompts."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from eaglekit.drafter import Drafter
from eaglekit.files.text import digest
from eaglekit.recipe.options import Decoding, Prompts, Serving
from eaglekit.target import Target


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


def stated_settings(prompts: Prompts, decoding: Decoding, serving: Serving, dtype: str) -> dict[str, Any]:
    """Only the settings that the user gave."""
    stated: dict[str, Any] = {
        name: getattr(decoding, name) for name in ("max_new_tokens", "temperature", "top_p", "seed")
    } | {
        "top_k": decoding.top_k and max(decoding.top_k, 0),
        "dtype": None if dtype == "auto" else dtype,
        "system": prompts.system,
        "template_options": prompts.template_options or None,
        "all_turns": prompts.all_turns or None,
        "hf_overrides": serving.hf_overrides or None,
    }
    return {
        name: float(value) if name in ("temperature", "top_p") else value
        for name, value in stated.items()
        if value is not None
    }


@dataclass(frozen=True, slots=True)
class Identity:
    """Two recordings with equal identities hold the same answers."""

    target: str
    tokenizer: str
    prompts: tuple[str, ...]  # one fingerprint for each conversation
    settings: Settings
    files: dict[str, str] | None = None  # of the target's other files, by name; 0.1.0 stored none
    code: str = ""  # empty unless the target's own code ran
    aliases: dict[str, str] = field(default_factory=dict, compare=False)  # see `TargetFiles.xet_fingerprints`

    @property
    def key(self) -> str:
        return digest(asdict(replace(self, aliases={})))

    def fingerprints(self) -> dict[str, str]:
        found = {"target": self.target, "tokenizer": self.tokenizer, "prompts": digest(self.prompts)}
        if self.files is not None:
            found["target_files"] = digest([self.files, self.code])
        return found


def needed_boundaries(drafter: Drafter, target: Target) -> tuple[int, ...]:
    """A Llama 4 drafter also takes the target's image embeddings, which are boundary 0."""
    return (*drafter.boundaries, 0) if drafter.llama4 and target.multimodal else drafter.boundaries
