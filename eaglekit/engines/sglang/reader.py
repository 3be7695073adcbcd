"""The drafter that SGLang builds. Unknown and missing tensors are both silent."""

from dataclasses import replace

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.layouts.muse import MUSE_CLASS, MUSE_TARGET, MUSE_TYPE
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import overridden
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import AS_PRINTED
from eaglekit.engines.releases.faults import family_of
from eaglekit.engines.releases.release import BlockFields, DrafterClass, Fact, Fault
from eaglekit.engines.sglang.launch import launch_window
from eaglekit.engines.sglang.serving import check_context, check_dtype, choose_format
from eaglekit.engines.sglang.sharing import embed_blocks, share_vocab_weights
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers, stated_aux_layers
from eaglekit.engines.shared.capture import capture, check_final_state, check_target_class, without_skipped_fc
from eaglekit.engines.shared.config import check_model_type, require_transformers_files, with_defaults
from eaglekit.engines.shared.coverage import stop_at_undescribed_class
from eaglekit.engines.shared.quantization import as_quantized
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.tensors import Tensor
from eaglekit.nn.patterns import AttentionPattern


def flat_config(loading: Loading) -> Fields:
    """Of the speculators layout it translates only DSpark on Qwen3, with the whole vocabulary."""
    outer = loading.checkpoint.config
    if outer.text("model_type") == MUSE_TYPE:
        vocab_size = outer.size("vocab_size") or loading.target.vocab_size
        return outer.with_values({"is_causal": outer.values.get("is_causal", False), "vocab_size": vocab_size})
    is_translated = outer.text("speculators_model_type") in loading.release.speculators_types
    if not is_translated or outer.texts("architectures") != ("DSparkDraftModel",):
        return outer
    inner = outer.section("transformer_layer_config")
    if inner.text("model_type") != "qwen3" or outer.size("draft_vocab_size") not in (None, inner.size("vocab_size")):
        predicate = "takes DSpark in the speculators layout only with qwen3 layers and the whole vocabulary."
        raise loading.stop(Code.ARCHITECTURE, predicate)
    values = {**outer.values, **inner.values, "architectures": ["DSparkDraftModel"]}
    values["target_layer_ids"] = [aux_layer - 1 for aux_layer in outer.integers("aux_hidden_state_layer_ids")]
    del values["speculators_model_type"]
    return Fields(values, outer.name)


def kept_by_blocks(config: Fields, tensors: dict[str, Tensor], block: BlockFields) -> dict[str, Tensor]:
    """It takes the target's embedding and LM head, and no token map."""
    keeps_head = block.own_head_field and config.flag(block.own_head_field)
    dropped = (EMBEDDING, TOKEN_MAP) if keeps_head else (EMBEDDING, TOKEN_MAP, HEAD)
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def check_layer_ids(loading: Loading, ids: tuple[int, ...]) -> None:
    if min(ids) < 0:
        loading.fails_to_start(
            Code.ENGINE_TAPS, "cannot capture the embeddings for a block drafter.", found=str(list(ids))
        )


def _as_ordinary_model(loading: Loading, name: str, drafter_class: DrafterClass) -> DrafterClass:
    """Such a model takes no hidden states, and finds none of a drafter's tensors."""
    predicate = f"builds an ordinary model for the name {name}, and drafts with that."
    loading.loses_acceptance(Code.ARCHITECTURE, predicate, expected=drafter_class.architectures[0], found=name)
    return replace(drafter_class, architectures=(), always={}, layer_reads={})


def _find_class(loading: Loading, config: Fields) -> DrafterClass:
    method = loading.trained.method
    classes = loading.release.classes_of(method.kind)
    registered = {name: each for each in classes for name in each.architectures}
    names = config.texts("architectures")
    if "speculators_model_type" not in config:
        for name in names:
            if name in registered:
                return registered[name]
            stop_at_undescribed_class(loading, name)
            # EAGLE-3 asks more of its class than an ordinary model has.
            if classes and not method.has_draft_vocabulary and name in loading.release.fact(Fact.SHARING):
                return _as_ordinary_model(loading, name, classes[0])
    check_model_type(loading, config)
    found = listing(names) or "no architectures"
    predicate = f"registers no {method.kind} drafter under {found}."
    if method.kind == "dspark" and "DFlashDraftModel" in names:
        predicate += " As DFLASH it would start, but drop the Markov head and read every row one late."
    raise loading.stop(Code.ARCHITECTURE, predicate, expected=next(iter(registered), "a class for it"), found=found)


def _config(loading: Loading, config: Fields, drafter_class: DrafterClass) -> Fields:
    if loading.has(Fault.OVERRIDES_REACH_DRAFTER):
        config = replace(config, values=overridden(config.values, loading.deployment.overrides))
    return with_defaults(loading, config, drafter_class)


