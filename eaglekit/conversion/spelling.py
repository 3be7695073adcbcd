"""Spell the transformed drafter as a checkpoint that the chosen releases read."""

from collections.abc import Collection
from dataclasses import dataclass

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts import write
from eaglekit.drafters.layouts.canonical import canonical_values
from eaglekit.drafters.layouts.gguf import spell_gguf, tensor_names
from eaglekit.drafters.layouts.muse import MUSE_CLASS, MUSE_TARGET
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.layouts.table import OUR_KEY
from eaglekit.drafters.spec.drafter import Drafter, Spelling
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import HEAD, MASK_EMBEDDING
from eaglekit.engines.releases.faults import unshifted_aux_layers
from eaglekit.engines.releases.release import DrafterClass, Fault, Release
from eaglekit.engines.trtllm_blocks import open_window_fields
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import TOKEN_LIST_FILE, Checkpoint
from eaglekit.io.formats.companions import MaskFile
from eaglekit.io.privacy import in_hub_cache, is_local, public_name
from eaglekit.io.text import Json, read_object

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5


def _tokens(stored: Fields, vocab_size: int) -> list[tuple[str, int]]:
    """The text and the type of each."""
    vocabulary = stored.section("model").values["vocab"]
    if isinstance(vocabulary, dict):
        tokens = {index: (str(piece), _NORMAL) for piece, index in vocabulary.items()}
    else:  # pairs of a piece and its score
        tokens = {index: (str(pair[0]), _NORMAL) for index, pair in enumerate(vocabulary)}
    for added in stored.values.get("added_tokens") or ():
        tokens[added["id"]] = (str(added["content"]), _CONTROL if added.get("special") else _USER_DEFINED)
    return [tokens.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(vocab_size)]


def _model(stored: Fields) -> Json:
    stated = stored.section("model").values.get("merges") or ()
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stated]
    if merges and "ByteLevel" in str(stored.values.get("decoder")):
        return {"model": "gpt2", "pre": "default", "merges": merges}
    return {"model": "llama"}


def _metadata(stored: Fields, target: Target) -> Json:
    tokens = _tokens(stored, target.vocab_size)
    values = _model(stored)
    values["tokens"] = [piece for piece, _ in tokens]
    values["token_type"] = [kind for _, kind in tokens]
    for key in ("bos_token_id", "eos_token_id"):
        token = target.text.values.get(key)
        if isinstance(token, list) and token:
            token = token[0]
        if type(token) is int and 0 <= token < target.vocab_size:
            values[key] = token
    return values


def _placeholders(vocab_size: int) -> Json:
    tokens = [f"[PAD{index}]" for index in range(vocab_size)]
    return {"model": "llama", "tokens": tokens, "token_type": [_UNUSED] * vocab_size}


def gguf_tokenizer(target: Target, *, needs_tokens: bool) -> Json:
    """llama.cpp takes a block drafter's mask token only from a file that has tokens, whose text it never uses."""
    values: Json = {"model": "none"}
    if target.source and "tokenizer.json" in target.source.files:
        path = target.source.fetch("tokenizer.json")
        try:
            values = _metadata(Fields(read_object(path, limits.DATA_BYTES), str(path)), target)
        except (AttributeError, LookupError, TypeError) as error:
            raise EaglekitError(Code.BAD_FILE, f"{path} is not a tokenizer.", "Download it again.") from error
    elif needs_tokens:
        values = _placeholders(target.vocab_size)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


@dataclass(frozen=True, slots=True)
class Spelled:
    checkpoint: Checkpoint
    names: dict[str, list[str]]  # what each canonical weight is called in it


def is_only_gguf(releases: Collection[Release], layout: str | None) -> bool:
    return not layout and {release.container for release in releases} == {"gguf"}


def architectures(drafter: Drafter, classes: Collection[DrafterClass]) -> tuple[str, ...]:
    """Where no one name suits every engine there are several, and each engine takes the first that it registers."""
    own = drafter.method.architecture(drafter)
    names = [each.architectures[0] for each in classes if each.stands_for == own]
    if not names or any(each.stands_for != own for each in classes):
        names.append(own)
    return tuple(dict.fromkeys(names))


def _own_head_field(drafter_class: DrafterClass, drafter: Drafter) -> str:
    has_whole_head = HEAD in drafter.weights and drafter.draft_vocab_size == drafter.vocab_size
    return drafter_class.block.own_head_field if drafter_class.block and has_whole_head else ""


