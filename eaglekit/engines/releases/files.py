"""Put a release together from its engine's three kinds of data file.

- `classes.toml` describes the drafter classes. Inside a class, `like` takes the keys that it lacks from another.
- `versions/VERSION.toml` holds the facts from its source, as those `added` to and `removed` from the release that it
  is `like`. It may also hold classes of its own.
- `faults.toml` holds what else differs, with the releases that it concerns.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from eaglekit.engines.releases.release import (
    BlockFields,
    DrafterClass,
    Fact,
    Fault,
    KnownFault,
    Quantizable,
    Release,
    Version,
    matches,
)
from eaglekit.io.text import Json

ENGINES_FOLDER = Path(__file__).parent

_TABLES = {"quantizable": Quantizable, "block": BlockFields}  # in a class; a change to one keeps its other keys

Facts = dict[str, frozenset[str]]


def parse_version(text: str) -> Version:
    """A suffix such as rc1 or .post1 is left out."""
    numbers = re.match(r"\d+(\.\d+)*", text)
    parts = [int(part) for part in numbers[0].split(".")] if numbers else []
    while len(parts) > 2 and not parts[-1]:
        parts.pop()
    return tuple(parts + [0] * (len(parts) == 1))


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value


@cache
def _toml(path: Path) -> Json:
    values: Json = _frozen(tomllib.loads(path.read_text(encoding="utf-8")))
    return values


@cache
def known_faults(engine: str) -> tuple[KnownFault, ...]:
    path = ENGINES_FOLDER / engine / "faults.toml"
    faults = []
    for entry in map(_frozen, _toml(path)["fault"] if path.exists() else ()):
        bounds = {key: parse_version(entry[key]) for key in ("since", "until") if key in entry}
        name = Fault(entry["name"]) if "name" in entry else None
        faults.append(KnownFault(**entry | bounds | {"name": name}))
    return tuple(faults)


@cache
def _facts(path: Path) -> Facts:
    values = _toml(path)
    facts = {}
    if "like" in values:
        facts = dict(_facts(ENGINES_FOLDER / values["engine"] / "versions" / f"{values['like']}.toml"))
    for fact, names in values.get("added", {}).items():
        facts[fact] = facts.get(fact, frozenset()).union(names)
    for fact, names in values.get("removed", {}).items():
        facts[fact] = facts[fact].difference(names)
    return facts


def _narrowed(values: Json, facts: Facts) -> Json:
    """A class with only the names that its module is registered under, and the fields that it reads."""
    registered = sorted(facts.get(f"{Fact.DRAFTERS}.{values['module']}", ()))
    architectures = tuple(name for name in registered if matches(name, values.get("only_names", ("*",))))
    if "block" in values:  # faults.toml says what each release reads of these
        return values | {"architectures": architectures}
    fields = facts.get(f"{Fact.FIELDS}.{values['module']}", frozenset())
    reads = {}
    for option, entries in values.get("reads", {}).items():
        paths = [[path for path in entry.split(" | ") if path in fields] for entry in entries]
        if any(paths):
            reads[option] = tuple(" | ".join(each) for each in paths if each)
    return values | {
        "architectures": architectures,
        "reads": reads,
        "num_aux_layers": tuple(path for path in values.get("num_aux_layers", ()) if path in fields),
    }


def _changed(values: Json, changes: Json) -> Json:
    tables = {key: values.get(key, {}) | changes[key] for key in _TABLES if key in changes}
    return values | changes | tables


def _classes(described: Json, faults: list[KnownFault], facts: Facts) -> tuple[DrafterClass, ...]:
    described = dict(described)
    for fault in faults:
        described |= {label: _changed(described[label], changes) for label, changes in fault.classes.items()}
    classes = []
    for own in described.values():
        values = _changed(described.get(own.get("like"), {}), own)
        values.pop("like", None)
        if "module" in values:
            values = _narrowed(values, facts)
            if not values["architectures"]:
                continue
        tables = {key: kind(**values[key]) for key, kind in _TABLES.items() if key in values}
        classes.append(DrafterClass(**values | tables))
    return tuple(classes)


def read_release(path: Path) -> Release:
    own = _toml(path)
    engine, label = own["engine"], own.get("version", "")
    version = parse_version(label)
    faults = [fault for fault in known_faults(engine) if fault.covers(version)]
    values = dict(_toml(ENGINES_FOLDER / engine / "classes.toml"))
    described = values.pop("classes") | own.get("classes", {})
    for fault in faults:
        values |= fault.release
    return Release(
        **values,
        engine=engine,
        label=label,
        version=version,
        transformers=own.get("transformers", Release.transformers),
        classes=_classes(described, faults, _facts(path)),
        facts=_facts(path),
        faults=tuple(faults),
    )
