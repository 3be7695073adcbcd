"""What a recording depends on: the settings, and fingerprints of the target, its tokenizer and the prompts."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.privacy import masked, masked_values
from eaglekit.io.text import digest, read_text
from eaglekit.options import Options, Sampling, require

LOADED_TOKENIZER = "loaded_tokenizer"  # the key of that fingerprint, in a report and in a trace's details


@dataclass(frozen=True, slots=True)
class Settings:
    max_new_tokens: int = 128  # 0 takes logged answers whole
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    dtype: str = "float32"
    system: str | None = None  # its fingerprint
    template_options: dict[str, Any] = field(default_factory=dict)  # with a fingerprint for each value but a switch
    all_turns: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    # None unless asked for, so that reports from before these settings still compare equal.
    answers: str | None = None
    chat_template: str | None = None  # its fingerprint
    skip_long_prompts: bool | None = None

    @property
    def shapes_prompts(self) -> bool:
        return self.system is not None or bool(self.template_options or self.chat_template)

    @property
    def is_logged(self) -> bool:
        return self.answers == "logged"

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k, self.seed)


def read_template(path: Path) -> str:
    require(not Path(path).is_fifo(), "--chat-template takes a file, not a pipe.")
    text = read_text(Path(path), limits.RECIPE_BYTES)
    if "{{" not in text:
        raise EaglekitError(Code.BAD_FILE, f"{path} is not a chat template.", "Give a Jinja template.")
    return text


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
        "system": masked(prompts.system),
        "template_options": masked_values(prompts.template_options) or None,
        "all_turns": prompts.all_turns or None,
        "hf_overrides": options.serving.hf_overrides or None,
        "answers": "logged" if prompts.is_logged else None,
        "chat_template": prompts.chat_template and digest(read_template(prompts.chat_template)),
        "skip_long_prompts": prompts.skip_long_prompts or None,
    }
    stated: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    for name in stated.keys() & {"temperature", "top_p"}:
        stated[name] = float(stated[name])  # 1 and 1.0 must give one fingerprint
    return stated


def settings_for(options: Options) -> Settings:
    """Unless the user chose a dtype, whoever runs the target has yet to fill that in."""
    defaults: dict[str, Any] = {"max_new_tokens": 0} if options.prompts.is_logged else {}
    return Settings(**defaults | stated_settings(options))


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

    def goes_by(self, name: str, stored: object) -> bool:
        """Whether a stored fingerprint of this name is its own."""
        own = self.fingerprints()[name]
        return stored in (own, self.aliases.get(name, own))
