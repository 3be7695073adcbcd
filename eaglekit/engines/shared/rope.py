"""Where an engine rotates otherwise than transformers does, given the same fields."""

from dataclasses import replace

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.releases.faults import strikes
from eaglekit.engines.releases.release import Fact, Fault, Release
from eaglekit.io.fields import Fields
from eaglekit.io.text import Json
from eaglekit.nn.rope import Rope, frequencies, longrope_gain

_OPTIONAL_YARN_FIELDS = (
    "attention_factor",
    "attn_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
)


def _yarn(release: Release, rope: Rope, head_dim: int) -> Rope:
    """`attn_factor` is the engines' own field. It multiplies the gain, where `attention_factor` replaces it."""
    unread = set(_OPTIONAL_YARN_FIELDS) - release.fact(Fact.YARN_FIELDS)
    scaling = {key: value for key, value in (rope.scaling or {}).items() if key not in unread}
    if multiplier := Fields(scaling, prefix="rope_scaling.").positive("attn_factor"):
        scaling["attention_factor"] = multiplier * frequencies(replace(rope, scaling=scaling), head_dim)[1]
    return replace(rope, scaling=scaling)


def _stretched(rope: Rope, head_dim: int) -> Rope:
    factor = Fields(rope.scaling or {}, prefix="rope_scaling.").positive("factor") or 1
    size = int(head_dim * rope.partial)
    stretch = (factor * factor - factor + 1) ** (size / max(1, size - 2))
    return replace(rope, theta=rope.theta * stretch, scaling=None)


def _longrope(rope: Rope, *, context_length: int, long_from: int | None) -> Rope:
    """The gain follows from the two contexts alone. `long_from` is the served context, if that decides the factors."""
    stated = Fields(rope.scaling or {}, prefix="rope_scaling.")
    trained = stated.required_size("original_max_position_embeddings")
    length = "long" if long_from and long_from > trained else "short"
    changes: Json = {
        "short_factor": stated.numbers(f"{length}_factor"),
        "attention_factor": stated.positive(f"{length}_mscale") or longrope_gain(context_length / trained, trained),
    }
    return replace(rope, scaling=dict(stated.values) | changes)


def rope_as_applied(release: Release, drafter: Drafter, target: Target) -> Rope:
    rope, head_dim = drafter.attention.rope, drafter.attention.head_dim
    if release.container == "gguf" or drafter.method.has_latents:  # each computes the rotation in its own way
        return rope
    if rope.kind == "yarn":
        return _yarn(release, rope, head_dim)
    if rope.kind == "dynamic" and strikes(Fault.STRETCHES_DYNAMIC_ROPE, release, drafter, target):
        return _stretched(rope, head_dim)
    if rope.kind == "longrope":
        is_fixed = strikes(Fault.LONG_FACTORS_THROUGHOUT, release, drafter, target)
        context_length = drafter.context_length
        if strikes(Fault.RAISES_CONTEXT, release, drafter, target):
            context_length = max(context_length, target.context_length or 0)
        return _longrope(rope, context_length=context_length, long_from=target.context_length if is_fixed else None)
    return rope
