"""Checkpoints that eaglekit cannot read, each refused as what it is and never as a lost or stray tensor."""

from collections.abc import Collection

from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.layouts.names import without_prefixes

# A drafter under one of these has Llama's layers, with at most the options that eaglekit knows.
FAMILIAR_MODEL_TYPES = ("llama", "llama4", "llama4_text", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "gpt_oss")
_SPECULATORS_TYPES = (None, "eagle", "eagle3")
_SUPPORTED = "Give an EAGLE-1, EAGLE-2 or EAGLE-3 drafter with dense layers and ordinary attention."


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


def _other_method(checkpoint: Checkpoint) -> str | None:
    config, labels = checkpoint.config, _labels(checkpoint)
    names = " ".join(map(without_prefixes, checkpoint.tensors))
    steps = config.section("eagle_config").integer("parallel_draft_step") or 1
    speculators_type = config.text("speculators_model_type")
    marks = {
        "DFlash": "dflash" in labels or "dflash_config" in config,
        "DSpark": "dspark" in labels,
        "Medusa": "medusa" in labels or "medusa_num_heads" in config or "medusa_head" in names,
        "parallel drafting (P-EAGLE)": "mask_hidden" in names or "peagle" in labels or steps > 1,
        "MTP (multi-token prediction)": "mtp" in labels or any(mark in names for mark in ("eh_proj", "mtp.", "hnorm")),
        f"speculators {speculators_type}": speculators_type not in _SPECULATORS_TYPES,
        "DeepSeek MLA (latent attention)": config.values.get("kv_lora_rank") or "kv_a_proj" in names,
        "mixture-of-experts": ".experts." in names,
        "Gemma-layer EAGLE": "feedforward_layernorm" in names,
        "several-layer EAGLE-3 (with the embedding in every layer)": _joins_in_every_layer(checkpoint),
    }
    return next((method for method, is_marked in marks.items() if is_marked), None)


def refuse_other_methods(checkpoint: Checkpoint) -> None:
    if method := _other_method(checkpoint):
        raise EaglekitError(
            Code.UNSUPPORTED, f"This is a {method} checkpoint, which eaglekit does not support.", _SUPPORTED
        )


def _unknown_trainer(checkpoint: Checkpoint) -> str | None:
    """Trainers that copy the target's config leave its name there, and engines' names are built on such names."""
    names = checkpoint.config.texts("architectures")
    if not names or any("ForCausalLM" in name or "ForConditionalGeneration" in name for name in names):
        return None
    return listing(names)


def check_origin(checkpoint: Checkpoint, *, unknown: Collection[str], missing: Collection[str]) -> list[Finding]:
    """For files that no trainer's layout claims. The two lists hold the tensors that do not fit EAGLE."""
    architecture, model_type = _unknown_trainer(checkpoint), checkpoint.config.text("model_type") or "llama"
    misfit = f"holds {listing(unknown)}" if unknown else f"has no {listing(missing)}"
    fix = f"{_SUPPORTED} If it is one, name its layout with --from."
    if architecture and (unknown or missing):
        message = f"{architecture} is a method or trainer that eaglekit does not know: unlike EAGLE, it {misfit}."
        raise EaglekitError(Code.UNSUPPORTED, message, fix)
    if unknown and model_type not in FAMILIAR_MODEL_TYPES:
        message = f"eaglekit does not know drafters of the {model_type} family: unlike Llama's layers, this {misfit}."
        raise EaglekitError(Code.UNSUPPORTED, message, fix)
    if not architecture:
        return []
    message = f"{architecture} is from a trainer that eaglekit does not know; it is read as the original code would."
    fix = "If that is how it was trained, pass --from original; `eaglekit diagnose` can search for what differs."
    return [Finding(Code.VALUE_ASSUMED, message, "warning", fix=fix)]
