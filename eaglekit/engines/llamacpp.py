"""The drafter that llama.cpp builds from a GGUF file, and the command that serves it."""

import os
import shlex
from dataclasses import replace
from typing import cast

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.layouts.gguf import flatten_gguf
from eaglekit.drafters.layouts.gguf_blocks import DEFAULT_BLOCK_SIZE
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, TOKEN_MAP
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.reading import Stop
from eaglekit.engines.releases.faults import family_of
from eaglekit.engines.releases.release import DrafterClass, Fact, Release
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers, stated_aux_layers
from eaglekit.engines.shared.coverage import without_class
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint

_NUM_AUX_LAYERS = 3
_SAMPLING_FLAGS = {"temperature": "--temp", "top_k": "--top-k", "top_p": "--top-p", "min_p": "--min-p"}  # none is off


def _flat_checkpoint(loading: Loading) -> Checkpoint:
    stored = loading.checkpoint if loading.checkpoint.container == "gguf" else loading.checkpoint.gguf
    if stored is None:
        raise loading.out_of_scope("loads only GGUF files.", "Convert it with --engine llamacpp.")
    flat = flatten_gguf(stored)
    vocab_size = flat.config.size("vocab_size") or loading.target.vocab_size
    return replace(flat, config=flat.config.with_values({"hidden_act": "silu", "vocab_size": vocab_size}))


def _check_aux_layers(loading: Loading, drafter: Drafter) -> None:
    target, aux_layers = loading.target, drafter.method.aux_layers
    in_range = all(0 <= aux_layer <= target.num_layers for aux_layer in aux_layers)
    if not in_range or drafter.target_hidden_size != target.hidden_size:
        predicate = f"cannot take layers {list(aux_layers)} of width {drafter.target_hidden_size} from it."
        loading.fails_to_start(Code.ENGINE_TAPS, predicate)
    family = family_of(loading.release, target)
    misses_last = family and family not in loading.release.fact(Fact.CAPTURED_AFTER_LAST_LAYER)
    if misses_last and isinstance(drafter.method, DFlash) and target.num_layers in aux_layers:
        predicate = f"cannot give a block drafter the output of the last layer of a {target.family} target."
        loading.crashes(Code.ENGINE_TAPS, predicate)


def _build_eagle3(loading: Loading, flat: Checkpoint, drafter_class: DrafterClass, num_aux_layers: int) -> Drafter:
    if num_aux_layers != _NUM_AUX_LAYERS:
        predicate = f"needs exactly {_NUM_AUX_LAYERS} auxiliary layers, not {num_aux_layers}."
        raise loading.stop(Code.ENGINE_TAPS, predicate, expected=str(_NUM_AUX_LAYERS), found=str(num_aux_layers))
    drafter = build_layers(loading, flat.config, drafter_class)
    if drafter.num_layers != 1:
        raise loading.stop(Code.ENGINE_OPTION, f"runs drafters of one layer only, not {drafter.num_layers} layers.")
    return drafter


def _check_block_size(loading: Loading, stated: Fields, method: DFlash) -> None:
    """It drafts no more than the file's block holds, whatever it is asked for."""
    rows, k = stated.size("dflash.block_size"), loading.deployment.k
    if not rows and type(method) is not DFlash:
        loading.fails_to_start(Code.ENGINE_CONFIG, f"needs dflash.block_size for {method.title}.")
    most = replace(method, block_size=rows or DEFAULT_BLOCK_SIZE).trained_k
    if most and k > most:
        loading.is_not_covered(f"would draft {most} tokens in a round, not {k}.", f"Pass -k {most}.")


def _check_windows(loading: Loading, drafter: Drafter) -> None:
    """Its window bounds only the earlier rows."""
    rows = cast("DFlash", drafter.method).rows_for(loading.deployment.k)
    if any(each.bidirectional and each.window and each.window < rows for each in drafter.attention.patterns):
        loading.is_not_covered(f"lets a row see later rows past its window, in a block of {rows}.")


def _check_heads(loading: Loading, drafter: Drafter) -> Drafter:
    method = drafter.method
    if (
        isinstance(method, DFlash2)
        and (needed := method.selector_top_k * (method.selector_top_k + 1)) > drafter.hidden_size
    ):
        predicate = (
            f"needs a width of {needed} to select among {method.selector_top_k} tokens, not {drafter.hidden_size}."
        )
        loading.fails_to_start(Code.ENGINE_OPTION, predicate)
    if isinstance(method, DSpark):
        return drafter.with_options(confidence_inputs=drafter.hidden_size + method.markov_rank)
    return drafter


def _build_blocks(loading: Loading, flat: Checkpoint, drafter_class: DrafterClass, num_aux_layers: int) -> Drafter:
    stated = Fields(flat.metadata, flat.config.name)
    if not num_aux_layers:
        raise loading.stop(Code.ENGINE_TAPS, "needs dflash.target_layers.")
    config = flat.config
    if config.integer("mask_token_id") is None or stated.text("tokenizer.ggml.model") in ("none", "no_vocab"):
        loading.crashes(Code.MASK_TOKEN, "finds no mask token in the file's tokenizer.")
        raise Stop
    drafter = build_layers(loading, config, drafter_class)
    _check_block_size(loading, stated, cast("DFlash", drafter.method))
    _check_windows(loading, drafter)
    return _check_heads(loading, drafter)


def build(loading: Loading) -> Drafter:
    trained = loading.trained
    drafter_class = loading.release.class_for(trained)
    if drafter_class is None:
        raise without_class(loading)
    flat = _flat_checkpoint(loading)
    aux_layers = stated_aux_layers(flat.config, drafter_class.aux_layers)
    build_method = _build_blocks if drafter_class.block else _build_eagle3
    drafter = build_method(loading, flat, drafter_class, len(aux_layers))
    token_map = flat.tensors.get(TOKEN_MAP)
    drafter = drafter.with_options(
        aux_layers=aux_layers, draft_vocab_size=token_map.rows if token_map else drafter.vocab_size
    )
    if missing := replace(drafter, weights=flat.tensors).missing_weights():
        raise loading.stop(Code.ENGINE_TENSOR, f"requires {listing(weight.name for weight in missing)}.")
    drafter = weights.load_weights(loading, drafter, flat.tensors, drafter_class)
    _check_aux_layers(loading, drafter)
    weights.check_token_map(loading, drafter)
    drafter = weights.share_head_if_absent(loading, drafter)
    return drafter if EMBEDDING in drafter.weights else weights.share_embedding(loading, drafter)


def launch_command(_release: Release, drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    """The target must be a GGUF file too, which only the user can name."""
    file = launch.draft.name if launch.draft.name.endswith(".gguf") else os.path.join(launch.draft.name, "model.gguf")
    words = ["llama-server", "-m", "TARGET.gguf", "-md", file, "--spec-type", f"draft-{drafter.method.name}"]
    if deployment.chat_template:
        words += ["--chat-template-file", deployment.chat_template]
    for name, flag in _SAMPLING_FLAGS.items() if deployment.is_measured else ():
        words += [flag, f"{getattr(deployment.settings.sampling, name):g}"]
    return shlex.join([*words, "--spec-draft-n-max", str(deployment.k)])
