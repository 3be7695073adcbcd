"""Fit one model's MTP head to another model, or to an engine's loader."""

import re
from collections.abc import Iterable

from eaglekit.conversion.builder import Refusal
from eaglekit.drafters.mtp.gaps import module_of, stated_experts
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.spec.target import Target, VocabWeight
from eaglekit.engines.mtp.modules import STACKED_EXPERTS
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.tensors import BY_NAME, FLOATS, Array, Tensor, cast, compare, map_blocks
from eaglekit.io.text import Json

Tensors = dict[str, Tensor]

_GIVE_THE_BASE = "Give the model that it was made from: `eaglekit convert BASE --target MODEL ...`."
_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude", "exclude_modules", "dynamic")
_SCALE = re.compile(r"\.(weight_scale\w*|weight_packed|qweight|scales?)$")


def _sizes(head: Head) -> Json:
    """Engines build the head's layer from the model's config."""
    model = head.model
    sizes = {key: getattr(model, key) for key in ("num_layers", "hidden_size", "num_heads", "num_kv_heads")}
    sizes |= {"number of experts": stated_experts(model), "expert size": model.text.integer("moe_intermediate_size")}
    return {"family": head.family.title if head.family else model.model_type} | sizes


def refuse_unfit(original: Head, head: Head) -> None:
    if original.missing:
        fix = _GIVE_THE_BASE if original.family else "Use a separate drafter."
        raise Refusal(f"{original.model.name} has no head to give: it lacks {listing(original.missing)}.", fix)
    for (size, theirs), ours in zip(_sizes(original).items(), _sizes(head).values(), strict=True):
        if theirs and ours and theirs != ours:
            message = f"{original.model.name} is another model: its {size} is {theirs}, not {ours}."
            raise Refusal(message, _GIVE_THE_BASE, Code.WRONG_TARGET)


def refuse_rotated(*models: Target) -> None:
    for model in models:
        if model.quantization and model.quantization.config.get("transform_config"):
            message = f"The weights of {model.name} were rotated, so a head may not fit both models."
            raise Refusal(message, "Quantize it again, with the head loaded.")


def is_same_head(ours: Tensors, theirs: Tensors) -> bool:
    """By the tensors that neither holds quantized. One expert stands for all."""
    scaled = {module_of(name) for name in (*ours, *theirs) if _SCALE.search(name)}
    common = [name for name in ours if name in theirs and module_of(name) not in scaled]
    sampled = [name for name in common if not re.search(r"\.experts\.[1-9]", name)]
    return bool(sampled) and all(compare(ours[name], theirs[name], sample=True) != "different" for name in sampled)


def rehomed(tensors: Tensors, head: Head, homes: Iterable[str]) -> Tensors:
    """With a new home for each of the head's modules."""
    moves = {head.home(module): home for module, home in enumerate(homes)}

    def moved(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old)), name)

    return {moved(name): tensor for name, tensor in tensors.items()}


def with_vocabulary_of(model: Target, head: Head, tensors: Tensors) -> Tensors:
    """Where tokens were added, the head's copies of the embedding and the LM head become the model's."""
    if model.vocab_size == head.model.vocab_size or not head.family:
        return tensors
    for parts in map(head.parts, range(head.layer_count)):
        copies: dict[VocabWeight, str | None] = {"embedding": parts.embedding, "head": parts.output}
        for which, start in copies.items():
            if start and f"{start}weight" in tensors:
                tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(start)}
                tensors[f"{start}weight"] = map_blocks(model.require(which), lambda block: block)
    return tensors


def has_same_format(first: Target, second: Target) -> bool:
    """Of their quantized weights, whichever those are."""
    configs = [each.quantization.config if each.quantization else {} for each in (first, second)]
    ours, theirs = ({key: value for key, value in config.items() if key not in _LISTS} for config in configs)
    return bool(ours) and ours == theirs


def dequantized(tensors: Tensors, model: Target, like: Target) -> Tensors:
    """Those of the `model`, in the type of another."""
    quantization, dtype = model.quantization, BY_NAME.get(like.dtype or "", "BF16")
    if not quantization or not any(map(_SCALE.search, tensors)):
        return tensors
    folded = fold_quantized(tensors, quantization) if quantization.can_be_unpacked else {}
    if not folded or any(tensor.dtype not in FLOATS and len(tensor.shape) > 2 for tensor in folded.values()):
        message = f"The head of {model.name} must be dequantized, but eaglekit cannot read its {quantization.method}."
        raise Refusal(message, "Give a model whose head is not quantized: `eaglekit convert BASE --target MODEL ...`.")
    return {
        name: map_blocks(tensor, lambda block: cast(block, dtype), dtype) if tensor.parts else tensor
        for name, tensor in folded.items()
    }


def _slice(stack: Tensor, expert: int, first: int, rows: int) -> Tensor:
    def read(start: int, stop: int) -> Array:
        return stack.read(expert, expert + 1)[0, first + start : first + stop]

    return Tensor(stack.dtype, (rows, stack.shape[2]), read, stack.remote)


def unstacked(tensors: Tensors) -> Tensors:
    """transformers holds a layer's experts in one tensor, with the gate's rows before the others."""
    parted = {}
    for name, tensor in tensors.items():
        found = STACKED_EXPERTS.search(name)
        if not found or len(tensor.shape) != 3 or tensor.dtype not in FLOATS:
            parted[name] = tensor
            continue
        parts = found[1].split("_")
        rows = tensor.shape[1] // len(parts)
        for expert in range(tensor.rows):
            for index, part in enumerate(parts):
                parted[f"{module_of(name)}.{expert}.{part}_proj.weight"] = _slice(tensor, expert, index * rows, rows)
    return parted


def _missing(theirs: Fields, ours: Fields, depth: int) -> Json:
    def is_lost(key: str, value: object) -> bool:
        own = ours.values.get(key)
        was_cut = isinstance(value, list) and len(value) > depth and own == value[:depth]
        return was_cut or (bool(re.search("mtp|nextn", key)) and bool(value) and own != value)

    return {key: value for key, value in theirs.values.items() if is_lost(key, value)}


def missing_fields(original: Target, model: Target) -> tuple[Json, Json]:
    """Those that describe the head, at the top of the config and in the language model's. A list with an entry for
    each layer may have had some for the head's."""
    top = _missing(original.config, model.config, model.num_layers) if "text_config" in original.config else {}
    return top, _missing(original.text, model.text, model.num_layers)
