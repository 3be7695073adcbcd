"""The commands that look things up. The JSON Schemas are made from the same records that are read and written."""

from typing import Any, Literal

from eaglekit.recipe import Recipe
from eaglekit.report.record import Report
from eaglekit.rules import Rule, find_rules


def schema(name: Literal["recipe", "report"]) -> dict[str, Any]:
    """The JSON Schema of recipes or of JSON reports."""
    import pydantic

    made = pydantic.TypeAdapter(Recipe if name == "recipe" else Report).json_schema(mode="validation")
    if name == "report":
        report = made["$defs"]["Report"]
        report["properties"]["passed"] = {"type": "boolean"}
        report["properties"]["checksum"] = {"type": "string", "description": "Only in a file that eaglekit wrote."}
        del made["$defs"]["NextStep"]["properties"]["for_terminal"]
        report["required"] = ["schema_version", "command", "passed", "findings"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **made}


def explain(code: str = "") -> list[Rule]:
    """The rule with this code or name; for a prefix such as EK4, every rule under it."""
    return find_rules(code)
