"""The commands that start vLLM: with a drafter, or saving the target's hidden states."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.model_refs import Launch, ModelRef, launch_of, target_ref
from eaglekit.engines.releases.faults import has_fault, missing_image_field
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.io.text import Json

_ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # it takes no limit in between
_SERVED_NAME = "features-at-"  # vLLM does not say which layers it saves, so the served name does
_SHARED_FOLDER = "/dev/shm/eaglekit-features"


def _target_words(deployment: Deployment, launch: Launch, overrides: Json) -> list[str]:
    target, words = deployment.target, []
    if overrides:
        words += ["--hf-overrides", json.dumps(overrides)]
    if size := deployment.serving.tensor_parallel:
        words += ["--tensor-parallel-size", str(size)]
    if cache_dtype := deployment.launch_cache_dtype:
        words += ["--kv-cache-dtype", cache_dtype]
    if deployment.pipeline_parallel:
        words += ["--pipeline-parallel-size", "2"]
    if launch.target.revision:
        words += ["--revision", launch.target.revision]
    if deployment.chat_template:
        words += ["--chat-template", deployment.chat_template]
    if deployment.trust_remote_code:
        words.append("--trust-remote-code")
    if target.adapter and launch.adapter:
        limit = next((rank for rank in _ADAPTER_RANKS if rank >= target.adapter.rank), target.adapter.rank)
        path = launch.adapter.name
        module = json.dumps({"name": PurePath(path).name, "path": path}, ensure_ascii=False)
        words += ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", module]
    return words


def _speculation(release: Release, method: str, deployment: Deployment) -> Json:
    speculation: Json = {"num_speculative_tokens": deployment.k}
    if schedule := deployment.schedule_for(release, method):  # each k there is capped by the general one
        speculation = {
            "num_speculative_tokens": max(k for *_, k in schedule),
            "num_speculative_tokens_per_batch_size": schedule,
        }
    if deployment.is_drawing:
        speculation["draft_sample_method"] = "probabilistic"
    needs_own_cache = deployment.has_latent_cache and not method.startswith("mtp-")  # a head's is latent too
    if needs_own_cache and not has_fault(Fault.ONE_CACHE_DTYPE, release, method):
        speculation["kv_cache_dtype"] = "auto"
    return speculation


def _sampling_words(deployment: Deployment) -> list[str]:
    words = []
    if deployment.is_measured and deployment.target_defaults is None:
        words += ["--generation-config", "vllm"]
    if defaults := deployment.launch_sampling():
        words += ["--override-generation-config", json.dumps(defaults)]
    return words


def launch_command(release: Release, drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    speculation = {"method": drafter.method.kind, "model": launch.draft.name}
    return serve_command(release, speculation, drafter.method.name, deployment, launch)


def serve_command(release: Release, drafting: Json, method: str, deployment: Deployment, launch: Launch) -> str:
    """`drafting` holds the keys of the speculative config that say what drafts."""
    target, speculation = deployment.target, drafting | _speculation(release, method, deployment)
    if launch.draft.revision:
        speculation["revision"] = launch.draft.revision
    words = ["vllm", "serve", launch.target.name, "--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    overrides = deployment.overrides
    if field := missing_image_field(release, target):
        overrides[field] = target.image_token
    words += _target_words(deployment, launch, overrides)
    if deployment.launch_dtype:
        words += ["--dtype", deployment.launch_dtype]
    return shlex.join([*words, *_sampling_words(deployment)])


def extraction_command(deployment: Deployment, layer_ids: Sequence[int]) -> str:
    """It also saves the last layer's output, by which the model can be told."""
    target = deployment.target
    launch = launch_of(target, target_ref(target), ModelRef(""))
    saved = sorted({*layer_ids, target.num_layers})
    extraction = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": saved}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": _SHARED_FOLDER},
    }
    words = ["vllm", "serve", launch.target.name, "--served-model-name", _SERVED_NAME + "-".join(map(str, saved))]
    words += ["--speculative-config", json.dumps(extraction), "--kv-transfer-config", json.dumps(transfer)]
    if deployment.dtype:
        words += ["--dtype", deployment.dtype]
    words += _target_words(
        replace(deployment, serving=replace(deployment.serving, pipeline_parallel=False)), launch, deployment.overrides
    )
    return " && ".join([*launch.downloads, shlex.join(words)])


def saved_layer_ids(served_names: Iterable[str]) -> tuple[int, ...]:
    """Empty unless the server was started with `extraction_command`."""
    for name in served_names:
        if found := re.fullmatch(rf"{_SERVED_NAME}(\d{{1,4}}(-\d{{1,4}})*)", name):
            return tuple(map(int, found[1].split("-")))
    return ()
