"""Quantized modules as their own libraries wrote them, with what those libraries compute from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

FOLDER = Path(__file__).parent
MODULE = "model.layers.0.mlp.down_proj"


@dataclass
class Case:
    config: dict
    tensors: dict  # by their names in a checkpoint
    outputs: torch.Tensor  # of the library's weight, for `probe`
    dtype: str = "float32"  # that the library rounds its weight to
    modelopt: dict | None = None
    library: str = field(default="", repr=False)


def probe(inputs):
    """Two inputs, no two of whose numbers are alike."""
    return torch.cos(torch.arange(2.0 * inputs, dtype=torch.float64) ** 2).view(inputs, 2).float()


def save(library, version, cases):
    tensors, notes = {}, {}
    for name, case in cases.items():
        stored = case.tensors | {"outputs": case.outputs}
        tensors |= {f"{name}/{key}": value.detach().clone().contiguous() for key, value in stored.items()}
        notes[name] = {"config": case.config, "dtype": case.dtype, "modelopt": case.modelopt}
    metadata = {"cases": json.dumps(notes, separators=(",", ":"))}
    save_file(tensors, FOLDER / f"{library}-{version}.safetensors", metadata)


def load():
    """By library and case."""
    cases = {}
    for path in sorted(FOLDER.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name, notes in json.loads(file.metadata()["cases"]).items():
                keys = [key for key in file.keys() if key.startswith(f"{name}/")]  # noqa: SIM118
                tensors = {key.removeprefix(f"{name}/"): file.get_tensor(key) for key in keys}
                library = path.stem.rpartition("-")[0]
                case = Case(tensors=tensors, outputs=tensors.pop("outputs"), library=path.stem, **notes)
                cases[f"{library} {name}"] = case
    return cases
