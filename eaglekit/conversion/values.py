"""Safe transform: the config's values. Reading has settled most of them, and these steps say so."""

from eaglekit.conversion.builder import PlanBuilder
from eaglekit.engines.release import Fault
from eaglekit.engines.requirements import missing_image_field
from eaglekit.findings import errors
from eaglekit.layouts.read import Trained
from eaglekit.rules.drafter import REPAIRED
from eaglekit.spec.stored import FROM_DEFAULT, FROM_USER


def describe_reading(plan: PlanBuilder, trained: Trained) -> None:
    drafter = trained.drafter
    for finding in errors(trained.findings):
        if finding.code in REPAIRED:
            plan.did("repair", finding.message, f"finding {finding.code}")
    for name, source in drafter.sources.items():
        if source == FROM_USER:
            plan.did("override", f"{name}: {drafter.options.get(name, 'as chosen')}", "you gave it")
    if trained.stated_layers not in (None, drafter.num_layers):
        what = f"num_hidden_layers {trained.stated_layers} -> {drafter.num_layers}"
        plan.did("layers", what, "counted from the tensors")
    if trained.stated_tied:
        plan.did("tied flag", "tie_word_embeddings true -> false", "SGLang would drop the head")
    if drafter.method.tap_count and drafter.sources.get("taps") == FROM_DEFAULT:
        plan.did("taps", f"wrote the default boundaries {list(drafter.method.taps)}", "the source does not state them")


def raise_context(plan: PlanBuilder) -> None:
    ours, theirs = plan.drafter.context_length, plan.target.context_length
    if theirs and ours < theirs:
        plan.set_options(context_length=theirs)
        plan.did("context", f"max_position_embeddings {ours} -> {theirs}", "to match the target")


def name_image_token(plan: PlanBuilder) -> None:
    """Without an overlay, the launch command does it."""
    if not plan.options.target_out:
        return
    for release in plan.releases:
        field = missing_image_field(release, plan.target)
        if field and field not in plan.target_changes.fields:
            plan.target_changes.fields[field] = plan.target.image_token
            plan.did("image token", f"added {field} to the target's config", f"{release.name} reads it under that name")


def _reaches_drafter(plan: PlanBuilder, key: str) -> bool:
    """The context is left out: `raise_context` has made it the target's."""
    return key not in plan.target.idle_overrides and key != "max_position_embeddings"


def move_overrides_to_overlay(plan: PlanBuilder) -> None:
    """Once the target's own files state them, the launch command need not."""
    leaking = plan.struck_by(Fault.OVERRIDES_REACH_DRAFTER)
    overrides = plan.serving.hf_overrides
    if leaking and plan.options.target_out and any(_reaches_drafter(plan, key) for key in overrides):
        plan.target_changes.overrides = overrides
        why = f"{leaking[0].name} would apply them to the drafter too"
        plan.did("overrides", f"wrote {', '.join(overrides)} into the target's config", why)
