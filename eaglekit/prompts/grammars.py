"""The grammar that a request puts on its answer: a response format, a forced tool call, or an engine's own field."""

import json
from collections.abc import Iterator
from typing import Any

from eaglekit.io.text import Json
from eaglekit.prompts.conversation import Unfit
from eaglekit.prompts.messages import read_tool
from eaglekit.sampling import GrammarKind

Stated = tuple[GrammarKind, Any]

_ANY_OBJECT = {"type": "object"}
_OF_VLLM: dict[str, GrammarKind] = {
    "json": "json",
    "regex": "regex",
    "choice": "choice",
    "grammar": "ebnf",
    "structural_tag": "structural_tag",
}
_FIELDS: dict[str, GrammarKind] = {
    **{f"guided_{key}": kind for key, kind in _OF_VLLM.items()},
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "ebnf",
    "structural_tag": "structural_tag",
}
GRAMMAR_KEYS = (*_FIELDS, "structured_outputs", "response_format", "tool_choice")

# With any of these, vLLM leaves xgrammar for another library, whose masks differ.
_KEYWORDS_OF_OTHERS = ("multipleOf", "uniqueItems", "contains", "minContains", "maxContains")
_KEYWORDS_ON_NAMES = ("patternProperties", "propertyNames")
_FORMATS = (
    *("email", "date", "time", "date-time", "duration", "ipv4", "ipv6", "hostname", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)


def _beyond_xgrammar(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from _beyond_xgrammar(item)
    if not isinstance(schema, dict):
        return
    if isinstance(schema.get("type"), str | list):
        yield from (key for key in _KEYWORDS_OF_OTHERS if key in schema)
        if "properties" in schema or len(schema.get("patternProperties") or ()) > 1:
            yield from (key for key in _KEYWORDS_ON_NAMES if key in schema)
        if "string" in schema["type"] and schema.get("format", _FORMATS[0]) not in _FORMATS:
            yield "such a format"
        if schema.keys() & {"pattern", "format"} and schema.keys() & {"minLength", "maxLength"}:
            yield "a length beside a pattern"
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1:
        yield "allOf"
    yield from _beyond_xgrammar(list(schema.values()))


def _of_response_format(stated: Any) -> Iterator[Stated]:
    kind = stated.get("type") if isinstance(stated, dict) else None
    if kind == "json_object":
        yield "json", _ANY_OBJECT
    elif kind == "json_schema" and isinstance(described := stated.get("json_schema", stated), dict):
        yield "json", described.get("schema")
    elif kind == "structural_tag":
        yield "structural_tag", stated
    elif kind != "text":
        raise Unfit("has a response_format that eaglekit cannot follow")


def _of_structured_outputs(stated: Any) -> Iterator[Stated]:
    if not isinstance(stated, dict):
        raise Unfit("has structured_outputs that is not an object")
    for key, value in stated.items():
        if value in (None, False):
            continue
        if key not in (*_OF_VLLM, "json_object"):
            raise Unfit(f"has structured_outputs.{key}, which eaglekit cannot follow")
        yield ("json", _ANY_OBJECT) if key == "json_object" else (_OF_VLLM[key], value)


def _any_calls(schemas: dict[str, Json], *, only_one: bool) -> Json:
    """A list of calls. The tools' definitions move to its top, where their references look."""
    calls = []
    definitions: Json = {}
    for name, schema in schemas.items():
        definitions |= schema.get("$defs", {})
        parameters = {key: value for key, value in schema.items() if key != "$defs"}
        properties = {"name": {"type": "string", "enum": [name]}, "parameters": parameters}
        calls.append({"properties": properties, "required": list(properties)})
    listed: Json = {"type": "array", "minItems": 1, "items": {"type": "object", "anyOf": calls}}
    if only_one:
        listed["maxItems"] = 1
    return listed | ({"$defs": definitions} if definitions else {})


def _of_forced_call(request: Json) -> Stated | None:
    """As vLLM constrains one when the tool parser has no format of its own."""
    choice, tools = request.get("tool_choice", "auto"), request.get("tools")
    if choice in ("auto", "none"):
        return None
    functions = [read_tool(tool)["function"] for tool in (tools if isinstance(tools, list) else ())]
    schemas = {each["name"]: each["parameters"] or {"type": "object", "properties": {}} for each in functions}
    if choice == "required" and schemas:
        return "json", _any_calls(schemas, only_one=request.get("parallel_tool_calls") is False)
    name = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
    if name not in schemas:
        raise Unfit("has a tool_choice that names none of its tools")
    return "json", schemas[name]


def _stated_grammars(request: Json) -> list[Stated]:
    if forced := _of_forced_call(request):
        return [forced]
    found: list[Stated] = [(kind, request[key]) for key, kind in _FIELDS.items() if key in request]
    if "response_format" in request:
        found += _of_response_format(request["response_format"])
    if isinstance(request.get("text"), dict) and "format" in request["text"]:  # the Responses API
        found += _of_response_format(request["text"]["format"])
    return [*found, *_of_structured_outputs(request.get("structured_outputs", {}))]


def _spelled(kind: GrammarKind, value: Any) -> str:
    if kind == "json":
        value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise Unfit("has a JSON schema that is not an object")
        if feature := next(_beyond_xgrammar(value), None):
            raise Unfit(f"has a JSON schema with {feature}, which engines do not constrain with xgrammar")
    return value if isinstance(value, str) else json.dumps(value)


def read_grammar(request: Json) -> tuple[GrammarKind, str] | None:
    try:
        grammars = {(kind, _spelled(kind, value)) for kind, value in _stated_grammars(request)}
    except Unfit:
        raise
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise Unfit("has a schema, a grammar or a tool_choice that is malformed") from error
    if len(grammars) > 1:
        raise Unfit("has more than one grammar for its answer")
    return grammars.pop() if grammars else None
