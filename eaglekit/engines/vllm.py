"""vLLM 0.11, 0.32 and 0.35: the drafter that each builds from a checkpoint."""

import re
from dataclasses import replace

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter, Kind
from eaglekit.engines import config as flat
from eaglekit.engines import loading
from eaglekit.engines.families import check_tappable
from eaglekit.engines.reading import Deployment, Log, Profile
from eaglekit.engines.vllm_serving import check_serving, is_old, launch
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.findings import Code, listing
from eaglekit.layouts.geometry import llama4_layers, sliding_layers
from eaglekit.layouts.names import reorder_pairs
from eaglekit.layouts.table import flatten_wrapper
from eaglekit.target import Target

# Registered names, and the layers that each builds.
_CLASSES = {
    "EagleLlamaForCausalLM": "llama",
    "EagleLlama4ForCausalLM": "llama4",
    "Eagle3LlamaForCausalLM": "llama",
    "LlamaForCausalLMEagle3": "llama",
}
_LATER_CLASSES = {
    "EagleMistralForCausalLM": "llama",
    "Eagle3Qwen3ForCausalLM": "qwen3",
    "Eagle3MiniMaxM2ForCausalLM": "llama",
    "Eagle3Qwen2_5vlForCausalLM": "llama",
    "Eagle3Qwen3vlForCausalLM": "llama",
}


def _from_speculators(log: Log, top: Fields) -> Fields:
    if top.text("speculators_model_type") != "eagle3":
        raise log.stop(Code.ARCHITECTURE, f"rejects the speculators type {top.text('speculators_model_type')}.")
    inner = top.section("transformer_layer_config")
    model_type = inner.text("model_type") or "llama"
    if model_type not in ("llama", "qwen3") and not is_old(log.profile):
        raise log.stop(Code.ARCHITECTURE, f"needs a llama or qwen3 layer in the speculators layout, not {model_type}.")
    copied = ("target_hidden_size", "eagle_aux_hidden_state_layer_ids", "norm_before_fc", "fc_norm", "norm_output")
    qwen = model_type == "qwen3" and not is_old(log.profile)
    return inner.with_values(
        {key: top.values[key] for key in copied if top.values.get(key)}
        | {
            "model_type": model_type,
            "architectures": [f"Eagle3{'Qwen3' if qwen else 'Llama'}ForCausalLM"],
            "draft_vocab_size": top.size("draft_vocab_size"),
            "norm_before_residual": top.values.get("norm_before_residual", True),
        }
    )


def _layers_of(log: Log, config: Fields, kind: Kind) -> str:
    """vLLM prefixes each name with the method's, and takes the first that it has registered."""
    prefix = kind.capitalize()
    names = [
        name if name.startswith(prefix) or (kind == "eagle3" and name.endswith(prefix)) else prefix + name
        for name in config.texts("architectures")
    ]
    registered = _CLASSES if is_old(log.profile) else _CLASSES | _LATER_CLASSES
    for name in names:
        if name in registered and ("Eagle3" in name) == (kind == "eagle3"):
            return registered[name]
    expected = f"{prefix}LlamaForCausalLM"
    found = listing(names) or "no architectures"
    raise log.stop(Code.ARCHITECTURE, f"looks for {found}, which it does not register.", expected=expected, found=found)


def _biases(config: Fields, kind: Kind, layers: str, *, old: bool) -> frozenset[str]:
    attention = config.flag("attention_bias")
    output = layers != "qwen3" and (attention or config.flag("bias"))
    if layers == "llama4":
        return frozenset()
    inputs = config.flag("qkv_bias") if "qkv_bias" in config else output
    if kind == "eagle3":  # its first layer builds q, k and v anew
        inputs = attention and not old
    return flat.biases(qkv=inputs, o=output, mlp=layers == "llama" and config.flag("mlp_bias"))


def _eagle1(log: Log, config: Fields, drafter: Drafter, layers: str, target: Target) -> Drafter:
    if layers != "llama4":
        if 0 < len(config.texts("layer_types")) < target.layers + drafter.layers:
            log.refuse(Code.ENGINE_CONFIG, "indexes layer_types past the target's layers, which is out of bounds.")
        return drafter
    if not config.size("draft_vocab_size") or config.values.get("moe_layers") != []:
        log.refuse(Code.ENGINE_CONFIG, "needs draft_vocab_size and an empty moe_layers in a Llama 4 drafter.")
    attention = llama4_layers(config, drafter.layers)
    return replace(drafter, attention=attention, llama4=True, first_input_norm=True, final_norm=True, norm_output=True)


def _eagle3(config: Fields, drafter: Drafter, layers: str, *, old: bool) -> Drafter:
    drafter = replace(
        drafter,
        attention=sliding_layers(config, 1 if old else drafter.layers),
        norm_before_residual=bool(config.flag("norm_before_residual")),
        qk_norm=layers == "qwen3",
        tap_count=3,
    )
    if old:
        return drafter
    tapped = config.section("eagle_config").flag("use_aux_hidden_state") is not False
    return replace(
        drafter,
        tap_count=flat.stated_tap_count(config) if tapped else 0,
        norm_before_fc=tapped and flat.norm_before_fc(config),
        fc_norm=tapped and bool(config.flag("fc_norm")),
        norm_output=bool(config.flag("norm_output")),
    )


