"""Safe transforms of the config: its values, most of which reading has settled, and RoPE in a spelling that each
engine takes as it was meant."""

from dataclasses import replace

from eaglekit.conversion.builder import PlanBuilder
from eaglekit.drafters.checks.drafter import REPAIRED
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT, FROM_USER
from eaglekit.engines.releases.faults import missing_image_field
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.shared.rope import rope_as_applied
from eaglekit.findings import errors
from eaglekit.io.text import Json
from eaglekit.nn.rope import frequencies, same_rotation, yarn_gain

_NAME = "rope"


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
    if drafter.method.num_aux_layers and drafter.sources.get("taps") == FROM_DEFAULT:
        plan.did(
            "taps", f"wrote the default layers {list(drafter.method.aux_layers)}", "the source does not state them"
        )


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


def _restate(plan: PlanBuilder, scaling: Json | None, what: str, why: str) -> None:
    plan.set_options(rope=replace(plan.drafter.attention.rope, scaling=scaling))
    plan.did(_NAME, what, why)


def _state_yarn_gain(plan: PlanBuilder, scaling: Json, gain: float, why: str) -> None:
    kept = {key: value for key, value in scaling.items() if key not in ("mscale", "mscale_all_dim")}
    stated = {"attention_factor": gain, "attn_factor": gain / yarn_gain(scaling["factor"])}
    _restate(plan, kept | stated, "wrote YaRN's gain as attention_factor and attn_factor", why)


def _state_longrope(plan: PlanBuilder, scaling: Json, gain: float, why: str) -> None:
    _restate(plan, scaling | {"short_mscale": gain, "long_mscale": gain}, "wrote LongRoPE's gain", why)
    if plan.struck_by(Fault.LONG_FACTORS_THROUGHOUT) and scaling["long_factor"] != scaling["short_factor"]:
        fixed = dict(plan.drafter.attention.rope.scaling or {}) | {"long_factor": scaling["short_factor"]}
        _restate(plan, fixed, "replaced LongRoPE's long factors with the short ones", why)
        plan.warn_of_loss(
            f"The rotation is as trained only up to {scaling['original_max_position_embeddings']} tokens."
        )


def with_usual_pairs(drafter: Drafter) -> Drafter:
    attention = drafter.attention
    if attention.rope_interleave == attention.usual_interleave:
        return drafter
    reordered = {name: attention.with_usual_pairs(name, tensor) for name, tensor in drafter.weights.items()}
    return drafter.with_weights(reordered).with_options(rope_interleave=attention.usual_interleave)


def normalise_rope(plan: PlanBuilder) -> None:
    if (reordered := with_usual_pairs(plan.drafter)) is not plan.drafter:
        plan.drafter = reordered
        pairs = "adjacent pairs" if reordered.attention.rope_interleave else "halves"
        plan.did(_NAME, f"reordered the rotated rows into {pairs}", "vLLM does not read rope_interleave")
    rope, head_dim = plan.drafter.attention.rope, plan.drafter.attention.head_dim
    applied = {release: rope_as_applied(release, plan.drafter, plan.target) for release in plan.releases}
    unable = [release for release, theirs in applied.items() if not same_rotation(theirs, rope, head_dim)]
    if not unable or not rope.scaling:
        return
    why = f"{unable[0].name} would rotate otherwise"
    _, gain = frequencies(rope, head_dim)
    if rope.kind == "yarn":
        _state_yarn_gain(plan, dict(rope.scaling), gain, why)
    elif rope.kind == "longrope":
        _state_longrope(plan, dict(rope.scaling), gain, why)
    elif rope.kind == "dynamic":
        _restate(plan, None, "dropped dynamic NTK, which changes nothing within the trained context", why)
        plan.warn_of_loss("The rotation is as trained only within the drafter's trained context.")
