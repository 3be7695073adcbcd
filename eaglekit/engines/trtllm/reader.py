"""The drafter that TensorRT-LLM builds, and the command that serves it. Its taps are a launch option."""

import json
import shlex
from dataclasses import replace

from eaglekit.engines import taps, weights
from eaglekit.engines.building import build_layers
from eaglekit.engines.config import require_transformers_files, with_defaults
from eaglekit.engines.reading import Deployment, Launch, Loading
from eaglekit.engines.release import Release, matches
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import Quantization, fold_quantized, read_quantization
from eaglekit.findings import Code
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import TOKEN_MAP


def _read_quantization(loading: Loading, config: Fields) -> Quantization | None:
    quantization = read_quantization(config, loading.checkpoint.modelopt)
    if quantization and not matches(quantization.method, loading.release.loads_quantized):
        predicate = f"is not known to load a drafter quantized with {quantization.method}."
        loading.fails_to_start(Code.QUANTIZATION_SCOPE, predicate)
    return quantization


def _capture_taps(loading: Loading, drafter: Drafter) -> Drafter:
    trained = loading.deployment.trained.method
    if not trained.tap_count:
        loading.fails_to_start(Code.ENGINE_OPTION, "is not known to read use_aux_hidden_state: false.")
        return drafter
    if trained.taps != loading.target.default_taps:
        loading.warn(Code.ENGINE_TAPS, "reads taps only from the printed command's eagle3_layers_to_capture.")
    taps.check_fc_is_applied(loading, drafter)
    # It captures the outputs of layers, so the embeddings at boundary 0 are out of its reach.
    return taps.capture(loading, drafter, [tap for tap in trained.taps if tap])


def _settle_token_map(loading: Loading, drafter: Drafter) -> Drafter:
    if drafter.draft_vocab_size == drafter.vocab_size:
        return drafter.without(TOKEN_MAP)
    if TOKEN_MAP not in drafter.weights:
        loading.loses_acceptance(Code.UNINITIALISED, "builds d2t and finds no such tensor.")
    weights.check_token_map(loading, drafter)
    return drafter


def build(loading: Loading) -> Drafter:
    checkpoint, trained = loading.checkpoint, loading.deployment.trained
    drafter_class = loading.release.class_for(trained)
    if drafter_class is None:
        predicate = f"has no class for this {trained.method.title} drafter."
        raise loading.out_of_scope(predicate, "Serve it with vLLM or SGLang.")
    require_transformers_files(loading)
    if "speculators_model_type" in checkpoint.config:
        raise loading.stop(Code.ARCHITECTURE, "does not read the speculators layout.")
    config = with_defaults(loading, checkpoint.config)
    quantization = _read_quantization(loading, config)
    drafter = build_layers(loading, config, drafter_class).with_options(tap_count=trained.method.tap_count)
    drafter = replace(drafter, quantization=quantization)
    if drafter.method.flags.get("fc_norm"):  # it builds one of the two norms before fc, never both
        drafter = drafter.with_options(norm_before_fc=False)
    tensors = weights.renamed(fold_quantized(checkpoint.tensors, quantization), drafter_class)
    drafter = weights.load_weights(loading, drafter, tensors, drafter_class)
    drafter = _capture_taps(loading, drafter)
    drafter = _settle_token_map(loading, drafter)
    drafter = weights.share_head_if_absent(loading, drafter)
    return weights.share_embedding_unless_narrow(loading, drafter)


def launch_command(_: Release, deployment: Deployment, launch: Launch) -> str:
    speculation = {
        "decoding_type": deployment.trained.method.kind.capitalize(),
        "speculative_model": launch.draft,
        "max_draft_len": launch.k,
        "eagle3_layers_to_capture": [tap - 1 for tap in deployment.trained.method.taps],
    }
    options = json.dumps({"speculative_config": speculation}, ensure_ascii=False)  # JSON is YAML too
    words = ["trtllm-serve", launch.target, "--extra_llm_api_options", "eagle3.yaml"]
    if deployment.serving.pipeline_parallel:
        words += ["--pp_size", "2"]
    return f"{shlex.join(['printf', '%s', options])} > eagle3.yaml && {shlex.join(words)}"
