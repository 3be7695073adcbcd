"""The drafter that vLLM builds from a checkpoint."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase

from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.latent import LatentAttention, latent_scale
from eaglekit.drafters.spec.weights import HEAD, TOKEN_MAP
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.faults import loses_key_norms, runs_older_runner
from eaglekit.engines.releases.release import DrafterClass, Fact, Fault
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers, stated_aux_layers
from eaglekit.engines.shared.capture import capture, check_final_state, check_target_class
from eaglekit.engines.shared.config import check_model_type, require_transformers_files, translated, with_defaults
from eaglekit.engines.shared.coverage import stop_at_undescribed_class
from eaglekit.engines.vllm.config import flat_config
from eaglekit.engines.vllm.serving import check_serving
from eaglekit.engines.vllm.sharing import choose_embedding, choose_head
from eaglekit.engines.vllm.speculators import is_translated
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.quantization.folding import fold_quantized

_PREFIXES = {"eagle": "Eagle", "eagle3": "Eagle3", "dflash": "DFlash"}


def _check_runner(loading: Loading) -> None:
    trained = loading.trained
    if loading.has(Fault.NEEDS_NEWER_RUNNER) and runs_older_runner(loading.release, trained, loading.target):
        loading.fails_to_start(Code.ENGINE_OPTION, f"runs {trained.method.title} only with the runner that GPUs use.")


def _check_anchor_row(loading: Loading, config: Fields) -> None:
    if loading.has(Fault.REFUSES_ANCHOR_ROW) and config.section("dflash_config").flag("sample_from_anchor"):
        loading.fails_to_start(Code.ENGINE_OPTION, "refuses sample_from_anchor: true under dflash_config.")


def _check_key_norms(loading: Loading, drafter: Drafter) -> None:
    if loses_key_norms(loading.release, drafter):
        fix = f"The fault is in a CPU kernel: serve it on a GPU, and name {loading.release.number}+gpu."
        loading.loses_acceptance(Code.ENGINE_OPTION, "gives every layer's context the first layer's k_norm.", fix=fix)


def check_block_drafter(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    _check_anchor_row(loading, config)
    _check_key_norms(loading, drafter)
    if isinstance(drafter.method, DFlash2):  # its selector takes the head's rows for token ids
        return drafter.without(TOKEN_MAP)
    if isinstance(drafter.method, DSpark) and drafter.draft_vocab_size != loading.target.vocab_size:
        return weights.leave_uninitialised(loading, drafter, [HEAD])  # it shares only a head of the same size
    return drafter


def _translate_mistral(loading: Loading) -> None:
    if not any(fnmatchcase(file, "consolidated*.safetensors") for file in loading.checkpoint.files):
        raise loading.stop(Code.ENGINE_CONFIG, "reads params.json only beside consolidated.safetensors.")
    loading.checkpoint = translated(loading.checkpoint)


def _find_class(loading: Loading, config: Fields) -> DrafterClass:
    """vLLM prefixes each name with the method's, and takes the first that it has registered."""
    kind = loading.trained.method.kind
    prefix, classes = _PREFIXES.get(kind, ""), loading.release.classes_of(kind)
    registered = {name: each for each in classes for name in (*each.architectures, *each.other_names)}
    sought = []
    for stated in config.texts("architectures"):
        name = stated if stated in registered or stated.startswith(prefix) else prefix + stated
        if name in registered:
            return registered[name]
        if classes and (kind, name) == ("dspark", "DSparkDraftModel"):
            predicate = f"takes {name} for DeepSeek-V4's drafter, whose fields this config lacks."
            raise loading.stop(Code.ARCHITECTURE, predicate, expected="Qwen3DSparkModel", found=name)
        stop_at_undescribed_class(loading, name)
        sought.append(name if stated in loading.release.fact(Fact.TARGETS) else stated)  # it resolves that first
    check_model_type(loading, config)
    found = listing(sought) or "no architectures"
    predicate = f"looks for {found}, which it does not register."
    trained = loading.trained
    raise loading.stop(Code.ARCHITECTURE, predicate, expected=trained.method.architecture(trained), found=found)


def _check_config(loading: Loading, config: Fields, drafter: Drafter) -> None:
    all_layers = loading.target.num_layers + drafter.num_layers
    if loading.has(Fault.INDEXES_LAYER_TYPES) and 0 < len(config.texts("layer_types")) < all_layers:
        loading.fails_to_start(
            Code.ENGINE_CONFIG, "indexes layer_types past the target's layers, which is out of bounds."
        )
    if loading.has(Fault.NEEDS_DENSE_LLAMA4) and not (
        config.size("draft_vocab_size") and config.values.get("moe_layers") == []
    ):
        loading.fails_to_start(
            Code.ENGINE_CONFIG, "needs draft_vocab_size and an empty moe_layers in a Llama 4 drafter."
        )


