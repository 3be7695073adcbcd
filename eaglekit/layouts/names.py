"""Tensor names: every trainer's spelling of each canonical name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from eaglekit.files.tensors import Tensor, take_rows
from eaglekit.findings import Code, EaglekitError

_WRAPPERS = re.compile(r"^((module|_orig_mod|draft_model|eagle_module|model)\.)+")
_RENAMES = [
    (re.compile(pattern), canonical)
    for pattern, canonical in (
        (r"^midlayer\.(\d+)\.", r"layers.\1."),
        (r"^(midlayer|transformer)\.", "layers.0."),
        (r"\.feed_forward\.", ".mlp."),
        (r"^fusion_fc\.", "fc."),
        (r"^(embed|embedding)_layernorm\.", "embedding_norm."),
        (r"^hidden_layernorm\.", "layers.0.input_layernorm."),
        (r"^(pre_)?lm_head_layernorm\.", "norm."),
        (r"^aux_norm_low\.", "fc_norm.0."),
        (r"^aux_norm_mid\.", "fc_norm.1."),
        (r"^aux_norm_high\.", "fc_norm.2."),
    )
]
_NOT_WEIGHTS = (
    (re.compile(r"(^|\.)rotary_emb\."), "a rotary cache, which is computed from the config"),
    (re.compile(r"^verifier(_norm|_lm_head)?\."), "a copy of the target, used only in training"),
    (re.compile(r"\.[kv]_scale$"), "a scale for a quantized cache"),
)


@dataclass(frozen=True, slots=True)
class Named:
    tensors: dict[str, Tensor]  # by canonical name
    stored: dict[str, str]  # the name in the files, by canonical name
    dropped: dict[str, str]  # the reason, by the name in the files

    def drop(self, name: str, reason: str) -> None:
        if self.tensors.pop(name, None):
            self.dropped[self.stored.pop(name, name)] = reason

    def rename(self, name: str, canonical: str) -> None:
        self.tensors[canonical], self.stored[canonical] = self.tensors.pop(name), self.stored.pop(name)


def canonical_name(name: str) -> str:
    name = _WRAPPERS.sub("", name)
    for pattern, canonical in _RENAMES:
        name = pattern.sub(canonical, name)
    return name


def name_tensors(tensors: Mapping[str, Tensor]) -> Named:
    named = Named({}, {}, {})
    for stored, tensor in sorted(tensors.items()):
        name = canonical_name(stored)
        if reason := next((reason for pattern, reason in _NOT_WEIGHTS if pattern.search(name)), None):
            named.dropped[stored] = reason
        elif name in named.tensors:
            raise EaglekitError(
                Code.BAD_FILE,
                f"The checkpoint has a duplicate tensor: {named.stored[name]} and {stored} name the same weight.",
                "Remove the stale one.",
            )
        else:
            named.tensors[name], named.stored[name] = tensor, stored
    return named


def reorder_pairs(tensors: Mapping[str, Tensor], head_dim: int, *, interleave: bool) -> dict[str, Tensor]:
    """Reorder each head's q and k rows between half-split pairs and the neighbouring pairs of GGUF and Llama 4."""
    order = np.arange(head_dim - head_dim % 2).reshape((2, -1) if interleave else (-1, 2)).T.reshape(-1)

    def reordered(name: str, tensor: Tensor) -> Tensor:
        if not re.search(r"\.[qk]_proj\.(weight|bias)$", name) or head_dim % 2 or tensor.rows % head_dim:
            return tensor
        return take_rows(tensor, (np.arange(0, tensor.rows, head_dim)[:, None] + order).reshape(-1))

    return {name: reordered(name, tensor) if tensor.nbytes else tensor for name, tensor in tensors.items()}
