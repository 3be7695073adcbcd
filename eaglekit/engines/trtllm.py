"""The drafter that TensorRT-LLM builds, and the command that serves it. EAGLE-3's auxiliary layers are an option."""

import json
import shlex
from dataclasses import replace

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import TOKEN_MAP
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.model_refs import Launch
from eaglekit.engines.reading import AS_PRINTED
from eaglekit.engines.releases.release import Release, matches
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers
from eaglekit.engines.shared.capture import capture, check_final_state, check_pipeline, without_skipped_fc
from eaglekit.engines.shared.config import require_transformers_files, with_defaults
from eaglekit.engines.shared.coverage import without_class
from eaglekit.engines.trtllm_blocks import block_options, build_blocks, most_requests
from eaglekit.findings import Code
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import Quantization, read_quantization
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.text import Json

_FINAL_STATE = -1  # among the layers to capture


def _read_quantization(loading: Loading, config: Fields) -> Quantization | None:
    quantization = read_quantization(config, loading.checkpoint.modelopt)
    if quantization and not matches(quantization.method, loading.release.loads_quantized):
        predicate = f"is not covered by eaglekit with a drafter that is quantized as {quantization.method}."
        loading.is_not_covered(predicate)
    return quantization


def _capture_aux_layers(loading: Loading, drafter: Drafter) -> Drafter:
    trained = loading.trained.method
    if not trained.num_aux_layers:
        predicate = "takes the final state only with the printed command's eagle3_layers_to_capture."
        loading.warn(Code.ENGINE_TAPS, predicate, fix=AS_PRINTED)
        check_final_state(loading, drafter)
        return drafter
    if trained.aux_layers != loading.target.default_aux_layers:
        predicate = "reads auxiliary layers only from the printed command's eagle3_layers_to_capture."
        loading.warn(Code.ENGINE_TAPS, predicate, fix=AS_PRINTED)
    # It captures the outputs of layers, so the embeddings at layer id 0 are out of its reach.
    drafter = capture(loading, drafter, [aux_layer for aux_layer in trained.aux_layers if aux_layer], reaches_last=True)
    return without_skipped_fc(loading, drafter)


def _check_tie(loading: Loading, config: Fields, drafter: Drafter) -> None:
    if not config.flag("tie_word_embeddings"):
        return
    details = {"expected": "false", "found": "true"}
    if drafter.target_hidden_size == drafter.hidden_size:
        loading.fails_to_start(Code.TIED_HEAD, "ties the head to an embedding that it has not built.", **details)
    else:
        loading.loses_acceptance(Code.TIED_HEAD, "loads the head and the embedding into one tensor.", **details)


def _choose_token_map(loading: Loading, drafter: Drafter) -> Drafter:
    if drafter.draft_vocab_size == drafter.vocab_size:
        return drafter.without(TOKEN_MAP)
    if TOKEN_MAP not in drafter.weights:
        loading.loses_acceptance(Code.UNINITIALISED, "builds d2t and finds no such tensor.")
    weights.check_token_map(loading, drafter)
    return drafter


def build(loading: Loading) -> Drafter:
    checkpoint, trained = loading.checkpoint, loading.trained
    drafter_class = loading.release.class_for(trained)
    if drafter_class is None:
        raise without_class(loading)
    require_transformers_files(loading)
    if drafter_class.block:
        return build_blocks(loading, drafter_class)
    if "speculators_model_type" in checkpoint.config:
        raise loading.stop(Code.ARCHITECTURE, "does not read the speculators layout.")
    config = with_defaults(loading, checkpoint.config, drafter_class)
    quantization = _read_quantization(loading, config)
    drafter = build_layers(loading, config, drafter_class).with_options(num_aux_layers=trained.method.num_aux_layers)
    drafter = replace(drafter, quantization=quantization)
    if drafter.method.flags.get("fc_norm"):  # it builds one of the two norms before fc, never both
        drafter = drafter.with_options(norm_before_fc=False)
    tensors = weights.renamed(fold_quantized(checkpoint.tensors, quantization), drafter_class)
    drafter = weights.load_weights(loading, drafter, tensors, drafter_class)
    drafter = _capture_aux_layers(loading, drafter)
    _check_tie(loading, config, drafter)
    check_pipeline(loading, takes_aux_layers=bool(trained.method.num_aux_layers))
    drafter = _choose_token_map(loading, drafter)
    drafter = weights.share_head_if_absent(loading, drafter)
    return weights.share_embedding_unless_narrow(loading, drafter)


def _speculation(drafter: Drafter, deployment: Deployment, launch: Launch) -> Json:
    method, common = drafter.method, {"speculative_model": launch.draft.name, "max_draft_len": deployment.k}
    if isinstance(method, DFlash):
        return block_options(drafter, deployment.k) | common
    layers = [aux_layer - 1 for aux_layer in method.aux_layers] or [_FINAL_STATE]
    return {"decoding_type": method.kind.capitalize(), **common, "eagle3_layers_to_capture": layers}


def launch_command(_: Release, drafter: Drafter, deployment: Deployment, launch: Launch) -> str:
    is_block, file = isinstance(drafter.method, DFlash), f"{drafter.method.kind}.yaml"
    settings: Json = {"speculative_config": _speculation(drafter, deployment, launch)}
    if deployment.overrides:
        settings["model_kwargs"] = deployment.overrides
    if cache_dtype := deployment.launch_cache_dtype:
        settings["kv_cache_config"] = {"dtype": cache_dtype}
    if is_block:  # a reused prefix never reaches the drafter
        settings.setdefault("kv_cache_config", {})["enable_block_reuse"] = False
    if launch.target.revision:
        settings["revision"] = launch.target.revision
    options = json.dumps(settings, ensure_ascii=False)  # JSON is YAML too
    words = ["trtllm-serve", launch.target.name, "--extra_llm_api_options", file]
    if is_block:
        words += ["--max_batch_size", str(most_requests(drafter, deployment))]
    if size := deployment.serving.tensor_parallel:
        words += ["--tp_size", str(size)]
    if deployment.pipeline_parallel:
        words += ["--pp_size", "2"]
    if deployment.chat_template:
        words += ["--chat_template", deployment.chat_template]
    if deployment.trust_remote_code:
        words.append("--trust_remote_code")
    return f"{shlex.join(['printf', '%s', options])} > {file} && {shlex.join(words)}"
