"""One message of a record, in OpenAI's spelling or ShareGPT's. Tools and their calls take the form in which vLLM hands
them to a chat template, since templates print them key by key."""

import base64
import binascii
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from eaglekit.io.text import Json
from eaglekit.prompts.conversation import Image, Message, Unfit

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_PASSED_ON = ("tool_call_id", "name", "task")
MESSAGE_KEYS = ("role", "from", "tool_calls", "function_call", *_CONTENT_KEYS, *_REASONING_KEYS, *_PASSED_ON)


def _function(item: Any, what: str) -> Json:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unfit(f"has a {what} that is not a function with a name")
    return function


def read_tool(item: Any) -> Json:
    function = _function(item, "tool")
    always = {key: function.get(key) for key in ("name", "description", "parameters")}
    if_stated = {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    return {"type": "function", "function": always | if_stated}


def _arguments(stated: Any) -> Json:
    """Whatever is not an object becomes an empty one."""
    with suppress(RecursionError, TypeError, ValueError):
        stated = json.loads(stated)
    return stated if isinstance(stated, dict) else {}


def read_tool_call(item: Any) -> Json:
    function = _function(item, "tool call")
    call = {"function": {"arguments": _arguments(function.get("arguments")), "name": function["name"]}}
    return ({"id": item["id"]} if "id" in item else {}) | call | {"type": "function"}


def read_image(value: Any, folder: Path) -> Image:
    if isinstance(value, dict):
        return read_image(value.get("bytes") or value.get("url") or value.get("path"), folder)
    if isinstance(value, bytes):
        return value
    if hasattr(value, "save"):  # a dataset's decoded picture
        value.convert("RGB").save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    if not isinstance(value, str) or "\0" in value or value.startswith(("http://", "https://")):
        raise Unfit("has an image that is not a local file or a data: URL; addresses are never fetched")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise Unfit("has a data: URL that is not base64") from error
    path = folder / (unquote(value.removeprefix("file://")) if value.startswith("file://") else value)
    if len(value) > 1024 or max(map(len, path.parts)) > 200 or not path.is_file():
        raise Unfit(f"names the image {path!s:.300}, which does not exist")
    return path


def _content(content: Any, folder: Path) -> list[str | Image]:
    found: list[str | Image] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            found.append(part)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            found.append(part["text"])
        elif isinstance(part, dict) and str(part.get("type")).endswith(("image", "image_url")):
            where = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
            found += [read_image(where, folder)] if where else []
        else:
            raise Unfit("has content that is neither text nor an image")
    return found


def _extras(item: Json) -> Json:
    extras: Json = {}
    if calls := item.get("tool_calls") or item.get("function_call"):
        extras["tool_calls"] = [read_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    reasoning = next((item[key] for key in _REASONING_KEYS if isinstance(item.get(key), str)), None)
    if reasoning:
        extras["reasoning"] = extras["reasoning_content"] = reasoning
    if item.get("thinking") and reasoning:
        extras["thinking"] = reasoning
    return extras | {key: item[key] for key in _PASSED_ON if isinstance(item.get(key), str)}


def _written_call(text: Any) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise Unfit("has a function_call that is not JSON") from error


def read_message(item: Any, folder: Path) -> Message:
    if isinstance(item, str):
        return Message("user", item)
    stated = (item.get("role") or item.get("from")) if isinstance(item, dict) else None
    if not isinstance(stated, str):
        raise Unfit("has a message without a role")
    role = _ROLES.get(stated.lower(), stated.lower())
    stored: Any = next(filter(None, map(item.get, _CONTENT_KEYS)), [])
    if stated == "function_call":
        return Message(role, "", extras=_extras({"tool_calls": _written_call(stored)}))
    if role == "tool" and isinstance(stored, dict) and "type" not in stored:  # a result that was logged as an object
        stored = json.dumps(stored, ensure_ascii=False, default=str)
    content = _content(stored, folder)
    images = tuple(part for part in content if not isinstance(part, str))
    texts = [part for part in content if isinstance(part, str)]
    parts = tuple(part if isinstance(part, str) else None for part in content)
    is_usual = len(texts) <= 1 and not any(parts[: len(images)])
    return Message(role, "\n".join(texts), images, parts=() if is_usual else parts, extras=_extras(item))
