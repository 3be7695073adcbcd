"""Write a tiny model: seeded weights, and over them the trained ones that are stored."""

import json
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.heads.assistant import FOLDER, Assistant
from tests.support.heads.head import Head
from tests.support.heads.layout import as_published
from tests.support.heads.models import MODELS
from tests.support.heads.seeded import seeded
from tests.support.heads.streams import StreamsHead
from tests.support.heads.target import blank, load
from tests.support.targets import save_tokenizer

TRAINED = Path(__file__).with_name("trained")
UNIT = 2**-7  # of the trained integers


def _blank_head(model, target):
    if model.assistant:
        return Assistant(model, target)
    return (StreamsHead if "mixer" in model.names else Head)(model, target)


@cache
def _blank_tensors(name):
    model = MODELS[name]
    with torch.device("meta"):
        target = blank(model.config)
        tensors = as_published(target.state_dict(), model) | _blank_head(model, target).tensors()
    return {key: each for key, each in tensors.items() if key not in target.all_tied_weights_keys}


def untrained(name):
    blanks = _blank_tensors(name).items()
    return {key: torch.tensor(seeded(name, key, each.shape), dtype=each.dtype) for key, each in blanks}


def _write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_tokenizer(folder)


def write_model(model, folder, tensors):
    apart = {key.removeprefix(f"{FOLDER}/"): each for key, each in tensors.items() if "/" in key}
    _write(folder, model.config, {key: each for key, each in tensors.items() if "/" not in key})
    if apart:
        _write(folder / FOLDER, model.assistant, apart)
    return folder


def trained(name):
    stored = load_file(TRAINED / f"{name}.safetensors")
    return untrained(name) | {key: integers * UNIT for key, integers in stored.items()}


def save_model(name, folder):
    """Gemma 4's assistant goes into the folder `assistant` inside it."""
    return write_model(MODELS[name], Path(folder), trained(name))


def load_head(model, folder):
    head = _blank_head(model, load(model.config, folder).requires_grad_(False))
    head.load(folder)
    return head
