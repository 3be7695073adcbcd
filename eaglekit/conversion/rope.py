"""Spell the rotation so that an engine with its own idea of a scaling applies the one that was trained."""

from dataclasses import replace

from eaglekit.blocks.mla import LatentAttention
from eaglekit.conversion.builder import PlanBuilder
from eaglekit.engines.release import Fault
from eaglekit.engines.rope import rope_as_applied
from eaglekit.files.text import Json
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.rope import frequencies, same_rotation, yarn_gain

_NAME = "rope"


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


def with_latent_pairs_adjacent(drafter: Drafter) -> Drafter:
    attention = drafter.attention
    if not isinstance(attention, LatentAttention) or attention.rope_interleave:
        return drafter
    reordered = {name: attention.with_adjacent_pairs(name, tensor) for name, tensor in drafter.weights.items()}
    return drafter.with_weights(reordered).with_options(rope_interleave=True)


def normalise_rope(plan: PlanBuilder) -> None:
    if (reordered := with_latent_pairs_adjacent(plan.drafter)) is not plan.drafter:
        plan.drafter = reordered
        plan.did(_NAME, "reordered the rotated rows into adjacent pairs", "vLLM does not read rope_interleave")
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
