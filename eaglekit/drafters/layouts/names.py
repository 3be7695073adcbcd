"""Tensor names. Trainers wrap the model and name its layers in their own ways; each weight lists its other names."""

import re
from collections.abc import Mapping

import numpy as np

from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.spec.stored import Stored
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import Tensor, take_rows

_PREFIXES = {
    re.compile(r"^((module|_orig_mod|draft_model|eagle_module|model)\.)+"): "",
    re.compile(r"^midlayer\.(\d+)\."): r"layers.\1.",
    re.compile(r"^(midlayer|transformer)\."): "layers.0.",
    re.compile(r"\.feed_forward\."): ".mlp.",
}
_NOT_WEIGHTS = {
    re.compile(r"(^|\.)rotary_emb\."): "a rotary cache, which is computed from the config",
    re.compile(r"^verifier(_norm|_lm_head)?\."): "a copy of the target, used only in training",
    re.compile(r"\.[kv]_scale$"): "a scale for a quantized cache",
}
_QUERIES_AND_KEYS = re.compile(r"\.[qk]_proj\.(weight|bias)$")


def without_prefixes(name: str) -> str:
    for pattern, canonical in _PREFIXES.items():
        name = pattern.sub(canonical, name)
    return name


def add_tensors(stored: Stored, tensors: Mapping[str, Tensor]) -> None:
    """Under their canonical names."""
    aliases = {alias: name for method in METHODS.values() for alias, name in method.aliases().items()}
    for stored_name, tensor in sorted(tensors.items()):
        name = without_prefixes(stored_name)
        name = aliases.get(name, name)
        reasons = [reason for pattern, reason in _NOT_WEIGHTS.items() if pattern.search(name)]
        if reasons:
            stored.dropped[stored_name] = reasons[0]
        elif name in stored.tensors:
            both = f"{stored.stored_names[name]} and {stored_name}"
            message = f"The checkpoint has a duplicate tensor: {both} name the same weight."
            raise EaglekitError(Code.BAD_FILE, message, "Remove the stale one.")
        else:
            stored.tensors[name] = tensor
            stored.stored_names[name] = stored_name


def reorder_pairs(tensors: Mapping[str, Tensor], head_dim: int, *, interleave: bool) -> dict[str, Tensor]:
    """Reorder each head's q and k rows between half-split pairs and the neighbouring pairs of GGUF and Llama 4."""
    reordered = dict(tensors)
    if head_dim % 2:
        return reordered
    within_head = np.arange(head_dim).reshape((2, -1) if interleave else (-1, 2)).T.reshape(-1)
    for name, tensor in tensors.items():
        if _QUERIES_AND_KEYS.search(name) and tensor.nbytes and not tensor.rows % head_dim:
            head_starts = np.arange(0, tensor.rows, head_dim)
            reordered[name] = take_rows(tensor, (head_starts[:, None] + within_head).reshape(-1))
    return reordered
