"""Plan a conversion: run the transforms, spell the result, and confirm it by reading it as each engine would."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from eaglekit.conversion.biases import normalise_biases
from eaglekit.conversion.dtype import cast_weights
from eaglekit.conversion.kv_heads import normalise_kv_heads
from eaglekit.conversion.quantization import dequantize_if_needed, normalise_ignore_list
from eaglekit.conversion.tables import normalise_tables
from eaglekit.conversion.tokenizer import gguf_tokenizer
from eaglekit.conversion.vocabulary import normalise_vocabulary
from eaglekit.conversion.work import Refusal, Step, TargetChanges, Work
from eaglekit.drafter import Drafter
from eaglekit.engines.reading import Deployment, Profile, Reading
from eaglekit.engines.vllm_serving import lacks_image_token_index
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json
from eaglekit.findings import Code, Finding, errors, listing
from eaglekit.layouts import write
from eaglekit.layouts.canonical import canonical_values
from eaglekit.layouts.geometry import DEFAULT
from eaglekit.layouts.gguf import TENSOR_NAMES, spell_gguf
from eaglekit.layouts.overrides import USER
from eaglekit.layouts.read import Trained
from eaglekit.layouts.table import OUR_KEY
from eaglekit.recipe.options import Conversion, Serving
from eaglekit.rules.drafter import REPAIRED
from eaglekit.rules.engine import read_as
from eaglekit.target import Target, describe_target

_MESSAGE_FIXES = (Code.UNTAPPABLE, Code.KV_GEOMETRY, Code.TABLE_REPLACED, Code.ARCHITECTURE)


@dataclass(frozen=True, slots=True)
class Plan:
    output: Checkpoint  # a GGUF one for llama.cpp alone
    deployment: Deployment  # the transformed drafter, and the target as changed
    target_changes: TargetChanges
    steps: tuple[Step, ...]
    tensors: dict[str, str]  # what became of each stored tensor
    readings: tuple[Reading, ...]
    findings: tuple[Finding, ...]


def _spelling(work: Work) -> write.Spelling:
    drafter = work.drafter
    if drafter.kind == "eagle3":
        norms = {"input_layernorm" if profile.engine == "vllm" else "hidden_norm" for profile in work.profiles}
        return write.Spelling(
            ("Eagle3Qwen3ForCausalLM" if drafter.qk_norm else "LlamaForCausalLMEagle3",),
            frozenset(norms if not work.options.layout else {"input_layernorm"}),
            midlayer=work.options.layout != "speculators",
        )
    if drafter.llama4 or not work.wants("sglang"):
        return write.Spelling(("EagleLlama4ForCausalLM" if drafter.llama4 else "EagleLlamaForCausalLM",))
    name = "Qwen2ForCausalLMEagle" if drafter.biases & {"qkv", "o"} == {"qkv"} else "LlamaForCausalLMEagle"
    # No one name suits both engines, but each takes the first that it registers.
    return write.Spelling((name, "EagleLlamaForCausalLM") if work.wants("vllm") else (name,))


def _config(work: Work, spelling: write.Spelling, trained: Trained) -> Json:
    drafter, layout = work.drafter, work.options.layout
    if obstacles := write.inexpressible(drafter, layout, work.target):
        holder = f"The {layout} layout cannot" if layout else "No engine can"
        raise Refusal(f"{holder} express {listing(obstacles)}.", "`eaglekit validate` can still measure the drafter.")
    if layout == "speculators":
        config = write.speculators_config(drafter, work.target)
    else:
        config = write.original_config(drafter) if layout else write.flat_config(drafter, spelling)
    config |= trained.token_fields
    if work.target.multimodal and work.target.image_token is not None:
        config |= dict.fromkeys(("image_token_index", "image_token_id"), work.target.image_token)
    if drafter.quantization and drafter.quantization.config:
        config["quantization_config"] = drafter.quantization.config
    return dict(sorted(config.items())) | {OUR_KEY: canonical_values(drafter, trained.guesses)}


def _spell(work: Work, trained: Trained) -> tuple[Checkpoint, dict[str, list[str]]]:
    drafter, spelling = work.drafter, _spelling(work)
    gguf = None
    if work.wants("llamacpp") and drafter.kind == "eagle3":
        gguf = spell_gguf(drafter, canonical_values(drafter, trained.guesses), gguf_tokenizer(work.target))
        if len(work.profiles) == 1 and not work.options.layout:
            return gguf, {name: [TENSOR_NAMES.get(name, name)] for name in drafter.weights}
    config = Fields(_config(work, spelling, trained))
    modelopt = drafter.quantization.modelopt if drafter.quantization else None
    output = Checkpoint(config, write.stored_tensors(drafter, spelling), modelopt=modelopt, gguf=gguf)
    return output, write.stored_names(drafter, spelling)


def changed_config(config: Json, changes: TargetChanges) -> Json:
    """The target's config.json with the changes made."""
    config = copy.deepcopy(config) | changes.fields
    text = config.get("text_config") or config
    text |= changes.text_fields
    if changes.quantization and changes.quantization.config:
        (config if "quantization_config" in config else text)["quantization_config"] = changes.quantization.config
    return config


