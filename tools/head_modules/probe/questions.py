"""What is asked of a built head. eaglekit/engines/mtp/facts.py says what each answer means."""

import json
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tools.head_modules.probe.models import DEPTH, KINDS, Family, Json, quantization_config
from tools.head_modules.probe.recording import Recorder

_LATENT = ("q_a_proj", "kv_a_proj_with_mqa")  # SGLang holds the first back until it has both
_EXPERT = ["0.gate_proj", "0.up_proj", "0.down_proj"]  # the first stands for all


class _OnMeta(TorchFunctionMode):
    """Also where a GPU is named."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **{key: "meta" if key == "device" else item for key, item in (kwargs or {}).items()})


@dataclass
class Head:
    """One of a family's configs, in the engine."""

    engine: Any
    family: Family
    build: Callable[..., Any]
    homes: dict[str, str] = field(default_factory=dict)  # the path of the module that each stored matrix is loaded into

    def built(self, kind: str | None = None, entries: Sequence[str] = (), **options: Any) -> tuple[Any, Recorder]:
        recorder, stated = Recorder(self.engine, **options), kind and quantization_config(kind, list(entries))
        with torch.device("meta"), _OnMeta():
            return self.build(KINDS[kind] if kind else (), stated, recorder.watch), recorder


def _landing(model: Any, name: str) -> str | None:
    """The path of the module that the engine's loader hands this tensor to."""
    landed = []

    def note(path: str, *_: Any, **__: Any) -> bool:
        landed.append(path.rpartition(".")[0])
        return True

    for path, parameter in model.named_parameters():
        loader = partial(note, path)
        vars(parameter).update(weight_loader=loader, _weight_loader=loader)
    names = [name]
    if found := next((part for part in _LATENT if part in name), None):
        names = [name.replace(found, part) for part in _LATENT]
    shape = (1024, 1024) if name.endswith(".weight") else (4, 512, 1024)
    with suppress(Exception):  # it may go on to miss the other tensors
        model.load_weights([(each, torch.empty(shape, device="meta")) for each in names])
    return landed[0] if landed else None


def _tensor(prefix: str, matrix: str) -> str:
    return prefix + matrix if matrix.endswith(".experts.gate_up_proj") else f"{prefix}{matrix}.weight"


def built_heads(engine: Any, family: Family, scratch: Path) -> list[Head]:
    heads: list[Head] = []
    for number, config in enumerate(family.configs):
        folder = scratch.with_name(f"model-{id(family)}-{number}")  # engines guess from the words in a path
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        try:
            head = Head(engine, family, engine.builder(folder))
            model = head.built()[0]
        except Exception:
            print(f"{scratch.name}, config {number}:", traceback.format_exc(limit=-2), file=sys.stderr)
            continue
        if heads and type(model).__module__ != type(heads[0].built()[0]).__module__:
            continue  # a config that stands in where the first is not read
        for matrix in family.matrices:
            homes = (_landing(model, _tensor(prefix, matrix)) for prefix in family.prefixes)
            if home := next(filter(None, homes), None):
                head.homes[matrix] = home
        heads.append(head)
    return heads


def _answers(head: Head, model: Any, recorder: Recorder) -> dict[str, tuple[str, bool]]:
    """For each stored matrix, the prefix that the config was asked about, if any, and whether it is built plain."""
    answers, modules = {}, dict(model.named_modules())
    for matrix, home in head.homes.items():
        paths = [path for path in (home, home.rpartition(".")[0]) if id(modules.get(path)) in recorder.asked]
        answers[matrix] = recorder.asked[id(modules[paths[0]])] if paths else ("", True)
    return answers


def _asked(heads: list[Head], kind: str, entries: Sequence[str] = (), **options: Any) -> tuple[Json, Recorder]:
    answers: Json = {}
    for head in reversed(heads):  # the first has the last word
        model, recorder = head.built(kind, entries, **options)
        answers |= _answers(head, model, recorder)
    return answers, recorder


def left_plain(heads: list[Head], lists: list[tuple[str, list[str]]]) -> list[list[str] | None]:
    """Under each kind and ignore list, the stored matrices that are built plain. None where the build stops."""
    found: list[list[str] | None] = []
    for kind, entries in lists:
        found.append(None)
        with suppress(Exception):
            found[-1] = [matrix for matrix, (_, is_plain) in _asked(heads, kind, entries)[0].items() if is_plain]
    return found


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _numberless(name: str) -> str:
    return re.sub(rf"(?<=\.){DEPTH}\b", "{n}", name)


def _shards(names: dict[str, str], fused: dict[str, list[str]]) -> dict[str, list[str]]:
    """Of each fused module: by the engine's own table, or else by the matrices that it takes."""
    shards = {}
    for name in filter(None, dict.fromkeys(names.values())):
        stored = [_leaf(matrix) for matrix in names if names[matrix] == name]
        if any(".experts." in matrix for matrix in names if names[matrix] == name):
            own = fused.get("experts", [])
            shards["experts"] = own if len(own) == len(_EXPERT) else _EXPERT
        elif len(stored) > 1 and "output" not in stored:
            shards[_leaf(name)] = list(fused.get(_leaf(name), stored))
    return shards


