"""The commands that start vLLM: with a drafter, or saving the target's features."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from eaglekit.drafters.spec.target import Target
from eaglekit.engines.reading import Deployment, Launch
from eaglekit.engines.releases.faults import missing_image_field
from eaglekit.engines.releases.release import Release
from eaglekit.io.text import Json
from eaglekit.options import Options

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # it takes no limit in between
_FEATURES_NAME = "features-at-"  # vLLM does not say which boundaries it saves, so the served name does
_FEATURES_FOLDER = "/dev/shm/eaglekit-features"


def _target_words(target: Target, launch: Launch, *, overrides: Json, pipeline_parallel: bool) -> list[str]:
    words = []
    if overrides:
        words += ["--hf-overrides", json.dumps(overrides)]
    if pipeline_parallel:
        words += ["--pipeline-parallel-size", "2"]
    if launch.target_revision:
        words += ["--revision", launch.target_revision]
    if launch.chat_template:
        words += ["--chat-template", launch.chat_template]
    if launch.trust_remote_code:
        words.append("--trust-remote-code")
    if target.adapter and launch.adapter:
        limit = next((rank for rank in _ADAPTER_RANKS if rank >= target.adapter.rank), target.adapter.rank)
        module = json.dumps({"name": PurePath(launch.adapter).name, "path": launch.adapter}, ensure_ascii=False)
        words += ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", module]
    return words


def launch_command(release: Release, deployment: Deployment, launch: Launch) -> str:
    target, serving = deployment.target, deployment.serving
    speculation = {"method": deployment.trained.method.kind, "model": launch.draft, "num_speculative_tokens": launch.k}
    if launch.draft_revision:
        speculation["revision"] = launch.draft_revision
    words = ["vllm", "serve", launch.target, "--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    overrides = deployment.overrides
    if field := missing_image_field(release, target):
        overrides[field] = target.image_token
    words += _target_words(target, launch, overrides=overrides, pipeline_parallel=serving.pipeline_parallel)
    return shlex.join(words)


def features_command(target: Target, launch: Launch, boundaries: Sequence[int], options: Options) -> str:
    """It also saves the last boundary, by which the model can be told."""
    saved = sorted({*boundaries, target.num_layers})
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": saved}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": _FEATURES_FOLDER},
    }
    words = ["vllm", "serve", launch.target, "--served-model-name", _FEATURES_NAME + "-".join(map(str, saved))]
    words += ["--speculative-config", json.dumps(extraction), "--kv-transfer-config", json.dumps(transfer)]
    if options.runtime.dtype != "auto":
        words += ["--dtype", options.runtime.dtype]
    words += _target_words(target, launch, overrides=options.serving.hf_overrides, pipeline_parallel=False)
    return " && ".join([*launch.before, shlex.join(words)])


def stated_boundaries(served_names: Iterable[str]) -> tuple[int, ...]:
    """Empty unless the server was started with `features_command`."""
    for name in served_names:
        if found := re.fullmatch(rf"{_FEATURES_NAME}(\d{{1,4}}(-\d{{1,4}})*)", name):
            return tuple(map(int, found[1].split("-")))
    return ()
