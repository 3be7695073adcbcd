"""A server's log: the request inside a record, and the answer beside it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eaglekit.io import limits
from eaglekit.io.text import Json
from eaglekit.prompts.conversation import Message, Unfit
from eaglekit.prompts.messages import read_message

_REQUEST_KEYS = ("request", "body")
PROMPT_ID_KEYS = ("prompt_token_ids", "input_ids")
_ANSWER_ID_KEYS = ("token_ids", "output_token_ids", "output_ids")
_ANSWER_KEYS = ("response", "output", "completion", "answer")
LOG_KEYS = (*_REQUEST_KEYS, *PROMPT_ID_KEYS, *_ANSWER_ID_KEYS, *_ANSWER_KEYS, "extra_body")


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Json  # the record itself, unless it wraps one
    reply: Json  # a response's first choice, over the response, over the record
    is_wrapped: bool  # the request is just what a server was sent


def _inner(values: Json, *keys: str) -> Json:
    return next((values[key] for key in keys if isinstance(values.get(key), dict)), {})


def unwrap(record: Json) -> Exchange:
    request, response = record, _inner(record, "response")
    while inner := _inner(request, *_REQUEST_KEYS):
        request = inner
    response = _inner(response, "body") or response
    choices = response.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    stated = {key: value for part in (response, choice) for key, value in part.items() if value is not None}
    if "text" in stated:
        stated["completion"] = stated["text"]
    return Exchange(request | _inner(request, "extra_body"), record | stated, is_wrapped=request is not record)


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def token_ids(values: Json, keys: tuple[str, ...]) -> tuple[int, ...]:
    key = next((key for key in keys if values.get(key)), None)
    if key is None:
        return ()
    if not is_token_list(values[key]) or min(values[key]) < 0 or max(values[key]) >= limits.DIMENSION:
        raise Unfit(f"has {key} that is not a list of token ids")
    return tuple(values[key])


def logged_answer(reply: Json, folder: Path) -> Message | None:
    """None if the record holds none outside its messages."""
    if ids := token_ids(reply, _ANSWER_ID_KEYS):
        return Message("assistant", "", token_ids=ids)
    text = next((reply[key] for key in _ANSWER_KEYS if isinstance(reply.get(key), str)), None)
    message = _inner(reply, "message") or ({"content": text} if text else None)
    if message is None and "role" in _inner(reply, "response"):
        message = reply["response"]
    if message is None:
        return None
    answer = read_message(message | {"role": "assistant"}, folder)
    return replace(answer, is_cut_off=reply.get("finish_reason") == "length")
