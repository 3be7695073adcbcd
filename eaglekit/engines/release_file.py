"""Read a release's TOML file.

`like = "NAME"` takes every key that is not given from another release of the same engine, and inside a class, from
another class. Classes are merged by their labels; any other key is replaced whole.
"""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from eaglekit.engines.release import DrafterClass, Fault, KnownFault, Quantizable, Release
from eaglekit.files.text import Json

ENGINES_FOLDER = Path(__file__).parent


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split("."))


@cache
def _toml(path: Path) -> Json:
    values: Json = _frozen(tomllib.loads(path.read_text(encoding="utf-8")))
    return values


def _with_inherited(values: Json) -> Json:
    if "like" not in values:
        return dict(values)
    base = _with_inherited(_toml(ENGINES_FOLDER / values["engine"] / "releases" / f"{values['like']}.toml"))
    base.pop("runner", None)
    classes = dict(base["classes"])
    for label, changes in values.get("classes", {}).items():
        classes[label] = classes.get(label, {}) | changes
    merged = base | values | {"classes": classes}
    del merged["like"]
    return merged


def _drafter_class(label: str, classes: Json) -> DrafterClass:
    values = dict(classes[label])
    if "like" in values:
        values = classes[values.pop("like")] | values
    if "quantizable" in values:
        values["quantizable"] = Quantizable(**values["quantizable"])
    return DrafterClass(**values)


def _known_faults(engine: str) -> tuple[KnownFault, ...]:
    path = ENGINES_FOLDER / engine / "faults.toml"
    faults = []
    for entry in _toml(path)["fault"] if path.exists() else ():
        bounds = {key: _version(entry[key]) for key in ("since", "until") if key in entry}
        faults.append(KnownFault(**entry | bounds | {"name": Fault(entry["name"])}))
    return tuple(faults)


def read_release(path: Path) -> Release:
    values = _with_inherited(_toml(path))
    classes = values.pop("classes")
    if "version" in values:
        values["version"] = _version(values["version"])
    return Release(
        **values,
        classes=tuple(_drafter_class(label, classes) for label in classes),
        faults=_known_faults(values["engine"]),
    )
