"""A request's own sampling settings, in the spellings of OpenAI, vLLM and SGLang. Each is followed, or stops the run.

Fields that no engine acts on are harmless. So are `n` and `seed`, which only draw other samples of the same kind."""

import json
from contextlib import suppress
from typing import Any

from eaglekit.io import limits
from eaglekit.io.text import Json
from eaglekit.prompts.conversation import Unfit
from eaglekit.prompts.grammars import GRAMMAR_KEYS, read_grammar
from eaglekit.sampling import MOST_NEW_TOKENS, NEUTRAL, normalised, out_of_range

_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_LEAST_LENGTH_KEYS = ("min_tokens", "min_new_tokens")
_SWITCHES = {"ignore_eos", "skip_special_tokens"}
_MOST_BIAS = 100  # vLLM's server cuts a larger one down to this
# What some engine acts on and eaglekit does not, each with the value that leaves it off.
_NOT_FOLLOWED: Json = {
    **dict.fromkeys(("use_beam_search", "watermark", "watermarking"), False),
    **dict.fromkeys(("best_of", "beam_width", "num_beams", "typical_p", "tfs_z", "repeat_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "top_a", "mirostat", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("bad_words", "bad", "bad_token_ids", "allowed_token_ids", "stop_regex", "lora_path"), None),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"), None),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "guided_whitespace_pattern"), None),
}
SETTING_KEYS = (*NEUTRAL, *GRAMMAR_KEYS, "stop", "logit_bias", "sampling_params")


def _parsed(value: Any) -> Any:
    """A table's cells are text."""
    with suppress(RecursionError, TypeError, ValueError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _number(key: str, value: Any, name: str) -> float:
    value = _parsed(value)
    if wanted := out_of_range(name, value) if _is_number(value) else "a number":
        raise Unfit(f"has a {key} that is not {wanted}")
    return normalised(name, value)


def _is_count(value: Any, most: int = limits.DIMENSION) -> bool:
    return type(value) is int and 0 <= value < most


def _logit_bias(stated: Any) -> tuple[tuple[int, float], ...]:
    pairs = [(_parsed(token), bias) for token, bias in stated.items()] if isinstance(stated, dict) else []
    if not pairs or not all(_is_count(token) and _is_number(bias) for token, bias in pairs):
        raise Unfit("has a logit_bias that does not map token ids to numbers")
    return tuple(sorted((token, float(min(max(bias, -_MOST_BIAS), _MOST_BIAS))) for token, bias in dict(pairs).items()))


def _stop_strings(stated: Any) -> tuple[str, ...]:
    stops = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise Unfit("has a stop that is not text")
    return tuple(stops)


def _ending(request: Json) -> Json:
    own: Json = {}
    if key := next((key for key in _LENGTH_KEYS if key in request), None):
        own["max_new_tokens"] = _number(key, request[key], "max_new_tokens")
    if key := next((key for key in _LEAST_LENGTH_KEYS if key in request), None):
        own["min_tokens"] = _parsed(request[key])
        if not _is_count(own["min_tokens"], MOST_NEW_TOKENS):
            raise Unfit(f"has a {key} that is not a count of tokens")
    if "stop" in request:
        own["stop"] = _stop_strings(request["stop"])
    if "stop_token_ids" in request:
        tokens = _parsed(request["stop_token_ids"])
        if not isinstance(tokens, list) or not all(map(_is_count, tokens)):
            raise Unfit("has stop_token_ids that is not a list of token ids")
        own["stop_token_ids"] = tuple(tokens)
    for key in _SWITCHES & request.keys():
        own[key] = _parsed(request[key])
        if not isinstance(own[key], bool):
            raise Unfit(f"has a {key} that is neither true nor false")
    return own


def read_settings(request: Json) -> Json:
    """Those that the request states, under the names of `Sampling`."""
    nested = request.get("sampling_params")
    whole = request | (nested if isinstance(nested, dict) else {})
    request = {key: value for key, value in whole.items() if value not in (None, "", [], {})}
    for key, off in _NOT_FOLLOWED.items():
        if key in request and _parsed(request[key]) != off:
            raise Unfit(f"has the field {key}, which would change the answer in a way that eaglekit cannot follow")
    own = {name: _number(name, request[name], name) for name in NEUTRAL if name in request} | _ending(request)
    if "logit_bias" in request:
        own["logit_bias"] = _logit_bias(_parsed(request["logit_bias"]))
    if grammar := read_grammar(request):
        own["grammar"] = grammar
    return own
