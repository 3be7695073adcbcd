"""SGLang 1.0: the drafter that it builds. Unknown and missing tensors are both silent."""

import json
import re
import shlex
from dataclasses import replace

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Attention, Drafter
from eaglekit.engines import config as flat
from eaglekit.engines import loading
from eaglekit.engines.families import check_tappable
from eaglekit.engines.quantization import Module, check_scope, layer_modules
from eaglekit.engines.reading import Deployment, Log, Profile
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.files.tensors import Tensor
from eaglekit.findings import Code, listing
from eaglekit.target import Target

_CLASSES = {
    "eagle": ("LlamaForCausalLMEagle", "Qwen2ForCausalLMEagle", "MistralForCausalLMEagle"),
    "eagle3": ("LlamaForCausalLMEagle3",),
}
_ALIASES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}


def modules(drafter: Drafter) -> list[Module]:
    """EAGLE-3's modules carry no layer index, and fc is never quantized."""
    if drafter.kind == "eagle":
        return [module for layer in range(drafter.layers) for module in layer_modules(layer, f"model.layers.{layer}")]
    bare = ("qkv_proj", "gate_up_proj", "down_proj")
    layers = [module for layer in range(drafter.layers) for module in layer_modules(layer, "model", bare=bare)]
    return [*layers, Module("lm_head", HEAD)]


def _window(trained: Drafter) -> int | None:
    """One launch option sets the window, for every layer of EAGLE-3."""
    windows = {layer.window for layer in trained.attention}
    return windows.pop() if len(windows) == 1 and trained.kind == "eagle3" else None


def later_norms_as_hidden(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """After the first layer, SGLang and TensorRT-LLM apply hidden_norm where the others apply input_layernorm."""
    later = re.compile(r"^(layers\.[1-9]\d*)\.(hidden_norm|input_layernorm)\.")
    kept = {name: tensor for name, tensor in tensors.items() if not (later.match(name) and "input_layernorm" in name)}
    return {later.sub(r"\1.input_layernorm.", name): tensor for name, tensor in kept.items()}


def _taps(config: Fields, target: Target) -> tuple[int, ...]:
    ids = flat.nested_taps(config)
    as_given = (target.model_type == "gpt_oss" and max(ids, default=0) == target.layers) or (
        target.model_type.startswith("deepseek") and ids[:1] != (1,)
    )
    return tuple(index + (not as_given) for index in ids) or target.default_taps


def _eagle3(log: Log, config: Fields, drafter: Drafter, tensors: dict[str, Tensor], deployment: Deployment) -> Drafter:
    target = deployment.target
    if "draft_vocab_size" not in config:
        log.refuse(Code.ENGINE_CONFIG, "needs draft_vocab_size in the config, even if it is null.")
    tapped = config.section("eagle_config").flag("use_aux_hidden_state") is not False
    window = _window(deployment.trained)
    if window:
        log.warn(Code.ENGINE_OPTION, "applies the sliding window only with the printed command's option.")
    drafter = replace(
        drafter,
        attention=(Attention(window),) * drafter.layers,
        tap_count=flat.stated_tap_count(config) if tapped else 0,
        biases=flat.biases(fc=config.flag("bias"), o=config.flag("attention_bias") or config.flag("bias")),
        norm_before_fc=flat.norm_before_fc(config),
        fc_norm=bool(config.flag("fc_norm") or config.flag("use_aux_norm")),
        norm_output=bool(config.flag("norm_output")),
    )
    for alias, name in _ALIASES.items():
        tensors = {stored.removeprefix("model.").replace(alias, name): tensor for stored, tensor in tensors.items()}
    drafter = loading.load(log, drafter, later_norms_as_hidden(tensors), lambda _: True)
    if tapped:
        check_tappable(log, target)
        last = target.layers - (target.model_type != "gpt_oss")
        drafter = loading.capture(log, drafter, _taps(config, target), target, last)
        loading.skip_fc_of_one_state(log, drafter)
    if config.flag("tie_word_embeddings"):
        log.lose(
            Code.TIED_HEAD, "makes the embedding the head, and drops the trained head.", expected="false", found="true"
        )
        drafter = loading.share_head(
            log, replace(loading.without(drafter, MAP), draft_vocabulary=drafter.vocabulary), target
        )
    elif config.size("draft_vocab_size") is None:
        drafter = loading.share_head(log, drafter, target)
    elif HEAD not in drafter.weights:
        drafter = loading.uninitialised(log, drafter, [HEAD])
    loading.check_map(log, drafter)
    if drafter.target_width != drafter.width:
        return loading.own_embedding(log, drafter)
    return loading.share_embedding(log, drafter, target)


def _eagle1(log: Log, config: Fields, drafter: Drafter, tensors: dict[str, Tensor], name: str) -> Drafter:
    attention = config.flag("attention_bias") or config.flag("bias")
    qwen = name.startswith("Qwen2")
    drafter = replace(drafter, biases=flat.biases(fc=True, qkv=qwen or attention, o=attention and not qwen))
    return loading.without(loading.load(log, drafter, tensors, lambda _: True), EMBEDDING, HEAD, MAP)


def build(log: Log, checkpoint: Checkpoint, deployment: Deployment) -> Drafter:
    kind, target = deployment.trained.kind, deployment.target
    flat.require_transformers_files(log, checkpoint)
    names = checkpoint.config.texts("architectures")
    name = next((name for name in names if name in _CLASSES[kind]), None)
    if not name or "speculators_model_type" in checkpoint.config:
        found = listing(names) or "no architectures"
        message = f"registers no {kind} drafter under {found}; a plain name would select the ordinary model."
        raise log.stop(Code.ARCHITECTURE, message, expected=_CLASSES[kind][0], found=found)
    config = flat.with_defaults(log, checkpoint.config)
    drafter = flat.base_drafter(log, config, kind)
    drafter = replace(
        drafter,
        rope=replace(drafter.rope, partial=config.positive("partial_rotary_factor") or 1.0),
        quantization=read_quantization(config, checkpoint.modelopt),
    )
    tensors = fold_quantized(checkpoint.tensors, drafter.quantization)
    if kind == "eagle3":
        drafter = _eagle3(log, config, drafter, tensors, deployment)
    else:
        drafter = _eagle1(log, config, drafter, tensors, name)
    if target.context and drafter.context < target.context:
        message = f"refuses a drafter whose context, {drafter.context}, is shorter than the target's {target.context}."
        log.refuse(Code.CONTEXT, message, expected=str(target.context), found=str(drafter.context))
    check_scope(log, drafter, modules(drafter), drafter.quantization, "the drafter's")
    return drafter


def launch(deployment: Deployment, target_path: str, draft_path: str, k: int) -> str:
    drafter, serving = deployment.trained, deployment.serving
    words = ["python", "-m", "sglang.launch_server", "--model-path", target_path]
    words += ["--speculative-algorithm", drafter.kind.upper(), "--speculative-draft-model-path", draft_path]
    words += ["--speculative-num-steps", str(k), "--speculative-eagle-topk", "1"]
    words += ["--speculative-num-draft-tokens", str(k + 1)]
    if deployment.target.quantization and not drafter.quantization:
        words += ["--speculative-draft-model-quantization", "unquant"]
    words += ["--speculative-draft-window-size", str(window)] if (window := _window(drafter)) else []
    words += ["--json-model-override-args", json.dumps(serving.hf_overrides)] if serving.hf_overrides else []
    words += ["--pp-size", "2"] if serving.pipeline_parallel else []
    return shlex.join(words + deployment.revision_option("--revision"))


PROFILES = (Profile("sglang", (1, 0), build, launch),)
