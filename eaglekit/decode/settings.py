"""What a recording depends on: the settings, and fingerprints of the target, its tokenizer and the prompts."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from eaglekit.drafter import Drafter
from eaglekit.files.checkpoint import optional_object, weight_files
from eaglekit.files.source import Source
from eaglekit.files.text import digest
from eaglekit.findings import Code, EaglekitError
from eaglekit.recipe.options import Decoding, Prompts, Serving
from eaglekit.target import Target

Progress = Callable[[str, float, float], None]  # a label, the work done and the total

DEFAULT_MAX_K = 5
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|merges|chat_template|tekken|spiece"
    r"|(pre|video_pre)?processor_config)\.(json|model|txt|jinja)"
)
_VOLATILE = ("_name_or_path", "transformers_version")


def silent(_label: str, _done: float, _total: float) -> None:
    """The default progress callback."""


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

    @property
    def key(self) -> str:
        return digest(asdict(self))

    def fingerprints(self) -> dict[str, str]:
        return {"target": self.target, "tokenizer": self.tokenizer, "prompts": digest(self.prompts)}


def model_files(target: Target) -> tuple[Source, list[str]]:
    files = weight_files(target.source) if target.source else []
    if not target.source or not files or files[0].endswith(".gguf"):
        raise EaglekitError(
            Code.BAD_FILE,
            f"The target {target.name} has no weights that transformers can run.",
            "Give its full folder or Hub id, or a --trace that was recorded from it.",
        )
    return target.source, files


def target_fingerprint(target: Target) -> str:
    """By content, so that a folder and the Hub repository that it was copied from agree."""
    source, files = model_files(target)
    config = {
        key: value for key, value in (optional_object(source, "config.json") or {}).items() if key not in _VOLATILE
    }
    stops = (optional_object(source, "generation_config.json") or {}).get("eos_token_id")
    return digest([config, stops, [source.sha256(file) for file in files]])


def tokenizer_fingerprint(target: Target) -> str:
    source, _ = model_files(target)
    return digest({file: source.sha256(file) for file in source.files if TOKENIZER_FILES.fullmatch(file)})


def needed_boundaries(drafter: Drafter, target: Target) -> tuple[int, ...]:
    """A Llama 4 drafter also takes the target's image embeddings, which are boundary 0."""
    return (*drafter.boundaries, 0) if drafter.llama4 and target.multimodal else drafter.boundaries
