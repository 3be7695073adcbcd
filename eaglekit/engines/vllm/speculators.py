"""The flat config that vLLM makes of the speculators layout."""

from eaglekit.drafters.dflash2.config import SIZE_FIELDS
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import Fact, Fault, matches
from eaglekit.findings import Code
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json

_DSPARK_FIELDS = ("mask_token_id", "markov_rank", "markov_head_type")
_ALWAYS_REPLACED = ("norm_before_fc", "fc_norm", "norm_output")  # in the inner config, by the outer one's or by false
_ROPE_KEYS = ("rope_parameters", "rope_scaling")


def is_translated(outer: Fields) -> bool:
    model_type = outer.text("model_type")
    return model_type == "speculators" or (model_type is None and outer.values.get("speculators_config") is not None)


def _with_later_rope_key(inner: Fields) -> Fields:
    """In transformers 5 the two are one attribute, which vLLM sets in the order of the file. A null counts too."""
    earlier = [key for key in inner.values if key in _ROPE_KEYS][:-1]
    return inner.with_values(dict.fromkeys(earlier))


def _copied(outer: Fields, *keys: str) -> Json:
    return {key: outer.values[key] for key in keys if outer.values.get(key) is not None}


def _eagle3(loading: Loading, outer: Fields, model_type: str) -> Json:
    known = loading.release.speculators_layers
    architectures = [name for pattern, name in known.items() if matches(model_type, (pattern,))]
    if not architectures:
        predicate = f"needs a {' or '.join(known)} layer in the speculators layout, not {model_type}."
        raise loading.stop(Code.ARCHITECTURE, predicate)
    taken = loading.release.fact(Fact.SPECULATORS_FIELDS)
    values = {key: outer.values.get(key) for key in taken if outer.values.get(key) or key in _ALWAYS_REPLACED}
    return values | {
        "architectures": architectures[:1],
        "norm_before_residual": outer.values.get("norm_before_residual", True),
    }


def _dflash(loading: Loading, outer: Fields, kind: str) -> Json:
    nested = _copied(outer, "mask_token_id", "sample_from_anchor", *SIZE_FIELDS)
    nested["target_layer_ids"] = [aux_layer - 1 for aux_layer in outer.integers("aux_hidden_state_layer_ids")]
    if loading.has(Fault.FORCES_CAUSAL_BLOCKS):
        nested["causal"] = outer.flag("sliding_window_non_causal") is False
    return {
        "architectures": ["DFlash2DraftModel" if kind == "dflash2" else "DFlashDraftModel"],
        "dflash_config": nested,
    }


def _dspark(loading: Loading, outer: Fields) -> Json:
    anchor = bool(outer.flag("sample_from_anchor")) and not loading.has(Fault.IGNORES_SPECULATORS_ANCHOR)
    return _copied(outer, *_DSPARK_FIELDS) | {
        "architectures": ["Qwen3DSparkModel"],
        "sample_from_anchor": anchor,
        "dspark_bonus_anchor": not anchor,
    }


def from_speculators(loading: Loading, outer: Fields) -> Fields:
    kind, inner = outer.text("speculators_model_type") or "", outer.section("transformer_layer_config")
    if kind not in loading.release.speculators_types:
        raise loading.stop(Code.ARCHITECTURE, f"rejects the speculators type {kind or None}.")
    model_type = inner.text("model_type") or "llama"
    if kind == "eagle3":
        values = _eagle3(loading, outer, model_type)
    else:
        values = _dspark(loading, outer) if kind == "dspark" else _dflash(loading, outer, kind)
        values["eagle_aux_hidden_state_layer_ids"] = outer.integers("aux_hidden_state_layer_ids")
        values |= _copied(outer, "target_hidden_size")
    if loading.release.transformers >= 5:
        inner = _with_later_rope_key(inner)
    values |= _copied(outer, "quantization_config")
    return inner.with_values(values | {"model_type": model_type, "draft_vocab_size": outer.size("draft_vocab_size")})