def _with_attention(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    window = launch_window(loading.release, loading.trained, loading.target)
    if window:
        loading.warn(
            Code.ENGINE_OPTION, "applies the sliding window only with the printed command's option.", fix=AS_PRINTED
        )
    if drafter.num_layers > 1 and loading.has(Fault.ONE_LAYER):
        loading.fails_to_start(Code.ENGINE_OPTION, f"runs drafters of one layer only, not {drafter.num_layers} layers.")
    rope = replace(drafter.attention.rope, partial=config.positive("partial_rotary_factor") or 1.0)
    if isinstance(drafter.method, DFlash):
        return drafter.with_options(rope=rope)
    return drafter.with_options(rope=rope, patterns=(AttentionPattern(window),) * drafter.num_layers)


def _with_harmless_scale(loading: Loading, drafter: Drafter) -> Drafter:
    """It applies no logit_scale, but a chain of the likeliest tokens is the same at any scale."""
    scale, deployment = loading.trained.logit_scale, loading.deployment
    if scale == 1 or deployment.tree or deployment.is_drawing or isinstance(drafter.method, DFlash):
        return drafter
    loading.warn(Code.ENGINE_OPTION, f"ignores logit_scale {scale:g}, which would change a tree or sampled drafts.")
    return replace(drafter, logit_scale=scale)


def _tensors(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> dict[str, Tensor]:
    if not drafter_class.architectures:  # an ordinary model
        return {weight.name: weights.noise(weight.shape) for weight in drafter.missing_weights()}
    tensors = weights.renamed(fold_quantized(loading.checkpoint.tensors, drafter.quantization), drafter_class)
    if not drafter.method.has_draft_vocabulary:  # it then builds no map, and skips the file's
        tensors.pop(TOKEN_MAP, None)
    if drafter_class.block:
        return kept_by_blocks(loading.checkpoint.config, tensors, drafter_class.block)
    return tensors


def _muse_shift(loading: Loading, config: Fields) -> int:
    """Muse Glimmer's class takes the inputs of the layers that it is given. The runner makes up for that by name."""
    is_muse = loading.target.family == MUSE_TARGET and loading.has(Fault.TAKES_MUSE_INPUTS)
    is_named = bool({MUSE_CLASS, DFlash2.class_name}.intersection(config.texts("architectures")))
    return (is_named and (is_muse or loading.has(Fault.SHIFTS_MUSE_IDS))) - is_muse


def _asked_aux_layers(
    loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass
) -> tuple[int, ...]:
    release, target = loading.release, loading.target
    family = family_of(release, target)
    ids = stated_aux_layers(config, dict.fromkeys(drafter_class.aux_layers, 0))
    if not ids:
        return drafter.method.default_aux_layers(target)
    if drafter_class.block:
        check_layer_ids(loading, ids)
        return tuple(index + 1 + _muse_shift(loading, config) for index in ids)
    if family in release.fact(Fact.UNSHIFTED_AT_DEPTH) and max(ids) == target.num_layers:
        return ids
    if family in release.fact(Fact.SHIFTED_ONLY_FROM_ONE) and ids[0] != 1:
        return ids
    return stated_aux_layers(config, drafter_class.aux_layers)


def _take_hidden_states(loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    check_target_class(loading, takes_aux_layers=bool(drafter.method.num_aux_layers))
    if not drafter.method.num_aux_layers:
        check_final_state(loading, drafter)
        return drafter
    reaches_last = family_of(loading.release, loading.target) in loading.release.fact(Fact.CAPTURED_AFTER_LAST_LAYER)
    asked = _asked_aux_layers(loading, config, drafter, drafter_class)
    drafter = capture(loading, drafter, asked, reaches_last=reaches_last)
    return drafter if drafter_class.block else without_skipped_fc(loading, drafter)


def build(loading: Loading) -> Drafter:
    require_transformers_files(loading)
    choose_format(loading)
    config = flat_config(loading)
    drafter_class = _find_class(loading, config)
    config = _config(loading, config, drafter_class)
    drafter = _with_attention(loading, config, build_layers(loading, config, drafter_class))
    drafter = replace(drafter, quantization=read_quantization(config, loading.checkpoint.modelopt))
    drafter = _with_harmless_scale(loading, drafter)
    if drafter_class.block:  # it reads neither of these
        drafter = replace(drafter, draft_vocab_size=drafter.vocab_size, target_hidden_size=drafter.hidden_size)
    drafter = weights.load_weights(loading, drafter, _tensors(loading, drafter, drafter_class), drafter_class)
    drafter = weights.with_mask_file(loading, drafter, drafter_class)
    drafter = _take_hidden_states(loading, config, drafter, drafter_class)
    drafter = embed_blocks(loading, drafter) if drafter_class.block else share_vocab_weights(loading, config, drafter)
    check_context(loading, config)
    check_dtype(loading, config)
    return as_quantized(loading, config, drafter, drafter_class)