def _changed_target(target: Target, changes: TargetChanges) -> Target:
    quantization = changes.quantization or target.quantization
    config = Fields(changed_config(dict(target.config.values), changes), target.config.name)
    modelopt = quantization.modelopt if quantization else None
    changed = describe_target(target.name, config, target.tensors, modelopt=modelopt, source=target.source)
    return replace(changed, bare=target.bare)


def _settle_values(work: Work, trained: Trained) -> None:
    drafter, target = work.drafter, work.target
    for finding in (finding for finding in errors(trained.findings) if finding.code in REPAIRED):
        work.did("repair", finding.message, f"finding {finding.code}")
    for name in (name for name, source in drafter.sources.items() if source == USER):
        work.did("override", f"{name}: {getattr(drafter, name, 'as chosen')}", "you gave it")
    if trained.stated_layers not in (None, drafter.layers):
        work.did("layers", f"num_hidden_layers {trained.stated_layers} -> {drafter.layers}", "counted from the tensors")
    if trained.stated_tied:
        work.did("tied flag", "tie_word_embeddings true -> false", "SGLang would drop the head")
    if drafter.tap_count and drafter.sources.get("taps") == DEFAULT:
        work.did("taps", f"wrote the default boundaries {list(drafter.taps)}", "the source does not state them")
    if target.context and drafter.context < target.context:
        work.change(context=target.context)
        work.did("context", f"max_position_embeddings {drafter.context} -> {target.context}", "to match the target")
    if lacks_image_token_index(target) and work.options.target_out and work.wants("vllm"):
        work.target_changes.fields["image_token_index"] = target.image_token
        work.did("image token", "added image_token_index to the target's config", "vLLM reads it under that name")


def _account(trained: Trained, drafter: Drafter, names: dict[str, list[str]]) -> dict[str, str]:
    fates = {name: f"dropped: {why}" for name, why in trained.dropped.items()}
    for name, stored in trained.stored_names.items():
        before, after = trained.drafter.weights.get(name), drafter.weights.get(name)
        if after is None:
            fates.setdefault(stored, "dropped: see the changes")
        else:
            kept = "kept" if after is before or (name == "d2t" and not trained.findings) else "rewritten"
            fates[stored] = kept if names[name] == [stored] else f"{kept} as {' and '.join(names[name])}"
    fates |= {names[name][0]: "added" for name in drafter.weights if name not in trained.stored_names}
    return dict(sorted(fates.items()))


def _describe_names(work: Work, trained: Trained, output: Checkpoint) -> None:
    before, after = (listing(c.config.texts("architectures")) for c in (trained.checkpoint, output))
    after = after or "GGUF eagle3"
    renamed = len(trained.checkpoint.tensors.keys() - output.tensors.keys() - trained.dropped.keys())
    if before != after or renamed:
        what = [f"architecture {before or 'none'} -> {after}"] * (before != after)
        work.did(
            "names", "; ".join(what + [f"{renamed} tensor names changed"] * bool(renamed)), "the reader's spelling"
        )
    else:
        work.skipped("names", "the architecture and tensors have the reader's names")


def confirm(
    output: Checkpoint, deployment: Deployment, profiles: Sequence[Profile], *, sample: bool = False
) -> tuple[list[Reading], list[Finding]]:
    """Read the output as each engine would. Whatever it still gets wrong, no conversion can put right."""
    readings = [read_as(profile, output, deployment, sample=sample) for profile in profiles]
    fix = "No files make this engine compute what the drafter does: leave it out, and see `eaglekit check` for others."
    findings = [
        replace(finding, fix=fix) if finding.severity == "error" and finding.code not in _MESSAGE_FIXES else finding
        for reading in readings
        for finding in reading.findings
    ]
    return readings, findings


def plan_conversion(
    trained: Trained, target: Target, profiles: tuple[Profile, ...], options: Conversion, serving: Serving
) -> Plan:
    """Raises `Refusal`, or gives a plan whose findings hold an error, when no files would do."""
    work = Work(trained.drafter, target, profiles, options, serving)
    quantized = frozenset(name for name, tensor in trained.drafter.weights.items() if tensor.parts)
    _settle_values(work, trained)
    normalise_vocabulary(work)
    normalise_tables(work)
    normalise_kv_heads(work)
    normalise_biases(work)
    dequantize_if_needed(work, quantized)
    normalise_ignore_list(work)
    cast_weights(work)
    output, names = _spell(work, trained)
    _describe_names(work, trained, output)
    deployment = Deployment(work.drafter, _changed_target(target, work.target_changes), serving)
    readings, findings = confirm(output, deployment, profiles)
    return Plan(
        output,
        deployment,
        work.target_changes,
        tuple(sorted(work.steps, key=lambda step: not step.applied)),
        _account(trained, work.drafter, names),
        tuple(readings),
        (*work.findings, *findings),
    )
