"""The ways to draft without a trained `Drafter`: n-gram lookup, a small model of its own, and Gemma 4's assistant."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from eaglekit.drafters.mtp.assistant import Assistant, find_assistant
from eaglekit.drafters.mtp.head import Head, find_head
from eaglekit.drafters.spec.cost import NO_WEIGHTS, DraftCost
from eaglekit.drafters.spec.target import Target, open_model
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import tensor_files
from eaglekit.io.source import ModelName, open_source
from eaglekit.io.text import Json, read_object
from eaglekit.options import Decoding

_USUAL_NGRAM = 5  # vLLM's default
MOST_EAGLE_LAYERS = 4  # without a drafter's name or fields, a deeper config is a whole model's
_DRAFTER_CLASSES = re.compile("eagle|dflash|dspark|medusa|speculator|draft|assistant|mtp", re.IGNORECASE)
_DRAFTER_FIELDS = ("draft_vocab_size", "dflash_config", "eagle_config", "speculators_config", "eaglekit")
_DRAFTER_TENSORS = re.compile(r"^(model\.)?(fc|context_proj)\.|hidden_norm\.|midlayer\.|d2t$|medusa")
_FINAL_NORM = re.compile(r"^(\w+\.){0,2}(norm|norm_f|ln_f|final_\w*norm|embedding_norm)\.weight$")


@dataclass(frozen=True, slots=True)
class Lookup:
    """It finds the longest earlier match of the last tokens, and drafts what followed that."""

    name: ClassVar[str] = "ngram"
    title: ClassVar[str] = "n-gram lookup"
    layer_ids: ClassVar[tuple[int, ...]] = ()
    cost: ClassVar[DraftCost] = NO_WEIGHTS

    shortest: int = _USUAL_NGRAM
    longest: int = _USUAL_NGRAM

    @property
    def lengths(self) -> dict[str, int]:
        """Under vLLM's names."""
        return {"prompt_lookup_min": self.shortest, "prompt_lookup_max": self.longest}


@dataclass(frozen=True, slots=True)
class Standalone:
    name: ClassVar[str] = "draft_model"
    title: ClassVar[str] = "draft model"

    model: Target


Alternative = Lookup | Standalone | Assistant


def lookup_for(decoding: Decoding) -> Lookup:
    """As in vLLM, a length that is not stated is the other one."""
    shortest = decoding.prompt_lookup_min or decoding.prompt_lookup_max or _USUAL_NGRAM
    return Lookup(shortest, decoding.prompt_lookup_max or shortest)


def names_lookup(name: ModelName) -> bool:
    return name == Lookup.name and not os.path.exists(name)


def head_named_by(name: ModelName) -> Head | None:
    return None if names_lookup(name) else find_head(name)


def _is_whole(model: Target) -> bool:
    """EAGLE drafters often have a whole model's config. Without weights, only their few layers give them away."""
    config = model.config
    classes = " ".join([*config.texts("architectures"), model.family])
    if _DRAFTER_CLASSES.search(classes) or any(config.values.get(field) for field in _DRAFTER_FIELDS):
        return False
    if not model.source or not model.weight_files():
        return model.num_layers > MOST_EAGLE_LAYERS
    if not model.weight_files()[0].endswith(".safetensors") and model.num_layers <= MOST_EAGLE_LAYERS:
        return False  # a pickle is slow to open, and most drafters of the first trainer are one
    names = tensor_files(model.source)
    has_last_layer = any(f"layers.{model.num_layers - 1}." in name for name in names)
    return has_last_layer and any(map(_FINAL_NORM.search, names)) and not any(map(_DRAFTER_TENSORS.search, names))


def whole_model(name: ModelName) -> Target | None:
    """None for a drafter. What is wrong with one is said when it is read as such."""
    source, chosen = open_source(name)
    if chosen and not chosen.endswith(".json"):
        return None
    with suppress(EaglekitError):
        model = open_model(source, chosen, None)
        return model if _is_whole(model) else None
    return None


def has_sizes_of(model: Target, target: Target) -> bool:
    return (model.hidden_size, model.num_layers) == (target.hidden_size, target.num_layers)


def find_alternative(name: ModelName, decoding: Decoding, target: Target) -> Alternative | None:
    """A copy of the target that has an MTP head stands for that head."""
    if names_lookup(name):
        return lookup_for(decoding)
    if assistant := find_assistant(name):
        return assistant
    model = whole_model(name)
    if not model or not model.weight_files() or (has_sizes_of(model, target) and find_head(name)):
        return None
    return Standalone(model)


def _vocabulary(model: Target) -> Json | None:
    if not model.source or "tokenizer.json" not in model.source.files:
        return None
    stored = Fields(read_object(model.source.fetch("tokenizer.json"), limits.DATA_BYTES), model.name)
    return {"own": stored.section("model").values.get("vocab"), "added": _added_tokens(stored)}


def _added_tokens(stored: Fields) -> list[tuple[object, object]]:
    added = stored.values.get("added_tokens")
    tokens = [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    return [(token.get("id"), token.get("content")) for token in tokens]


@dataclass(frozen=True, slots=True)
class TokenizerMatch:
    has_same_words: bool
    has_same_special_tokens: bool


def compare_tokenizers(model: Target, target: Target) -> TokenizerMatch | None:
    """None unless both have a tokenizer.json at hand."""
    ours, theirs = _vocabulary(model), _vocabulary(target)
    if not (ours and theirs):
        return None
    return TokenizerMatch(ours["own"] == theirs["own"], ours["added"] == theirs["added"])


def check_standalone(standalone: Standalone, target: Target, match: TokenizerMatch | None) -> list[Finding]:
    model, fix = standalone.model, "Choose a smaller model of the target's own family."
    if model.vocab_size != target.vocab_size:
        message = f"{model.name} has {model.vocab_size} tokens, and the target {target.vocab_size}."
        return [Finding(Code.WRONG_TARGET, message, consequence="Neither engine starts with the two.", fix=fix)]
    if match and not match.has_same_words:
        return [Finding(Code.WRONG_TARGET, f"{model.name} has another tokenizer than the target.", fix=fix)]
    return []