def _stated_taps(config: Fields, profile: Profile) -> tuple[int, ...]:
    if is_old(profile):
        return ()
    top = config.integers("eagle_aux_hidden_state_layer_ids")
    if profile.runner == "cpu":
        return top or flat.nested_taps(config)  # the older runner takes nested ids as they are, without adding 1
    shifted = tuple(index + 1 for index in config.integers("target_layer_ids"))
    return top or shifted or config.section("eagle_config").integers("layer_ids")


def _load(log: Log, checkpoint: Checkpoint, drafter: Drafter, target: Target) -> Drafter:
    old, eagle3 = is_old(log.profile), drafter.kind == "eagle3"
    tensors = fold_quantized(checkpoint.tensors, drafter.quantization)
    if eagle3:
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    if drafter.llama4:
        tensors = {name.removeprefix("model.").replace(".feed_forward.", ".mlp."): t for name, t in tensors.items()}
        tensors = reorder_pairs(tensors, drafter.head_dim, interleave=False)
    unbuilt = [MAP] if not eagle3 or (not old and drafter.draft_vocabulary == target.vocabulary) else []
    unbuilt += [HEAD] if not (eagle3 or drafter.llama4) else []
    if extra := [name for name in unbuilt if name in tensors]:
        log.refuse(Code.ENGINE_TENSOR, f"has no parameter for {listing(extra)} in this drafter.", found=listing(extra))
    skipped = [r"rotary_emb\.(inv_freq|cos_cached|sin_cached)"] + [r"t2d"] * eagle3
    if not old:
        skipped += [r"\.bias$", r"\.[kv]_scale$"]
        skipped += [r"input_norm\.", r"^layers\.\d+\.hidden_norm\.weight$"] * eagle3
        skipped += [r"^fc\."] * (eagle3 and not drafter.tap_count)
    return loading.load(log, drafter, tensors, re.compile("|".join(skipped)).search)


def _share_embedding(log: Log, drafter: Drafter, deployment: Deployment) -> Drafter:
    target, profile = deployment.target, log.profile
    if deployment.serving.pipeline_parallel and profile.version < (0, 35):
        if profile.runner == "gpu" and EMBEDDING not in drafter.weights:
            log.refuse(Code.EMBEDDING_MISSING, "has no embedding on the last pipeline stage, and none in the file.")
        return loading.own_embedding(log, drafter)
    if is_old(profile):
        alike = (drafter.vocabulary, drafter.width) == (target.vocabulary, target.width)
        if not alike and drafter.kind == "eagle":  # its EAGLE-1 loader skips the file's table in any case
            drafter = loading.without(drafter, EMBEDDING)
        return loading.without(drafter, EMBEDDING) if alike else loading.own_embedding(log, drafter)
    if EMBEDDING in drafter.weights or (profile.runner == "cpu" and drafter.width != target.width):
        return loading.own_embedding(log, drafter)
    return loading.share_embedding(log, drafter, target)


def _share_head(log: Log, drafter: Drafter, target: Target) -> Drafter:
    if not is_old(log.profile):
        if drafter.kind == "eagle3" and drafter.vocabulary != drafter.draft_vocabulary == target.vocabulary:
            log.crash(Code.ENGINE_CONFIG, f"asserts that vocab_size is {target.vocabulary}, not {drafter.vocabulary}.")
        return drafter if HEAD in drafter.weights else loading.share_head(log, drafter, target)
    if drafter.kind == "eagle" or (drafter.draft_vocabulary, drafter.width) == (target.vocabulary, target.width):
        return loading.share_head(log, drafter, target)
    return loading.uninitialised(log, drafter, [] if HEAD in drafter.weights else [HEAD])


def build(log: Log, checkpoint: Checkpoint, deployment: Deployment) -> Drafter:
    kind, target, old = deployment.trained.kind, deployment.target, is_old(log.profile)
    flat.require_transformers_files(log, checkpoint)
    config = checkpoint.config
    if "speculators_model_type" in config:
        config = _from_speculators(log, config)
    elif config.text("model_type") == "eagle":
        config = flatten_wrapper(checkpoint).config
    layers = _layers_of(log, config, kind)
    config = flat.with_defaults(log, config, modern=not old)
    drafter = flat.base_drafter(log, config, kind, modern=not old)
    drafter = replace(
        drafter,
        biases=_biases(config, kind, layers, old=old),
        logit_scale=config.positive("logit_scale") or 1.0,
        rope=replace(drafter.rope, sections=(), interleaved_sections=False) if old else drafter.rope,
        quantization=read_quantization(config, checkpoint.modelopt),
    )
    drafter = (
        _eagle3(config, drafter, layers, old=old) if kind == "eagle3" else _eagle1(log, config, drafter, layers, target)
    )
    drafter = _load(log, checkpoint, drafter, target)
    if drafter.tap_count:
        check_tappable(log, target)
        taps = _stated_taps(config, log.profile) or target.default_taps
        drafter = loading.capture(log, drafter, taps, target, target.layers - old)
    drafter = _share_head(log, _share_embedding(log, drafter, deployment), target)
    loading.check_map(log, drafter)
    return check_serving(log, checkpoint, drafter, deployment)


PROFILES = (
    Profile("vllm", (0, 11), build, launch),
    Profile("vllm", (0, 32), build, launch, "gpu"),
    Profile("vllm", (0, 32), build, launch, "cpu"),
    Profile("vllm", (0, 35), build, launch),
)
