"""Tools and their calls, as vLLM hands them to a chat template. Templates print them as JSON, so order matters."""

import json
from contextlib import suppress
from typing import Any

from eaglekit.files.text import Json
from eaglekit.prompts.unfit import Unfit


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
