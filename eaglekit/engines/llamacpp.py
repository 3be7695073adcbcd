"""llama.cpp: the drafter that its `eagle3` architecture builds from a GGUF file."""

import os
import shlex
from dataclasses import replace

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter, missing_weights
from eaglekit.engines import config as flat
from eaglekit.engines import loading
from eaglekit.engines.reading import Deployment, Log, Profile
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import Code, listing
from eaglekit.layouts.gguf import flatten_gguf


def build(log: Log, checkpoint: Checkpoint, deployment: Deployment) -> Drafter:
    target = deployment.target
    if deployment.trained.kind != "eagle3":
        raise log.out_of_scope("runs EAGLE-3 only, not EAGLE-1.", "Serve it with vLLM or SGLang.")
    stored = checkpoint if checkpoint.container == "gguf" else checkpoint.gguf
    if stored is None:
        raise log.out_of_scope("loads only GGUF files.", "Convert it with --engine llamacpp.")
    spelled = flatten_gguf(stored)
    config = spelled.config.with_values({"hidden_act": "silu"})
    config = config.with_values({"vocab_size": config.size("vocab_size") or target.vocabulary})
    taps = config.integers("eagle_aux_hidden_state_layer_ids")
    if len(taps) != 3:
        raise log.stop(Code.ENGINE_TAPS, f"needs exactly 3 taps, not {len(taps)}.", expected="3", found=str(len(taps)))
    drafter = flat.base_drafter(log, config, "eagle3")
    if drafter.layers != 1:
        raise log.stop(Code.ENGINE_OPTION, f"runs drafters of one layer only, not {drafter.layers} layers.")
    drafter = replace(
        drafter,
        tap_count=3,
        taps=taps,
        draft_vocabulary=spelled.tensors[MAP].rows if MAP in spelled.tensors else drafter.vocabulary,
        norm_before_residual=bool(config.flag("norm_before_residual")),
        norm_before_fc=bool(config.flag("norm_before_fc")),
    )
    if missing := missing_weights(replace(drafter, weights=spelled.tensors)):
        raise log.stop(Code.ENGINE_TENSOR, f"requires {listing(missing)}.")
    drafter = loading.load(log, drafter, spelled.tensors, lambda _: False)
    if not all(0 <= tap <= target.layers for tap in taps) or drafter.target_width != target.width:
        log.refuse(Code.ENGINE_TAPS, f"cannot take boundaries {list(taps)} of width {drafter.target_width} from it.")
    loading.check_map(log, drafter)
    drafter = drafter if HEAD in drafter.weights else loading.share_head(log, drafter, target)
    return drafter if EMBEDDING in drafter.weights else loading.share_embedding(log, drafter, target)


def launch(_: Deployment, _target_path: str, draft_path: str, k: int) -> str:
    """The target must be a GGUF file too, which only the user can name."""
    file = draft_path if draft_path.endswith(".gguf") else os.path.join(draft_path, "model.gguf")
    words = ["llama-server", "-m", "TARGET.gguf", "-md", file, "--spec-type", "draft-eagle3"]
    return shlex.join([*words, "--spec-draft-n-max", str(k)])


PROFILES = (Profile("llamacpp", (), build, launch),)
