"""Spell the transformed drafter as a checkpoint that the chosen releases read."""

from collections.abc import Collection
from dataclasses import dataclass

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.conversion.tokenizer import gguf_tokenizer
from eaglekit.engines.release import DrafterClass, Release
from eaglekit.engines.requirements import unshifted_taps
from eaglekit.files.checkpoint import TOKEN_LIST_FILE, Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.mask import MaskFile
from eaglekit.files.public_names import in_hub_cache, is_local, public_name
from eaglekit.files.text import Json
from eaglekit.findings import Code, Finding, listing
from eaglekit.layouts import write
from eaglekit.layouts.canonical import canonical_values
from eaglekit.layouts.gguf import TENSOR_NAMES, spell_gguf
from eaglekit.layouts.read import Trained
from eaglekit.layouts.table import OUR_KEY
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.method import Spelling
from eaglekit.spec.weights import HEAD, MASK_EMBEDDING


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
    return Spelling(
        layout,
        names,
        own_head_field=max(_own_head_field(each, plan.drafter) for each in classes),
        later_norms=frozenset(each.later_norm for each in classes),
        nested_taps=max(unshifted_taps(release, plan.drafter, plan.target) for release in plan.releases),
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
    if target.multimodal and target.image_token is not None:
        config["image_token_index"] = config["image_token_id"] = target.image_token
    if drafter.quantization and drafter.quantization.config:
        config["quantization_config"] = drafter.quantization.config
    return dict(sorted(config.items())) | {OUR_KEY: _our_values(plan, trained)}


def spell(plan: PlanBuilder, trained: Trained) -> Spelled:
    drafter = plan.drafter
    gguf = None
    if any(release.container == "gguf" for release in plan.classes()):
        tokenizer = {} if plan.is_trial else gguf_tokenizer(plan.target)
        gguf = spell_gguf(drafter, _our_values(plan, trained), tokenizer)
        if is_only_gguf(plan.releases, plan.options.layout):
            return Spelled(gguf, {name: [TENSOR_NAMES.get(name, name)] for name in drafter.weights})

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