def _target_name(plan: PlanBuilder) -> str:
    """speculators loads the target by this name, so only a folder that is published gives up a local path."""
    name = plan.target.name
    if not is_local(name) or in_hub_cache(name):
        return public_name(name)
    if plan.publication:
        return plan.publication.target
    message = "The speculators layout must name its target, so config.json holds the path of that folder."
    fix = "Before you share it, convert with the target's Hub id, or use `eaglekit run`."
    plan.findings.append(Finding(Code.NOT_FOR_THE_HUB, message, "warning", fix=fix))
    return name


def _spelling(plan: PlanBuilder) -> Spelling:
    layout, classes = plan.options.layout, plan.classes().values()
    names = architectures(plan.drafter, classes)
    if layout == "speculators":
        return Spelling(layout, names, target_name=_target_name(plan))
    if layout or not classes:
        return Spelling(layout, names)
    if plan.target.family == MUSE_TARGET and plan.struck_by(Fault.TAKES_MUSE_INPUTS):
        names += (MUSE_CLASS,)  # an engine builds the first that it registers
    return Spelling(
        layout,
        names,
        states_input_ids=bool(plan.struck_by(Fault.TAKES_BLOCK_INPUTS)),
        own_head_field=max(_own_head_field(each, plan.drafter) for each in classes),
        later_norms=frozenset(each.later_norm for each in classes),
        nested_ids=max(unshifted_aux_layers(release, plan.drafter, plan.target) for release in plan.releases),
    )


def _refuse_inexpressible(plan: PlanBuilder) -> None:
    layout = plan.options.layout
    if obstacles := write.inexpressible(plan.drafter, layout, plan.target):
        subject = f"The {layout} layout cannot" if layout else "The engine's class for this method cannot"
        raise Refusal(f"{subject} express {listing(obstacles)}.", "`eaglekit validate` can still measure the drafter.")


def _our_values(plan: PlanBuilder, trained: Trained) -> Json:
    own = [finding.message for finding in plan.findings if finding.code is Code.LOSSY]
    return canonical_values(plan.drafter, trained.guesses, dict.fromkeys((*trained.losses, *own)))


def _config(plan: PlanBuilder, spelling: Spelling, trained: Trained) -> Json:
    drafter, target = plan.drafter, plan.target
    config = write.write_config(drafter, spelling, target) | dict(trained.token_fields)
    blocks = [each.block for release, each in plan.classes().items() if release.container != "gguf"]
    if blocks and all(block and block.open_windows_need_use_swa for block in blocks) and not spelling.layout:
        config |= open_window_fields(drafter, config)
    if target.multimodal and target.image_token is not None:
        config["image_token_index"] = config["image_token_id"] = target.image_token
    if drafter.quantization and drafter.quantization.config:
        config["quantization_config"] = drafter.quantization.config
    return dict(sorted(config.items())) | {OUR_KEY: _our_values(plan, trained)}


def spell(plan: PlanBuilder, trained: Trained) -> Spelled:
    drafter = plan.drafter
    gguf = None
    if any(release.container == "gguf" for release in plan.classes()):
        tokenizer = (
            {} if plan.is_trial else gguf_tokenizer(plan.target, needs_tokens=isinstance(drafter.method, DFlash))
        )
        gguf = spell_gguf(drafter, plan.target, _our_values(plan, trained), tokenizer)
        if is_only_gguf(plan.releases, plan.options.layout):
            names = tensor_names(drafter)
            return Spelled(gguf, {name: [names.get(name, name)] for name in drafter.weights})

    _refuse_inexpressible(plan)
    spelling = _spelling(plan)
    mask = drafter.weights.get(MASK_EMBEDDING)
    checkpoint = Checkpoint(
        Fields(_config(plan, spelling, trained)),
        write.stored_tensors(drafter.without(MASK_EMBEDDING), spelling),
        modelopt=drafter.quantization.modelopt if drafter.quantization else None,
        gguf=gguf,
        token_list=TOKEN_LIST_FILE if drafter.has_token_list else None,
        mask_file=MaskFile(mask, drafter.options["mask_token_id"]) if mask else None,
    )
    return Spelled(checkpoint, write.stored_names(drafter, spelling))
