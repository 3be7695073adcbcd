"""Checkpoints that eaglekit cannot read, each refused as what it is and never as a lost or stray tensor."""

import re
from collections.abc import Collection
from functools import cache

from eaglekit.drafters.dflash.config import own_fields
from eaglekit.drafters.layouts.muse import MUSE_CLASS, MUSE_TYPE
from eaglekit.drafters.layouts.names import without_prefixes
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.quantization.config import Quantization

# A drafter under one of these has Llama's layers, with at most the options that eaglekit knows.
FAMILIAR_MODEL_TYPES = ("llama", "llama4", "llama4_text", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "gpt_oss")
_SPECULATORS_TYPES = (None, "eagle", "eagle3", "dflash", "dflash2", "dspark")
SUPPORTED = (
    "That says nothing against the files or the engines. "
    "eaglekit reads dense EAGLE and EAGLE-3 drafters, and DFlash, DFlash2 and DSpark on Qwen3's layers."
)
# Trainers name a drafter after a family of models, or give it one of a few names of their own.
_FAMILY_CLASS = re.compile(r"(Eagle3?)?(?P<family>\w+)(ForCausalLM|ForConditionalGeneration)(Eagle3?)?")
_FAMILIAR_FAMILIES = re.compile(r"llama4?|mi[sx]tral|qwen(2|25|3)(moe|vl|vlmoe)?|phi3|gptoss|deepseekv[23]")
_EAGLE_CLASSES = re.compile(r"(Llama|Qwen3)?(Eagle3?|EAGLE)(DraftModel|Model|Speculator)")
_RELATIVES = ("Laguna", "Domino", "XPress", "DSpine", "LiLiCorr", "DFly")  # of DFlash
_BLOCK_CLASSES = re.compile(rf"(Qwen3|Qwen3Omni|Ling)?(DFlash2?|DSpark)(DraftModel|Model|Speculator)|{MUSE_CLASS}")
_BLOCK_MODEL_TYPES = (None, "qwen3", "dflash", MUSE_TYPE)
# Options of some block drafters, each with the value that leaves it off.
_BLOCK_EXTRAS = {
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "use_gemma_norm": False,
    "use_aux_hidden_state": True,
    "hc_count": 0,
}


@cache
def family_stem(name: str) -> str:
    """What Qwen3MoeForCausalLM and qwen3_moe have in common."""
    return re.sub("(ForCausalLM|ForConditionalGeneration|LMHeadModel|_text)$", "", name).replace("_", "").lower()


