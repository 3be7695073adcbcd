"""What each release's own class for a head was seen to do. `tools.head_modules` builds them, and writes the data."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from eaglekit.engines.releases.files import ENGINES_FOLDER, parse_version
from eaglekit.engines.releases.release import Version
from eaglekit.io.text import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Scope:
    """Under one kind of quantization. Modules go by their names at run time, or by the last word of those."""

    plain: tuple[str, ...] = ()  # with an empty ignore list; `*` is every one
    ignores_name: tuple[str, ...] = ()  # still quantized, with their own names on the list
    ignores_shards: tuple[str, ...] = ()  # the same, with their shards' names
    renames: tuple[list[str], ...] = ()  # a pattern in the list's entries and what it becomes; alone, it drops them

    def renamed(self, entry: str) -> str | None:
        for pattern, *new in self.renames:
            if not new and re.search(pattern, entry):
                return None
            entry = re.sub(pattern, "".join(new), entry, count=1)
        return entry


@dataclass(frozen=True, slots=True, kw_only=True)
class ClassFacts:
    """Of the first of a head's modules. `{n}` is the number that follows the model's layers."""

    prefixes: tuple[str, ...]  # under which it loads the head's tensors
    names: Mapping[str, str]  # of the module that takes each matrix; empty if no config is ever asked about that
    shards: Mapping[str, list[str]]  # of each fused module; of the experts, the first stands for all
    scopes: Mapping[str, Scope]  # by kind of quantization
    without_tensors: Literal["stops", "reports", "is silent"]  # vLLM acts on a report only if nothing is quantized
    stops_on_strays: bool  # on a tensor for which it has built no parameter
    follows_overrides: bool  # it takes its RoPE from the target's config, and not from a copy as the files state it


def data_file(engine: str) -> Path:
    return ENGINES_FOLDER / engine / "modules.toml"


@cache
def histories(engine: str) -> dict[str, dict[str, Json]]:
    """For each family and key, its value from each release in which that changed. False is none."""
    path = data_file(engine)
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def stored_values(engine: str, version: Version, family: str) -> Json:
    """Empty if that release's class was not built."""
    values = {}
    for key, history in histories(engine).get(family, {}).items():
        if value := [False, *(value for label, value in history.items() if parse_version(label) <= version)][-1]:
            values[key] = value
    return values if values.pop("built", False) else {}


def _numbered(value: Any, number: int) -> Any:
    if isinstance(value, list):
        return [_numbered(item, number) for item in value]
    return value.replace("{n}", str(number)) if isinstance(value, str) else value


def class_facts(engine: str, version: Version, family: str, number: int) -> ClassFacts | None:
    values = {key: _numbered(value, number) for key, value in stored_values(engine, version, family).items()}
    if not values:
        return None

    def table(name: str) -> Json:
        keys = [key for key in values if key.startswith(f"{name}/")]
        return {_numbered(key.partition("/")[2], number): values[key] for key in keys}

    return ClassFacts(
        prefixes=tuple(values["prefixes"]),
        names=dict.fromkeys(values.get("never_asked", ()), "")
        | {matrix: name for name, matrices in table("takes").items() for matrix in matrices},
        shards=table("shards"),
        scopes={kind: Scope(**{key: tuple(value) for key, value in table(kind).items()}) for kind in values["kinds"]},
        without_tensors=values["without_tensors"],
        stops_on_strays=values.get("stops_on_strays", False),
        follows_overrides=values.get("follows_overrides", False),
    )
