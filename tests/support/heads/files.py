"""Write a tiny model. Its weights are the same bits everywhere: seeded integers, or trained ones that are stored."""

import json
import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.heads.head import Head
from tests.support.heads.models import MODELS
from tests.support.heads.naming import as_published
from tests.support.heads.target import blank_target
from tests.support.targets import SPECIAL, TOKENS, save_tokenizer

TRAINED = Path(__file__).with_name("trained")
STEP = 2**-7  # of the trained integers
# The size of a matrix's output for an input of size 1, by a part of its name. Sharp attention keeps answers from looping.
_GAINS = {"q_proj": 2.5, "q_b_proj": 2.5, "gate.weight": 2, "o_proj": 0.6, "down_proj": 0.5}


@cache
def _shapes(name):
    model = MODELS[name]
    with torch.device("meta"):
        target = blank_target(model)
        tensors = as_published(target.state_dict(), model) | Head(model, target).tensors()
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


def _noise(seed, shape):
    """Uniform, of variance 1. numpy promises that this generator's integers never change."""
    return np.random.RandomState(zlib.crc32(seed.encode())).randint(-127, 128, shape) / 73.6


def _seeded(name, key, shape):
    """The next token depends most on the last one, but enough on the context that a head is often wrong."""
    if "embed_tokens" in key:
        return _noise(f"{name} embedding", shape)
    if key.endswith(("head.weight", "output.weight")):
        table = _noise(f"{name} output", shape) / 4
        table[: len(SPECIAL)] = table[len(TOKENS) :] = 0  # so answers are text, and never end
        return table
    noise = _noise(f"{name} {key}", shape)
    if "norm" in key and key.endswith("weight"):
        return noise / 4 + (2.5 if "q_norm" in key else 1) - MODELS[name].norms_add
    if "bias" in key or len(shape) == 1:
        return noise / 8
    return noise * next((gain for part, gain in _GAINS.items() if part in key), 1) / math.sqrt(shape[-1])


def write_model(name, folder, trained):
    tensors = {key: torch.tensor(_seeded(name, key, shape)).float() for key, shape in _shapes(name).items()}
    tensors |= {key: integers.float() * STEP for key, integers in trained.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(MODELS[name].config, indent=2))
    save_tokenizer(folder)
    return folder


def save_model(name, folder):
    return write_model(name, Path(folder), load_file(TRAINED / f"{name}.safetensors"))
