"""A drafter's sizes where its weights are not at hand, or would be slow to open."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from eaglekit.drafters.alternatives import MOST_EAGLE_LAYERS
from eaglekit.drafters.layouts.describe import describe
from eaglekit.drafters.layouts.read import read_drafter
from eaglekit.drafters.layouts.table import OUR_KEY, choose_layout
from eaglekit.drafters.layouts.unsupported import is_block_drafter
from eaglekit.drafters.spec.cost import DraftCost, drafter_cost
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import (
    MISTRAL_FILE,
    MODELOPT_FILE,
    STATE_FILE,
    Checkpoint,
    open_checkpoint,
    optional_object,
    weight_files,
)
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.source import ModelName, Source, open_source, subfolder_remedy
from eaglekit.io.tensors import Tensor, from_array
from eaglekit.io.text import read_object
from eaglekit.options import Overrides

_EAGLE3_FIELDS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_states_layer_ids", "num_aux_hidden_states")


def _labels(config: Fields) -> str:
    kinds = (config.text("model_type"), config.text("speculators_model_type"), config.section(OUR_KEY).text("kind"))
    return " ".join([*config.texts("architectures"), *filter(None, kinds)]).lower()


def _is_eagle3(config: Fields) -> bool:
    """The original trainer's config differs from EAGLE-1's only by its draft vocabulary."""
    labels, nested = _labels(config), config.section("eagle_config")
    if "eagle3" in labels or nested.flag("use_aux_hidden_state"):
        return True
    if "eagle" in labels or "llama4" in labels:
        return False
    return any(home.values.get(key) for home in (config, nested) for key in (*_EAGLE3_FIELDS, "draft_vocab_size"))


def _stand_ins(*modules: str) -> dict[str, Tensor]:
    """Empty tensors: their names show the method and its layers, and every size is left to the config."""
    return {f"{module}.weight": from_array(np.zeros(0, np.float32)) for module in modules}


def _marked(checkpoint: Checkpoint) -> Checkpoint:
    """With the tensors by which its method is known."""
    if is_block_drafter(checkpoint):
        return replace(checkpoint, tensors=_stand_ins("hidden_norm", "layers.0.self_attn.q_norm"))
    return replace(checkpoint, tensors=_stand_ins("layers.0.hidden_norm" if _is_eagle3(checkpoint.config) else "fc"))


def _num_layers(flat: Checkpoint, target: Target) -> int:
    stated = flat.config.size("num_hidden_layers", limits.LAYERS) or 1
    if stated <= MOST_EAGLE_LAYERS or is_block_drafter(flat):
        return stated
    if "fc.weight" in flat.tensors and "eagle" not in _labels(flat.config):
        raise EaglekitError(
            Code.UNSUPPORTED,
            f"{flat.config.name} states {stated} layers and names no drafter, so it seems to be a whole model's.",
            "The drafter and the target may be swapped. If it is a drafter's, correct num_hidden_layers.",
        )
    return 1 if stated == target.num_layers else stated  # trainers often leave the target's count there


def _from_config(source: Source, chosen: str | None, target: Target) -> Drafter:
    names = [chosen] if chosen and chosen.endswith(".json") else ["config.json", MISTRAL_FILE]
    file = next((name for name in names if name in source.files), None)
    if not file:
        source.raise_if_unlisted()
        fix = subfolder_remedy(source) or "Give the drafter's folder, or its config file."
        raise EaglekitError(Code.BAD_FILE, f"{source.name} has no config.json.", fix)
    config = Fields(read_object(source.fetch(file)), f"{source.name}/{file}")
    marked = _marked(Checkpoint(config, {}, source=source))
    layout = choose_layout(marked, None)
    flat = layout.flatten(marked)
    layers = _stand_ins(*(f"layers.{layer}.mlp.up_proj" for layer in range(_num_layers(flat, target))))
    drafter = describe(Stored(flat.config, layout.conventions, target, {**layers, **flat.tensors}))
    return replace(drafter, quantization=read_quantization(flat.config, optional_object(source, MODELOPT_FILE)))


def _reads_headers(source: Source, chosen: str | None) -> bool:
    """A pickle would load torch. GGUF and SpecForge's checkpoint stand for a config, so they are read anywhere."""
    files = [chosen] if chosen else []
    with suppress(EaglekitError):  # a shard is missing, but the config will do
        files = files or weight_files(source)
    if any(file.endswith((".gguf", STATE_FILE)) for file in files):
        return True
    return bool(files) and all(file.endswith(".safetensors") and source.on_disk(file) for file in files)


def _from_headers(name: ModelName, target: Target) -> Drafter:
    checkpoint = open_checkpoint(name)
    try:
        return read_drafter(checkpoint, target=target).drafter
    except EaglekitError as error:
        if error.finding.code is not Code.AMBIGUOUS_LAYOUT:
            raise
    return read_drafter(checkpoint, Overrides(layout="specforge"), target).drafter  # its rival differs by a norm


def configured_cost(name: ModelName, target: Target) -> DraftCost:
    """Of a drafter's folder, config file or Hub id. No weights are downloaded; those on disk outweigh the config."""
    source, chosen = open_source(name)
    drafter = _from_headers(name, target) if _reads_headers(source, chosen) else _from_config(source, chosen, target)
    if drafter.target_hidden_size != target.hidden_size:
        raise EaglekitError(
            Code.BAD_OPTION,
            f"{name} takes hidden states of size {drafter.target_hidden_size}, "
            f"but those of {target.name} have {target.hidden_size}.",
            "Give the target that it was trained on, or state target_hidden_size in its config.",
        )
    return drafter_cost(drafter)
