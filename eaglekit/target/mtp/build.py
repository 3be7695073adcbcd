"""Build one module of a head as a model of its family that has only that module's layers.

transformers then fuses its experts and renames its tensors as it does the target's, and reads none of them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from eaglekit.drafters.mtp.families import Family, Parts
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.spec.target import Target, describe_target
from eaglekit.io import limits
from eaglekit.io import tensors as lazy
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.nn.device import Placement
from eaglekit.target.attention import ATTENTION, register_attention
from eaglekit.target.load.build import empty_model, load_config, model_from_weights, unread_weights
from eaglekit.target.load.deferred import deferred
from eaglekit.target.model import final_norm, language_model

# Lists with an entry for each layer. A head's are in a list of their own, or follow the model's, or else are its first.
_BY_LAYER = ("layer_types", "swiglu_limits", "swiglu_limits_shared", "rope_theta", "partial_rotary_factors")
_OF_THE_WHOLE = ("per_layer_config", "hybrid_override_pattern", "layers_block_type", "compress_ratios")
_EXPERTS = re.compile(r"\.(experts|moe)\.")


def _always_rotating(model: Target, module: int, fields: Json) -> Json:
    """EXAONE's layers rotate only if they slide. Its head always does, so full attention is a window without end."""
    window = next(iter(model.text.integers("mtp_sliding_windows")[module:]), None) or model.text.size("sliding_window")
    is_full = fields.get("layer_types") == ["full_attention"]
    return {"layer_types": ["sliding_attention"], "sliding_window": limits.DIMENSION if is_full else window}


def _layer_fields(model: Target, family: Family, module: int, *, has_experts: bool, as_first_layer: bool) -> Json:
    text = model.text.values
    fields = {key: value for key, value in text.items() if key not in _OF_THE_WHOLE}
    for key in _BY_LAYER:
        if isinstance(entries := text.get(key), list):
            own = entries if as_first_layer else text.get(f"mtp_{key}")
            own = own if isinstance(own, list) and own else entries[model.num_layers :] or entries
            fields[key] = own[module : module + 1]
    fields |= {"num_hidden_layers": len(family.parts.layers), "num_nextn_predict_layers": 0}
    fields |= {"first_k_dense_replace": int(not has_experts), "mlp_only_layers": [] if has_experts else [0]}
    fields |= {"decoder_sparse_step": 1, "mlp_layer_types": ["sparse" if has_experts else "dense"], **family.layer}
    if family.name == "exaone" and not as_first_layer:
        fields |= _always_rotating(model, module, fields)
    return fields


def _of_one_module(model: Target, fields: Json) -> Target:
    config = model.config.values
    values = {**config, "text_config": fields} if config.get("text_config") else fields
    modelopt = model.quantization.modelopt if model.quantization else None
    return describe_target(f"{model.name} (its MTP head)", Fields(values, model.config.name), modelopt=modelopt)


def _names_in_model(family: Family, parts: Parts, stored: Mapping[str, lazy.Tensor], empty: Any, small: Target) -> Json:
    """For each stored tensor that lies in the model's layers, last norm or mixer of streams."""
    paths = {module: path for path, module in empty.named_modules()}
    text = language_model(empty, small)
    homes = {start: f"{paths[layer]}." for start, layer in zip(parts.layers, text.layers, strict=True)}
    if parts.last_norm:
        homes = {parts.last_norm: f"{paths[final_norm(empty, small)]}."} | homes
    if parts.mixer:
        homes = {parts.mixer: f"{paths[text.hc_head]}.hc_"} | homes
    outside = tuple(filter(None, (parts.embedding_norm, parts.state_norm, *parts.projections, parts.output)))
    names = {}
    for name in stored:
        start = next((start for start in homes if name.startswith(start)), None)
        if start and not name.startswith((*outside, *filter(None, [parts.embedding]))):
            rest = name.removeprefix(start)
            for theirs, ours in family.renames.items():
                rest = rest.replace(theirs, ours)
            names[name] = homes[start] + rest
    return names


def build_module(
    head: Head, module: int, stored: Mapping[str, lazy.Tensor], maths: Maths, placement: Placement
) -> tuple[Any, Any]:
    """Gives the language model and its final norm, which is the head's last. `stored` has quantized modules folded."""
    assert head.family
    model, family, parts = head.model, head.family, head.parts(module)
    has_experts = any(_EXPERTS.search(name) for name in stored if name.startswith(parts.layers))
    fields = _layer_fields(model, family, module, has_experts=has_experts, as_first_layer=maths.attends_as_first_layer)
    small = _of_one_module(model, fields)
    config = load_config(small, Path(), trusted=False)
    empty = empty_model(small, config, trusted=False)
    names = _names_in_model(family, parts, stored, empty, small)
    weights: dict[str, Tensor] = {
        ours: deferred(name, stored[name], model.quantization) for name, ours in names.items()
    }
    loaded = model_from_weights(
        small, config, unread_weights(empty, language_model(empty, small).layers) | weights, placement
    )
    text = language_model(loaded, small)
    register_attention()
    text.config._attn_implementation = ATTENTION
    return text, final_norm(loaded, small)
