"""transformers' tensors under the names, and in the pieces, that checkpoints have. All are views."""

import re

_EXPERTS = re.compile(r"(.*\.experts)\.(\w+_proj)")


def _halves(name, tensor):
    if "gate_up_proj" not in name:
        return {name: tensor}
    gate, up = tensor.chunk(2, -2)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _by_expert(name, tensor, model):
    if not (found := _EXPERTS.fullmatch(name)):
        return {name: tensor}
    if model.config["model_type"] == "step3p7":  # the only one that stacks them
        return {f"{name}.weight": tensor}
    return {f"{found[1]}.{expert}.{found[2]}.weight": weight for expert, weight in enumerate(tensor)}


def _renamed(name, model):
    for pattern, replacement in model.renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _pieces(name, tensor, model):
    if model.config["model_type"] == "qwen3_5_moe" and name.startswith("model."):  # only its head's experts are apart
        return [(name, tensor)]
    return [piece for half in _halves(name, tensor).items() for piece in _by_expert(*half, model).items()]


def as_published(tensors, model):
    return {_renamed(name, model): piece for whole in tensors.items() for name, piece in _pieces(*whole, model)}
