"""Untrained weights, which are the same bits everywhere.

The next token depends most on the last one, but enough on the context that a head is often wrong.
"""

import math
import re
import zlib

import numpy as np

from tests.support.heads.models import MODELS
from tests.support.targets import SPECIAL, TOKENS

SHARPNESS = 2.5  # of attention, which keeps answers from looping
# The size of a matrix's output for an input of size 1.
_GAINS = {r"q_(b_)?proj": SHARPNESS, r"\.gate\.": 2, "o_proj|wo_b": 0.6, "down_proj": 0.5}


def _generator(seed):
    """numpy promises that its integers never change."""
    return np.random.RandomState(zlib.crc32(seed.encode()))


def _noise(seed, shape):
    """Uniform, of variance 1."""
    return _generator(seed).randint(-127, 128, shape) / 73.6


def _output_layer(seed, shape):
    """Answers are text, and never end."""
    table = _noise(seed, shape) / math.sqrt(shape[-1])
    table[: len(SPECIAL)] = table[len(TOKENS) :] = 0
    return table


def _gemma_norm(key, noise):
    """Its attention is not scaled, its norms follow its blocks, and its tied tables would repeat a token for ever."""
    if key.endswith("language_model.norm.weight"):
        return noise
    return (1 + noise / 4) * (0.3 if re.search("q_norm|post_", key) else 1)


def seeded(name, key, shape):
    model = MODELS[name]
    seed = name + model.seed
    noise = _noise(f"{seed} {key}", shape)
    if key.endswith("token_ordering"):
        return _generator(seed).permutation(shape[0])
    if re.search(r"(head|output)\.weight", key) or (model.assistant and "embed_tokens" in key):
        return _output_layer(f"{seed} output", shape)
    if re.search(r"embed_tokens|embed(dings)?\.weight", key):
        return _noise(f"{seed} embedding", shape)
    if re.search(r"norm\w*(\.\d)?\.weight", key):
        if model.assistant:
            return _gemma_norm(key, noise)
        return noise / 4 + (SHARPNESS if "q_norm" in key else 1) - model.norms_add
    if key.endswith(("layer_scalar", "_scale")):
        return 1 + noise / 8
    if "sink" in key:
        return 3 + noise
    if "bias" in key or len(shape) == 1:
        return noise / 8
    return noise * next((gain for part, gain in _GAINS.items() if re.search(part, key)), 1) / math.sqrt(shape[-1])
