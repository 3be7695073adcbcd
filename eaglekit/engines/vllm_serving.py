"""vLLM beyond the drafter's weights: quantization scope, cache geometry, context, and the launch command."""

import json
import shlex
from dataclasses import replace
from pathlib import PurePath

from eaglekit.drafter import HEAD, Drafter
from eaglekit.engines.loading import noise
from eaglekit.engines.quantization import Module, check_scope, layer_modules
from eaglekit.engines.reading import Deployment, Log, Profile
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import Code
from eaglekit.target import Target

# Multimodal families for which the older runner of 0.32 falls back to `image_token_id`.
_FALLS_BACK = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma4")


def is_old(profile: Profile) -> bool:
    return profile.version < (0, 32)


def follows_target_quantization(profile: Profile, drafter: Drafter) -> bool:
    return profile.engine == "vllm" and is_old(profile) and not drafter.llama4


def counts_stage_layers(profile: Profile, drafter: Drafter) -> bool:
    """Under pipeline parallelism, whether draft layers are numbered from the last stage's count of layers."""
    return is_old(profile) or (profile.version < (0, 35) and drafter.kind == "eagle")


def modules(profile: Profile, drafter: Drafter, target: Target) -> list[Module]:
    """The drafter's quantizable modules, under their names at run time."""
    bare = ["qkv_proj"] if drafter.kind == "eagle3" and (is_old(profile) or drafter.qk_norm) else []
    mlp = "feed_forward" if drafter.llama4 else "mlp"
    found = [
        module
        for layer in range(drafter.layers)
        for module in layer_modules(layer, f"model.layers.{target.layers + layer}", bare=bare, mlp=mlp)
    ]
    if not is_old(profile) and not drafter.llama4:
        found += [Module("model.fc", "fc.weight")] + [Module("lm_head", HEAD)] * (drafter.kind == "eagle3")
    return found


def needs_equal_pages(profile: Profile, target: Target) -> bool:
    """0.11's cache for a target with several kinds of attention needs every layer's page to be of one size."""
    return profile.engine == "vllm" and is_old(profile) and len(target.layer_types) > 1


def lacks_image_token_index(target: Target) -> bool:
    return target.multimodal and target.image_token is not None and "image_token_index" not in target.config


def needs_image_token_index(profile: Profile, target: Target) -> bool:
    falls_back = target.config.text("model_type") in _FALLS_BACK
    reads = is_old(profile) or (profile.runner == "cpu" and not falls_back)
    return profile.engine == "vllm" and reads and lacks_image_token_index(target)


def _check_quantization(log: Log, checkpoint: Checkpoint, drafter: Drafter, deployment: Deployment) -> Drafter:
    profile, target = log.profile, deployment.target
    built = modules(profile, drafter, target)
    if deployment.serving.pipeline_parallel and counts_stage_layers(profile, drafter):
        # The draft layer takes the name of one of the target's, so no list that names layers can single it out.
        built = modules(profile, drafter, replace(target, layers=target.layers // 2))
    if follows_target_quantization(profile, drafter):
        mangled = check_scope(log, drafter, built, target.quantization, "the target's")
    else:
        stored = [name.removesuffix(".qweight") for name in checkpoint.tensors if name.endswith(".qweight")]
        mangled = check_scope(log, drafter, built, drafter.quantization, "the drafter's", stored or None)
    lost = {module.weight: noise(drafter.weights[module.weight].shape) for module in mangled}
    return replace(drafter, weights={**drafter.weights, **lost})


def _check_context(log: Log, drafter: Drafter, target: Target) -> None:
    if not target.context or drafter.context >= target.context:
        return
    sizes = {"expected": str(target.context), "found": str(drafter.context)}
    if is_old(log.profile):
        log.warn(Code.CONTEXT, f"stops drafting for a batch once a sequence nears {drafter.context} tokens.", **sizes)
    elif log.profile.version >= (0, 35) and drafter.rope.kind in ("dynamic", "yarn", "longrope"):
        log.warn(Code.CONTEXT, f"lowers the server's maximum length to the drafter's {drafter.context}.", **sizes)


def check_serving(log: Log, checkpoint: Checkpoint, drafter: Drafter, deployment: Deployment) -> Drafter:
    target = deployment.target
    _check_context(log, drafter, target)
    ours, theirs = (f"{model.kv_heads} kv heads of {model.head_dim}" for model in (drafter, target))
    if (
        needs_equal_pages(log.profile, target)
        and drafter.kv_heads * drafter.head_dim != target.kv_heads * target.head_dim
    ):
        fix = "" if drafter.head_dim == target.head_dim else "head_dim cannot be converted: use vLLM 0.32 or later."
        message = f"cannot page the drafter's {ours} beside the {theirs} of a target with mixed attention."
        log.refuse(Code.KV_GEOMETRY, message, expected=theirs, found=ours, fix=fix)
    if needs_image_token_index(log.profile, target):
        log.warn(Code.IMAGE_TOKEN, "reads the target's image_token_index, so it starts only with the printed command.")
    folder = PurePath(checkpoint.source.name).as_posix().lower() if checkpoint.source else ""
    if drafter.kind == "eagle3" and "eagle-" in folder:
        log.warn(Code.METHOD_GUESSED, "guesses the method eagle from 'eagle-' in this path, unless told eagle3.")
    return _check_quantization(log, checkpoint, drafter, deployment)


def launch(deployment: Deployment, target_path: str, draft_path: str, k: int) -> str:
    speculation = {"method": deployment.trained.kind, "model": draft_path, "num_speculative_tokens": k}
    words = ["vllm", "serve", target_path, "--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    overrides = dict(deployment.serving.hf_overrides)
    if lacks_image_token_index(deployment.target):
        overrides["image_token_index"] = deployment.target.image_token
    words += ["--hf-overrides", json.dumps(overrides)] if overrides else []
    words += ["--pipeline-parallel-size", "2"] if deployment.serving.pipeline_parallel else []
    return shlex.join(words + deployment.revision_option("--revision"))
