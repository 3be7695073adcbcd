"""What the installed transformers' config classes say of a family: their words for its fields, and their defaults.

Importing one would import torch, so its source is parsed instead.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class ConfigClass:
    synonyms: tuple[tuple[str, str], ...] = ()  # pairs of words for one field
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those that are literals
    text_type: str | None = None  # the `model_type` of a `text_config` that states none

    def words_for(self, name: str) -> list[str]:
        return [other for pair in self.synonyms if name in pair for other in pair if other != name]


@cache
def _models_folder() -> Path:
    spec = find_spec("transformers")
    return Path(spec.origin if spec and spec.origin else "").parent / "models"


@cache
def _registry() -> dict[str, list[str]]:
    """For each model type, the names of its class and, if that is another word, of its folder."""
    names: dict[str, list[str]] = {}
    for file in ("auto_mappings.py", "configuration_auto.py"):
        with suppress(OSError):
            text = (_models_folder() / "auto" / file).read_text(encoding="utf-8")
            for model_type, name in re.findall(r'"([\w.-]+)"[,:] "(\w+)"[),}]', text):
                names.setdefault(model_type, []).append(name)
    return names


def _assigned(definition: ast.ClassDef) -> dict[str, ast.expr]:
    values = {}
    for node in definition.body:
        if isinstance(node, ast.Assign):
            values[ast.unparse(node.targets[0])] = node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            values[ast.unparse(node.target)] = node.value
    return values


def _literals(definition: ast.ClassDef) -> dict[str, Any]:
    found = {}
    for name, value in _assigned(definition).items():
        with suppress(ValueError):
            found[name] = ast.literal_eval(value)
    return found


def _older_words(definition: ast.ClassDef) -> Iterator[tuple[str, str]]:
    """Those that it takes as in `self.hidden_size = kwargs.pop("n_embed", self.hidden_size)`."""
    for node in ast.walk(definition):
        is_taken = isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        if is_taken and (found := re.match(r"self\.(\w+) = kwargs\.(?:pop|get)\('(\w+)'", ast.unparse(node))):
            yield found[1], found[2]


def _text_type(definition: ast.ClassDef, classes: Mapping[str, ast.ClassDef]) -> str | None:
    assigned = _assigned(definition)
    nested = assigned.get("sub_configs_defaults") or assigned.get("sub_configs")
    for key, value in zip(nested.keys, nested.values, strict=True) if isinstance(nested, ast.Dict) else ():
        for node in ast.walk(value) if getattr(key, "value", None) == "text_config" else ():
            if isinstance(node, ast.Name) and node.id in classes:
                return _literals(classes[node.id]).get("model_type")
            if isinstance(node, ast.keyword) and node.arg == "model_type":
                return getattr(node.value, "value", None)
    found = re.search(r"text_config\.get\('model_type', '(\w+)'\)", ast.unparse(definition))  # in earlier releases
    return found[1] if found else None


@lru_cache(maxsize=64)
def config_class(model_type: str) -> ConfigClass:
    """Empty for a family that transformers does not know."""
    names = _registry().get(model_type, [])
    for folder in (*names, model_type.replace("-", "_")) if names else ():
        for path in sorted((_models_folder() / folder).glob("configuration_*.py")):
            nodes = ast.parse(path.read_text(encoding="utf-8")).body
            classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
            if definition := next((classes[name] for name in names if name in classes), None):
                defaults = _literals(definition)
                synonyms = (*defaults.get("attribute_map", {}).items(), *_older_words(definition))
                return ConfigClass(synonyms, defaults, _text_type(definition, classes))
    return ConfigClass()
