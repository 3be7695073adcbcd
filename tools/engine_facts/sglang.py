"""SGLang's facts. eaglekit/engines/releases/release.py says what each one means."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from eaglekit.engines.releases.release import Fact
from tools.engine_facts.symbols import Class, Package, assigned, fields_read, yarn_fields

_MODELS = "sglang.srt.models"
_DRAFTER = re.compile("Eagle|NextN|MTP|DFlash|DSpark")
_CAPTURES_LAST = re.compile(r"(end_layer|num_layers) in self\.layers_to_capture")
_SETTER = "set_eagle3_layers_to_capture"


def _registered(package: Package) -> Iterator[Class]:
    """It registers each class in a module's `EntryClass` under its own name."""
    for module in package.modules(_MODELS):
        for entry in assigned(package.tree(module), "EntryClass"):
            names = [node.id for node in ast.walk(entry) if isinstance(node, ast.Name)]
            yield from filter(None, (package.find(module, name) for name in names))


def _setter_source(package: Package, target: Class) -> str:
    """Of the method that shifts the layer ids, and of those that it hands them to."""
    setters = filter(None, (package.method(each, _SETTER) for each in package.nesting(target)))
    return "\n".join(ast.unparse(function) for _, function in setters)


def _captures_after_last_layer(package: Package, target: Class) -> bool:
    decoder = package.nesting(target)[-1]
    return any(_CAPTURES_LAST.search(ast.unparse(each.node)) for each in package.ancestors(decoder))


def _target_facts(package: Package, target: Class) -> dict[str, bool]:
    is_capturable = bool(package.method(target, _SETTER))
    setter = _setter_source(package, target) if is_capturable else ""
    return {
        Fact.TARGETS: True,
        Fact.CAPTURABLE: is_capturable,
        Fact.CAPTURABLE_FOR_BLOCKS: bool(package.method(target, "set_dflash_layers_to_capture")),
        Fact.SHARING: bool(package.method(target, "get_embed_and_head")),
        Fact.CAPTURED_AFTER_LAST_LAYER: is_capturable and _captures_after_last_layer(package, target),
        Fact.UNSHIFTED_AT_DEPTH: "max(layer_ids) == num_layers" in setter,
        Fact.SHIFTED_ONLY_FROM_ONE: "layer_ids[0] == 1" in setter,
    }


def facts(package: Package) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    found[Fact.MODEL_TYPES] = package.model_types("sglang.srt.configs")
    for module in ("sglang.srt.layers.rotary_embedding", "sglang.srt.layers.rotary_embedding.factory"):
        found[Fact.YARN_FIELDS] |= yarn_fields(package.tree(module))
    for model in _registered(package):
        label = model.module.removeprefix(f"{_MODELS}.")
        if _DRAFTER.search(model.name) or label == "dflash":
            found[f"{Fact.DRAFTERS}.{label}"].add(model.name)
            if "eagle" in label:
                found[f"{Fact.FIELDS}.{label}"] = fields_read(package.tree(model.module))
        elif not package.method(model, "__getattr__"):  # which could supply any method
            for fact, holds in _target_facts(package, model).items():
                if holds:
                    found[fact].add(model.name)
    return found
