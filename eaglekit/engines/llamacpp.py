"""The drafter that llama.cpp builds from a GGUF file, and the command that serves it."""

import os
import shlex
from dataclasses import replace

from eaglekit.drafters.layouts.gguf import flatten_gguf
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, TOKEN_MAP
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers, stated_aux_layers
from eaglekit.engines.shared.coverage import without_class
from eaglekit.findings import Code, listing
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


def build(loading: Loading) -> Drafter:
    trained = loading.trained
    drafter_class = loading.release.class_for(trained)
    if drafter_class is None:
        raise without_class(loading)
    flat = _flat_checkpoint(loading)
    aux_layers = stated_aux_layers(flat.config, drafter_class.aux_layers)
    if len(aux_layers) != _NUM_AUX_LAYERS:
        predicate = f"needs exactly {_NUM_AUX_LAYERS} auxiliary layers, not {len(aux_layers)}."
        raise loading.stop(Code.ENGINE_TAPS, predicate, expected=str(_NUM_AUX_LAYERS), found=str(len(aux_layers)))
    drafter = build_layers(loading, flat.config, drafter_class)
    if drafter.num_layers != 1:
        raise loading.stop(Code.ENGINE_OPTION, f"runs drafters of one layer only, not {drafter.num_layers} layers.")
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


def launch_command(_release: Release, _drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    """The target must be a GGUF file too, which only the user can name."""
    file = launch.draft.name if launch.draft.name.endswith(".gguf") else os.path.join(launch.draft.name, "model.gguf")
    words = ["llama-server", "-m", "TARGET.gguf", "-md", file, "--spec-type", "draft-eagle3"]
    if deployment.chat_template:
        words += ["--chat-template-file", deployment.chat_template]
    for name, flag in _SAMPLING_FLAGS.items() if deployment.is_measured else ():
        words += [flag, f"{getattr(deployment.settings.sampling, name):g}"]
    return shlex.join([*words, "--spec-draft-n-max", str(deployment.k)])