def _check_latent_scale(loading: Loading, drafter: Drafter) -> None:
    own, text = drafter.attention, loading.target.text
    if not isinstance(own, LatentAttention) or not loading.has(Fault.SHARES_LATENT_SCALE):
        return
    if own.num_heads != loading.target.num_heads or text.size("kv_lora_rank") != own.kv_lora_rank:
        return
    scaling = text.section("rope_scaling" if text.values.get("rope_scaling") else "rope_parameters")
    if not math.isclose(own.scale, latent_scale(own.query_dim, scaling)):
        predicate = "runs the drafter over a prompt at the target's attention scale, which eaglekit does not model."
        loading.is_not_covered(predicate)


def _unbuilt_vocab_weights(loading: Loading, drafter: Drafter) -> list[str]:
    unbuilt = []
    is_full = drafter.draft_vocab_size == loading.target.vocab_size
    if not drafter.method.has_draft_vocabulary or (is_full and loading.has(Fault.NO_MAP_FOR_FULL_VOCABULARY)):
        unbuilt.append(TOKEN_MAP)
    if not drafter.method.keeps_head:
        unbuilt.append(HEAD)
    return unbuilt


def _load(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    tensors = weights.renamed(fold_quantized(loading.checkpoint.tensors, drafter.quantization), drafter_class)
    if drafter_class.aux_switch and not drafter.method.num_aux_layers:  # it then builds no fc, and skips the file's
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
    if drafter.method.interleaves_rotation:
        tensors = reorder_pairs(tensors, drafter.attention.head_dim, interleave=False)
    if extra := listing(name for name in _unbuilt_vocab_weights(loading, drafter) if name in tensors):
        loading.fails_to_start(Code.ENGINE_TENSOR, f"has no parameter for {extra} in this drafter.", found=extra)
    layers = {name.split(".")[1] for name in tensors if name.startswith("layers.")}
    if unbuilt := listing(sorted(layers - set(map(str, range(drafter.num_layers))))):
        loading.fails_to_start(Code.ENGINE_TENSOR, f"builds no layer {unbuilt}, for which the files hold tensors.")
    for name in (f"layers.{layer}.hidden_norm.weight" for layer in range(1, drafter.num_layers)):  # loaded, but idle
        if name in tensors and tensors[name].shape != (drafter.hidden_size,):
            predicate = f"builds {name} as {[drafter.hidden_size]}, not {list(tensors[name].shape)}."
            loading.fails_to_start(Code.ENGINE_TENSOR, predicate)
    return weights.load_weights(loading, drafter, tensors, drafter_class)


def _asked_aux_layers(loading: Loading, config: Fields, drafter_class: DrafterClass) -> tuple[int, ...]:
    release, target = loading.release, loading.target
    fields, read = drafter_class.aux_layers, release.fact(Fact.AUX_LAYER_FIELDS)
    if runs_older_runner(release, loading.trained, target):
        fields, read = drafter_class.older_aux_layers, release.fact(Fact.OLDER_AUX_LAYER_FIELDS)
    if "dflash_config" in read:
        read |= {"dflash_config.target_layer_ids"}
    return (
        stated_aux_layers(config, {path: shift for path, shift in fields.items() if path in read})
        or target.default_aux_layers
    )


def _take_hidden_states(loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    check_target_class(loading, takes_aux_layers=bool(drafter.method.num_aux_layers))
    if drafter.method.num_aux_layers:
        asked = _asked_aux_layers(loading, config, drafter_class)
        return capture(loading, drafter, asked, reaches_last=not loading.has(Fault.MISSES_LAST_LAYER))
    if drafter_class.aux_switch and loading.has(Fault.ALWAYS_CAPTURES):
        predicate = "does not read use_aux_hidden_state, and gives three states to a drafter that takes one."
        loading.fails_to_draft(Code.ENGINE_TAPS, predicate)
    check_final_state(loading, drafter)
    return drafter


def build(loading: Loading) -> Drafter:
    require_transformers_files(loading)
    if loading.checkpoint.is_mistrals:
        _translate_mistral(loading)
    _check_runner(loading)
    config = flat_config(loading)
    drafter_class = _find_class(loading, config)
    config = with_defaults(loading, config, drafter_class, is_bare=is_translated(loading.checkpoint.config))
    drafter = replace(
        build_layers(loading, config, drafter_class),
        logit_scale=config.positive("logit_scale") or 1.0,
        quantization=read_quantization(config, loading.checkpoint.modelopt),
    )
    _check_config(loading, config, drafter)
    _check_latent_scale(loading, drafter)
    drafter = _load(loading, drafter, drafter_class)
    drafter = weights.with_mask_file(loading, drafter, drafter_class)
    if drafter_class.block:
        drafter = check_block_drafter(loading, config, drafter)
    drafter = _take_hidden_states(loading, config, drafter, drafter_class)
    drafter = choose_embedding(loading, drafter)
    drafter = choose_head(loading, drafter)
    weights.check_token_map(loading, drafter)
    return check_serving(loading, config, drafter, drafter_class)
