"""The target without its layers: its embedding, its LM head and its final norm. It is all that a recording from a
server needs."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.safetensors import read_safetensors, write_safetensors
from eaglekit.io.formats.torch import read_torch
from eaglekit.io.local import Folder
from eaglekit.target.load.build import empty_model
from eaglekit.target.load.deferred import deferred
from eaglekit.target.model import final_norm, scaled_logits

_ELSEWHERE = re.compile(r"\.\d+\.|vis(ion|ual)|audio|mtp|project")  # norms of the same name, in other parts of a model


def with_local_vocab_weights(target: Target, folder: Path) -> Target:
    """Tables on the Hub are read by range, into this folder, so that their shards are never downloaded."""
    embedding, head = target.require("embedding"), target.require("head")
    if not (embedding.remote or head.remote):
        return target
    vocab_weights = {"embed_tokens.weight": embedding} | ({} if head is embedding else {"lm_head.weight": head})
    write_safetensors(folder / "tables.safetensors", vocab_weights)
    copies, _ = read_safetensors(Folder(folder, ()), "tables.safetensors")
    others = {name: tensor for name, tensor in target.tensors().items() if tensor not in vocab_weights.values()}
    return replace(target, tensors=lambda: others | copies)


def _load_final_norm(target: Target, config: Any, *, trusted: bool) -> Any:
    """transformers' own module, since families differ in what a norm does with its weight."""
    model = empty_model(target, config, trusted=trusted)
    norm = final_norm(model, target)
    leaf = next((name for name, module in model.named_modules() if module is norm), "").rpartition(".")[2]
    weights = {}
    for part in norm.state_dict() if leaf else ["weight"]:
        names = [name for name in target.tensors() if name.endswith(f".{leaf}.{part}") and not _ELSEWHERE.search(name)]
        if len(names) != 1:
            message = f"The final norm of {target.name} was not found among its tensors."
            raise EaglekitError(Code.UNSUPPORTED, message, "Record without --server.")
        weights[part] = read_torch(target.tensors()[names[0]]).float()
    norm.load_state_dict(weights, assign=True)
    return norm.requires_grad_(False)


@dataclass(frozen=True, slots=True)
class LmHead:
    """The target's final norm and LM head, in float32 on the CPU."""

    norm: Any
    weight: Tensor
    config: Any

    def final_states(self, last_layer_output: Tensor) -> Tensor:
        states: Tensor = self.norm(last_layer_output.float())
        return states

    def logits(self, states: Tensor) -> Tensor:
        return scaled_logits(torch.nn.functional.linear(states, self.weight), self.config)


def load_lm_head(target: Target, config: Any, *, trusted: bool) -> LmHead:
    head = deferred("lm_head.weight", target.require("head"), target.quantization).float()
    return LmHead(_load_final_norm(target, config, trusted=trusted), head, config.get_text_config())
