"""transformers' tensors under the names, and in the pieces, that checkpoints have."""

import re

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


def _pieces(name, tensor):
    """transformers fuses experts, and checkpoints store them one by one."""
    if not (fused := _FUSED.fullmatch(name)):
        return {name: tensor}
    kinds = fused[2].split("_")
    return {
        f"{fused[1]}.{expert}.{kind}_proj.weight": piece
        for expert, weight in enumerate(tensor)
        for kind, piece in zip(kinds, weight.chunk(len(kinds)), strict=True)
    }


def _renamed(name, renames):
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_published(tensors, model):
    """Views, so writing to one writes to its module."""
    return {
        _renamed(name, model.renames): piece for whole in tensors.items() for name, piece in _pieces(*whole).items()
    }
