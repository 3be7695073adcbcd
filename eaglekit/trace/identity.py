"""What a recording depends on: the settings, and fingerprints of the target, its tokenizer and the prompts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.privacy import masked, masked_values
from eaglekit.io.text import Json, digest, read_text
from eaglekit.options import Options, require
from eaglekit.sampling import MOST_NEW_TOKENS, NEUTRAL, NOT_READ_BY_SGLANG, RANGES, Sampling, normalised, out_of_range

LOADED_TOKENIZER = "loaded_tokenizer"  # the key of that fingerprint, in a report and in a trace's details
FLAGS = "sampling_flags"  # in a trace's details: the settings that the user stated, and that records could not change
IGNORED = "ignored"
# What a stored baseline hands on to the run that is held against it.
INHERITED = (*RANGES, "kv_cache_dtype", "as_sglang", "request_settings")
_OFF_AS_NONE = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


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
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    kv_cache_dtype: str | None = None  # only one that rounds
    as_sglang: bool | None = None  # only where that gives the settings another meaning than vLLM's
    request_settings: str | None = None  # IGNORED in what was stored before records' own settings counted

    @property
    def shapes_prompts(self) -> bool:
        return self.system is not None or bool(self.template_options or self.chat_template)

    @property
    def is_logged(self) -> bool:
        return self.answers == "logged"

    @property
    def sampling(self) -> Sampling:
        """That of a request which states none."""
        stated = {name: value for name in (*RANGES, "seed") if (value := getattr(self, name)) is not None}
        return Sampling(**stated, as_sglang=bool(self.as_sglang))

    def sampling_with(self, own: Mapping[str, Any]) -> Sampling:
        return replace(self.sampling, **own)


def is_in_range(settings: Settings) -> bool:
    """For stored ones."""
    values = {name: getattr(settings.sampling, name) for name in NEUTRAL}
    is_possible = settings.seed >= 0 and settings.top_k >= 0 and 0 <= settings.max_new_tokens < limits.DIMENSION
    return is_possible and not any(out_of_range(name, value) for name, value in values.items())


def read_template(path: Path) -> str:
    require(not Path(path).is_fifo(), "--chat-template takes a file, not a pipe.")
    text = read_text(Path(path), limits.RECIPE_BYTES)
    if "{{" not in text:
        raise EaglekitError(Code.BAD_FILE, f"{path} is not a chat template.", "Give a Jinja template.")
    return text


def stated_settings(options: Options) -> dict[str, Any]:
    """Only those that the user gave. The rest are a given trace's, or else the defaults."""
    decoding, prompts = options.decoding, options.prompts
    sampling = {name: getattr(decoding, name) for name in RANGES}
    settings = {
        **{name: normalised(name, value) for name, value in sampling.items() if value is not None},
        "seed": decoding.seed,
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
    if options.serving.kv_cache_dtype not in (None, "auto"):
        stated["kv_cache_dtype"] = _rounding_cache(options.serving.kv_cache_dtype)
    return _off_as_none(stated)


def _off_as_none(settings: Json) -> Json:
    return settings | {name: None for name in _OFF_AS_NONE if settings.get(name) == NEUTRAL[name]}


def _rounding_cache(dtype: str | None) -> str | None:
    """One name for each way to round. A cache in half precision is taken to be as exact as the target."""
    return {"bfloat16": None, "float16": None, "fp8_e4m3": "fp8"}.get(dtype or "", dtype)


def _target_defaults(options: Options, target: Target, *, as_sglang: bool) -> Json:
    defaults = (options.decoding.generation_config == "auto" and target.sampling_defaults()) or {}
    if as_sglang:
        defaults = {name: value for name, value in defaults.items() if name not in NOT_READ_BY_SGLANG}
    length = min(defaults.get("max_new_tokens", Settings().max_new_tokens), Settings().max_new_tokens)
    return _off_as_none(defaults) | {
        "max_new_tokens": 0 if options.prompts.is_logged else length,
        "kv_cache_dtype": target.cache_dtype,
        "as_sglang": as_sglang or None,
    }


def settings_for(options: Options, target: Target, *, as_sglang: bool, stored: Settings | None = None) -> Settings:
    """Flags, over a baseline's `stored` settings or else the target's defaults. Unless the user chose a dtype, whoever
    runs the target has yet to fill that in."""
    if stored:
        defaults = {name: getattr(stored, name) for name in INHERITED}
    else:
        defaults = _target_defaults(options, target, as_sglang=as_sglang)
    return Settings(**defaults | stated_settings(options))


def sampling_flags(options: Options) -> list[str]:
    return [name for name in RANGES if getattr(options.decoding, name) is not None]


def recorded_flags(details: Mapping[str, object]) -> list[str] | None:
    """Of a trace. None if it is from before they were stored."""
    flags = details.get(FLAGS)
    return [name for name in RANGES if name in flags] if isinstance(flags, list) else None


def under_flags(own: Json, settings: Settings, flags: Collection[str]) -> Json:
    """What is left of a request's own settings. A flag wins, but --max-new-tokens is only the most for any request."""
    left = {name: value for name, value in own.items() if name not in flags and name != "max_new_tokens"}
    if "max_new_tokens" in own and not settings.is_logged:  # a logged answer has its length
        most = settings.max_new_tokens if "max_new_tokens" in flags else MOST_NEW_TOKENS
        left["max_new_tokens"] = min(own["max_new_tokens"], most)
    return left


def own_samplings(stated: Sequence[Json], settings: Settings) -> dict[int, Json]:
    """By conversation, the settings in which it differs from the rest."""
    usual = settings.sampling
    differing = ({name: value for name, value in own.items() if value != getattr(usual, name)} for own in stated)
    return {index: own for index, own in enumerate(differing) if own}


@dataclass(frozen=True, slots=True)
class Identity:
    """Two recordings with equal identities hold the same answers."""

    target: str
    tokenizer: str
    prompts: tuple[str, ...]  # one fingerprint for each conversation
    settings: Settings
    files: dict[str, str] | None = None  # of the target's other files, by name; 0.1.0 stored none
    code: str = ""  # empty unless the target's own code ran
    requests: dict[int, Json] = field(default_factory=dict)  # see `own_samplings`
    aliases: dict[str, str] = field(default_factory=dict, compare=False)  # see `TargetFiles.xet_fingerprints`

    @property
    def key(self) -> str:
        return digest(asdict(replace(self, aliases={})))

    def sampling_of(self, conversation: int) -> Sampling:
        return self.settings.sampling_with(self.requests.get(conversation, {}))

    @property
    def samplings(self) -> frozenset[Sampling]:
        distinct = {tuple(own.items()) for own in self.requests.values()}
        if len(self.requests) < len(self.prompts):
            distinct.add(())
        return frozenset(self.settings.sampling_with(dict(own)) for own in distinct)

    def first(self, count: int) -> "Identity":
        requests = {index: own for index, own in self.requests.items() if index < count}
        return replace(self, prompts=self.prompts[:count], requests=requests)

    def fingerprints(self) -> dict[str, str]:
        found = {"target": self.target, "tokenizer": self.tokenizer, "prompts": digest(self.prompts)}
        if self.files is not None:
            found["target_files"] = digest([self.files, self.code])
        if self.requests:
            found["request_settings"] = digest(self.requests)
        return found

    def goes_by(self, name: str, stored: object) -> bool:
        """Whether a stored fingerprint of this name is its own."""
        own = self.fingerprints()[name]
        return stored in (own, self.aliases.get(name, own))