def _labels(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    labels = [
        *config.texts("architectures"),
        config.text("model_type") or "",
        config.text("speculators_model_type") or "",
        str(checkpoint.metadata.get("strategy", "")),
        str(checkpoint.metadata.get("general.architecture", "")),
    ]
    return " ".join(labels).lower()


def _joins_in_every_layer(checkpoint: Checkpoint) -> bool:
    """EAGLE-3's second layer takes only the first one's output. Some trainers give it the embedding too."""
    shapes = {without_prefixes(name): tensor.shape for name, tensor in checkpoint.tensors.items()}
    inputs = shapes.get("layers.1.self_attn.q_proj.weight", ())[1:]
    return bool(inputs) and shapes.get("layers.1.post_attention_layernorm.weight") == (inputs[0] / 2,)


def is_block_drafter(checkpoint: Checkpoint) -> bool:
    labels = _labels(checkpoint)
    is_marked = any(mark in labels for mark in ("dflash", "dspark", MUSE_TYPE)) or "dflash_config" in checkpoint.config
    return is_marked or "hidden_norm.weight" in map(without_prefixes, checkpoint.tensors)


def _relative_of_dflash(checkpoint: Checkpoint) -> str | None:
    labels = f"{_labels(checkpoint)} {own_fields(checkpoint.config).text('projector_type')}".lower()
    return next((name for name in _RELATIVES if name.lower() in labels), None)


def _other_block_drafter(checkpoint: Checkpoint, names: str) -> str | None:
    inner = checkpoint.config.section("transformer_layer_config")
    own = own_fields(checkpoint.config.with_values(inner.values) if inner.values else checkpoint.config)
    method = "DSpark" if "dspark" in _labels(checkpoint) else "DFlash"
    classes = [name for name in checkpoint.config.texts("architectures") if re.search("DFlash|DSpark", name)]
    has_qwens_layers = "self_attn.q_norm." in names and "feedforward_layernorm" not in names
    extras = [key for key, off in _BLOCK_EXTRAS.items() if own.values.get(key) not in (None, off)]
    if own.text("attention_mode") == "mla" or "kv_a_proj" in names:
        return f"{method} (with latent attention, attention_mode: mla)"
    if others := [name for name in classes if not _BLOCK_CLASSES.fullmatch(name)]:
        return f"{method} (on the backbone of {others[0]}, not Qwen3's)"
    if own.text("model_type") not in _BLOCK_MODEL_TYPES and not has_qwens_layers:
        return f"{method} (on a {own.text('model_type')} backbone, not Qwen3's)"
    return f"{method} (with {listing(extras)})" if extras else None


def _other_method(checkpoint: Checkpoint) -> str | None:
    config, labels = checkpoint.config, _labels(checkpoint)
    names = " ".join(map(without_prefixes, checkpoint.tensors))
    if is_block_drafter(checkpoint) and (
        other := _relative_of_dflash(checkpoint) or _other_block_drafter(checkpoint, names)
    ):
        return other
    steps = config.section("eagle_config").integer("parallel_draft_step") or 1
    speculators_type = config.text("speculators_model_type")
    has_latents = config.values.get("kv_lora_rank") or "kv_a_proj" in names
    is_assistant = "assistant" in labels and not is_block_drafter(checkpoint)
    marks = {
        f"{listing(config.texts('architectures')) or config.text('model_type')} assistant": is_assistant,
        "Medusa": "medusa" in labels or "medusa_num_heads" in config or "medusa_head" in names,
        "parallel drafting (P-EAGLE)": "mask_hidden" in names or "peagle" in labels or steps > 1,
        "MTP (multi-token prediction)": "mtp" in labels or any(mark in names for mark in ("eh_proj", "mtp.", "hnorm")),
        f"speculators {speculators_type}": speculators_type not in _SPECULATORS_TYPES,
        "mixture-of-experts": ".experts." in names,
        "DeepSeek MLA (latent attention) EAGLE-1": has_latents and "layers.0.hidden_norm." not in names,
        "Gemma-layer EAGLE": "feedforward_layernorm" in names,
        "several-layer EAGLE-3 (with the embedding in every layer)": _joins_in_every_layer(checkpoint),
    }
    return next((method for method, is_marked in marks.items() if is_marked), None)


def refuse_other_methods(checkpoint: Checkpoint) -> None:
    if method := _other_method(checkpoint):
        raise EaglekitError(
            Code.UNSUPPORTED, f"This is a {method} checkpoint, which eaglekit does not support.", SUPPORTED
        )


def refuse_unknown_format(quantization: Quantization | None) -> None:
    if quantization and quantization.unknown_format:
        message = f"This drafter is quantized as {quantization.unknown_format}, which eaglekit does not cover."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give the drafter as it was before it was quantized.")


def _unknown_trainer(checkpoint: Checkpoint, target: Target | None) -> str | None:
    """Its architectures, unless one is known. Trainers that copy the target's config leave the target's name there."""
    names = checkpoint.config.texts("architectures")
    copied = [checkpoint.config.text("model_type") or ""]
    if target:
        copied = [target.family, target.model_type, *target.config.texts("architectures")]

    def is_known(name: str) -> bool:
        if found := _FAMILY_CLASS.fullmatch(name):
            family = family_stem(found["family"])
            return bool(_FAMILIAR_FAMILIES.fullmatch(family)) or family in map(family_stem, copied)
        return bool(_EAGLE_CLASSES.fullmatch(name) or _BLOCK_CLASSES.fullmatch(name))

    return listing(names) if names and not any(map(is_known, names)) else None


def refuse_misfit(
    checkpoint: Checkpoint, target: Target | None, *, unknown: Collection[str], missing: Collection[str]
) -> None:
    """For files that no trainer's layout claims. The two lists hold the tensors that do not fit EAGLE."""
    architecture, model_type = _unknown_trainer(checkpoint, target), checkpoint.config.text("model_type") or "llama"
    misfit = f"holds {listing(unknown)}" if unknown else f"has no {listing(missing)}"
    fix = f"{SUPPORTED} If it is one, name its layout with --from."
    if architecture and (unknown or missing):
        message = f"{architecture} is a method or trainer that eaglekit does not know: unlike EAGLE, it {misfit}."
        raise EaglekitError(Code.UNSUPPORTED, message, fix)
    if unknown and model_type not in FAMILIAR_MODEL_TYPES:
        message = f"eaglekit does not know drafters of the {model_type} family: unlike Llama's layers, this {misfit}."
        raise EaglekitError(Code.UNSUPPORTED, message, fix)


def check_trainer(checkpoint: Checkpoint, target: Target | None, layout: str) -> list[Finding]:
    """Tensors that fit a known method do not show that they compute it."""
    architecture = _unknown_trainer(checkpoint, target)
    if not architecture:
        return []
    message = f"{architecture} is a method or trainer that eaglekit does not know; its tensors fit the {layout} layout."
    fix = f"If that is how it was trained, pass --from {layout}; `eaglekit diagnose` can search for what differs."
    return [Finding(Code.VALUE_ASSUMED, message, fix=fix, undecided=True)]
