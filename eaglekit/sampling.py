"""How one request's tokens are chosen: the settings, their ranges, and the defaults of a generation config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json

GrammarKind = Literal["json", "regex", "ebnf", "choice", "structural_tag"]

# The settings that a flag, a generation config and a request can all state, each with the value that leaves it off.
NEUTRAL: Json = {
    "temperature": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
MOST_NEW_TOKENS = 1 << 20
RANGES = {
    "temperature": (0, math.inf),
    "top_p": (1e-6, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_new_tokens": (1, MOST_NEW_TOKENS),
}
NOT_READ_BY_SGLANG = ("presence_penalty", "frequency_penalty", "max_new_tokens")  # of a generation config


@dataclass(frozen=True, slots=True)
class Sampling:
    """One request's settings, all resolved."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: tuple[GrammarKind, str] | None = None
    max_new_tokens: int = 128  # 0 takes a logged answer whole
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True  # in the text that is searched for stop strings
    as_sglang: bool = False  # otherwise each setting has vLLM's meaning

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5  # vLLM's threshold

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def needs_history(self) -> bool:
        """Whether a token's choice depends on the answer so far, other than through the target."""
        return bool(self.has_penalties or self.grammar or self.min_tokens)

    @property
    def filters_differ_by_engine(self) -> bool:
        """vLLM applies min-p, top-k and top-p one after another. SGLang applies each to the whole distribution."""
        return not self.greedy and self.top_p < 1 and bool(self.top_k or self.min_p)

    @property
    def penalty_differs_by_engine(self) -> bool:
        """SGLang's repetition penalty leaves the prompt's tokens alone."""
        return self.repetition_penalty != 1


def out_of_range(name: str, value: float) -> str | None:
    """What the value should have been, unless it is fine."""
    low, high = RANGES[name]
    if low <= value <= high and math.isfinite(value):
        return None
    return f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"


def normalised(name: str, value: float) -> float:
    """1 and 1.0 must give one fingerprint, and so must the two values of top-k that mean every token."""
    return max(0, int(value)) if name in ("top_k", "max_new_tokens") else float(value)


def generation_defaults(config: Fields) -> Json:
    """What engines take from a generation config. They ignore its other fields, `do_sample` among them."""
    defaults = {}
    for name in RANGES:
        value = config.number(name)
        if value is None:
            continue
        if wanted := out_of_range(name, value):
            message = f"In {config.name}, {name} is {value:g}, but must be {wanted}."
            raise EaglekitError(Code.BAD_FILE, message, "Correct that field, or pass --generation-config none.")
        defaults[name] = normalised(name, value)
    return defaults


def described(values: Mapping[str, Any]) -> str:
    """The sampling that a report's settings hold, in a few words."""
    is_greedy = Sampling(values.get("temperature") or 0).greedy
    idle = ("temperature", "top_p", "top_k", "min_p") if is_greedy else ()
    stated = [name for name, off in NEUTRAL.items() if values.get(name) not in (None, off) and name not in idle]
    words = [f"{name} {values[name]:g}" for name in stated]
    return ", ".join(["greedy", *words] if is_greedy else words)