def _by_shards(matrix: str, name: str, shards: dict[str, list[str]]) -> list[str]:
    if ".experts." in matrix:
        return [f"{name}.{part}" for part in shards["experts"]]
    return [name.removesuffix(_leaf(name)) + part for part in shards.get(_leaf(name), [_leaf(name)])]


def _under(heads: list[Head], kind: str, names: dict[str, str], shards: dict[str, list[str]]) -> Json:
    def quantized(entries: Sequence[str]) -> set[str]:
        answers = _asked(heads, kind, entries, renames_entries=False)[0]
        return {names[matrix] for matrix, (_, is_plain) in answers.items() if not is_plain}

    asked = {matrix: name for matrix, name in names.items() if name}
    unlisted, every = quantized(()), set(asked.values())
    if not unlisted:
        return {"plain": ["*"]}
    family = heads[0].family
    known = [*every, *(prefix + matrix for prefix in family.prefixes for matrix in family.matrices)]
    renames = []
    for pattern, new in _asked(heads, kind, [f"{name}.none" for name in known])[1].renames:
        if any(re.search(re.sub(r"\d\d+", str(DEPTH), pattern), name) for name in known):  # some fix the depth
            renames.append([_numberless(pattern), new and _numberless(new)] if new is not None else [pattern])
            known += [re.sub(pattern, new or "", name, count=1) for name in known if re.search(pattern, name)]
    experts = {name for matrix, name in asked.items() if ".experts." in matrix}

    def unmoved(entries: dict[str, list[str]]) -> list[str]:
        """The experts are listed apart, since some classes take their entry to speak for the whole head."""
        left: set[str] = set()
        groups = [every - experts, experts]
        for group in filter(None, groups):
            try:
                left |= quantized([entry for name in sorted(group) for entry in entries[name]]) & group
            except ValueError:  # one module's name is among another's shards
                groups += [{name} for name in group if len(group) > 1]
                left |= group if len(group) == 1 else set()
        return sorted(set(map(_leaf, left)))

    return {
        "plain": sorted(map(_numberless, every - unlisted)),
        "ignores_name": unmoved({name: [name] for name in every}),
        "ignores_shards": unmoved({name: _by_shards(matrix, name, shards) for matrix, name in asked.items()}),
        "renames": renames,
    }


def _loading(model: Any, tensors: list[str]) -> str:
    """What its loader does with only these."""
    try:
        loaded = model.load_weights([(name, torch.empty(1024, 1024, device="meta")) for name in tensors])
    except Exception as error:
        return f"stops at {type(error).__name__}"
    return "is silent" if loaded is None else "reports"


def facts(heads: list[Head]) -> Json:
    family, model = heads[0].family, heads[0].built()[0]
    answers: Json = {}
    fused: Json = {}
    for kind in KINDS:
        try:
            answers[kind], recorder = _asked(heads, kind)
            fused |= recorder.fused
        except Exception:
            print(f"{type(model).__name__} under {kind}:", traceback.format_exc(limit=-2), file=sys.stderr)
    matrices = [matrix for matrix in family.matrices if any(matrix in head.homes for head in heads)]
    names = {matrix: max(each[matrix][0] for each in answers.values()) for matrix in matrices}
    shards = _shards(names, fused)
    output = next(matrix for matrix in heads[0].homes if matrix.endswith(("o_proj", "wo_b")))
    prefixes = [prefix for prefix in family.prefixes if _landing(model, _tensor(prefix, output))]
    whole = [_tensor(prefixes[0], matrix) for matrix in heads[0].homes if not matrix.endswith("gate_up_proj")]
    _landing(model, whole[0])
    found: Json = {
        "prefixes": list(map(_numberless, prefixes)),
        "without_tensors": _loading(model, []).partition(" at ")[0],
        "never_asked": [matrix for matrix, name in names.items() if not name],
        "follows_overrides": heads[0].engine.follows_overrides(heads[0].build, heads[0].built),
        "kinds": [],
        "stops_on_strays": _loading(model, [f"{prefixes[0]}{output}.stray", *whole]) != _loading(model, whole),
    }
    for matrix in filter(names.get, names):
        found.setdefault(f"takes/{_numberless(names[matrix])}", []).append(matrix)
    found |= {f"shards/{leaf}": parts for leaf, parts in shards.items()}
    for kind in answers:
        try:
            found |= {f"{kind}/{key}": value for key, value in _under(heads, kind, names, shards).items()}
            found["kinds"].append(kind)
        except Exception:
            print(f"{type(model).__name__} under {kind}:", traceback.format_exc(limit=-2), file=sys.stderr)
    return {key: value for key, value in found.items() if value}
