"""TensorRT-LLM 1.4: the EAGLE-3 drafter that its PyTorch backend builds."""

import json
import re
import shlex
from dataclasses import replace

from eaglekit.drafter import HEAD, MAP, Drafter
from eaglekit.engines import config as flat
from eaglekit.engines import loading
from eaglekit.engines.reading import Deployment, Log, Profile
from eaglekit.engines.sglang import later_norms_as_hidden
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.findings import Code


def _options(config: Fields, drafter: Drafter, trained: Drafter) -> Drafter:
    nested, attention = config.section("eagle_config"), config.flag("attention_bias")
    each = bool(config.flag("fc_norm"))
    return replace(
        drafter,
        tap_count=trained.tap_count,  # the taps are a launch option
        biases=flat.biases(fc=config.flag("bias"), qkv=attention, o=attention, mlp=config.flag("mlp_bias")),
        rope=replace(drafter.rope, sections=(), interleaved_sections=False),
        fc_norm=each,
        norm_before_fc=bool(nested.flag("norm_before_fc")) and not each,
        norm_output=bool(config.flag("norm_output") or nested.flag("return_hidden_post_norm")),
    )


def _check_taps(log: Log, drafter: Drafter, deployment: Deployment) -> Drafter:
    trained, target = deployment.trained, deployment.target
    if not trained.tap_count:
        log.refuse(Code.ENGINE_OPTION, "is not known to read use_aux_hidden_state: false.")
        return drafter
    if trained.taps != target.default_taps:
        log.warn(Code.ENGINE_TAPS, "reads taps only from the printed command's eagle3_layers_to_capture.")
    loading.skip_fc_of_one_state(log, drafter)
    # It captures the outputs of layers, so the embeddings at boundary 0 are out of its reach.
    return loading.capture(log, drafter, (tap for tap in trained.taps if tap), target, target.layers)


def build(log: Log, checkpoint: Checkpoint, deployment: Deployment) -> Drafter:
    target = deployment.target
    if deployment.trained.kind != "eagle3":
        raise log.out_of_scope("has no class for a Llama EAGLE-1 drafter.", "Serve it with vLLM or SGLang.")
    flat.require_transformers_files(log, checkpoint)
    if "speculators_model_type" in checkpoint.config:
        raise log.stop(Code.ARCHITECTURE, "does not read the speculators layout.")
    config = flat.with_defaults(log, checkpoint.config)
    quantization = read_quantization(config, checkpoint.modelopt)
    if quantization and quantization.method != "modelopt":
        log.refuse(Code.QUANTIZATION_SCOPE, f"is not known to load a drafter quantized with {quantization.method}.")
    drafter = _options(config, flat.base_drafter(log, config, "eagle3"), deployment.trained)
    layer = re.compile(r"^midlayer\.(\d+\.)?")
    tensors = {
        layer.sub(lambda match: f"layers.{match[1] or '0.'}", name): tensor
        for name, tensor in fold_quantized(checkpoint.tensors, quantization).items()
    }
    drafter = replace(drafter, quantization=quantization)
    drafter = _check_taps(log, loading.load(log, drafter, later_norms_as_hidden(tensors), lambda _: True), deployment)
    if drafter.draft_vocabulary == drafter.vocabulary:
        drafter = loading.without(drafter, MAP)
    elif MAP not in drafter.weights:
        log.lose(Code.UNINITIALISED, "builds d2t and finds no such tensor.")
    loading.check_map(log, drafter)
    drafter = drafter if HEAD in drafter.weights else loading.share_head(log, drafter, target)
    if drafter.target_width != drafter.width:
        return loading.own_embedding(log, drafter)
    return loading.share_embedding(log, drafter, target)


def launch(deployment: Deployment, target_path: str, draft_path: str, k: int) -> str:
    speculation = {
        "decoding_type": "Eagle3",
        "speculative_model": draft_path,
        "max_draft_len": k,
        "eagle3_layers_to_capture": [tap - 1 for tap in deployment.trained.taps],
    }
    options = json.dumps({"speculative_config": speculation}, ensure_ascii=False)  # JSON is YAML too
    words = ["trtllm-serve", target_path, "--extra_llm_api_options", "eagle3.yaml"]
    words += ["--pp_size", "2"] if deployment.serving.pipeline_parallel else []
    return f"{shlex.join(['printf', '%s', options])} > eagle3.yaml && {shlex.join(words)}"


PROFILES = (Profile("trtllm", (1, 4), build, launch),)
