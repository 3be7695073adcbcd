"""Change the number of kv heads: safely by repeating or dropping duplicates, or on request by averaging."""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.releases.faults import needs_equal_pages
from eaglekit.findings import Code
from eaglekit.io.tensors import Array, Tensor, cast, floats, take_rows

_NAME = "kv heads"
_KEYS_AND_VALUES = re.compile(r"layers\.\d+\.self_attn\.[kv]_proj\.(weight|bias)$")


def _projections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if _KEYS_AND_VALUES.search(name) and "vis" not in name}


def _regrouped(tensor: Tensor, heads: int, wanted: int) -> Tensor:
    """Query heads share kv heads in consecutive runs, so new head h stands for old head h * heads // wanted."""
    rows_by_head = np.arange(tensor.rows).reshape(heads, -1)
    old_heads = np.arange(wanted) * heads // wanted
    return take_rows(tensor, rows_by_head[old_heads].reshape(-1))


def with_kv_heads(drafter: Drafter, wanted: int) -> Drafter:
    """`wanted` is a multiple of the heads that it has."""
    heads = drafter.attention.num_kv_heads
    if wanted == heads:
        return drafter
    repeated = {name: _regrouped(tensor, heads, wanted) for name, tensor in _projections(drafter.weights).items()}
    return drafter.with_weights(repeated).with_options(num_kv_heads=wanted)


def _averaged(tensor: Tensor, heads: int, wanted: int) -> Tensor:
    shape = (tensor.rows * wanted // heads, *tensor.shape[1:])

    def read(start: int, stop: int) -> Array:
        mean: Array = floats(tensor.array()).reshape(wanted, heads // wanted, -1).mean(axis=1)
        return cast(mean.reshape(shape)[start:stop], tensor.dtype)

    return Tensor(tensor.dtype, shape, read)


def _distinct_heads(tensors: Mapping[str, Tensor], heads: int) -> int:
    """The fewest heads that give these by consecutive repeats."""
    counts = [count for count in range(1, heads + 1) if not heads % count]
    for tensor in tensors.values():
        values = floats(tensor.array()).reshape(heads, -1)
        counts = [n for n in counts if (values == np.repeat(values[:: heads // n], heads // n, axis=0)).all()]
    return min(counts, default=heads)


def _repeat_in_target(plan: PlanBuilder, wanted: int, why: str) -> None:
    target, heads = plan.target, plan.target.num_kv_heads
    if not plan.options.target_out:
        own = plan.drafter.attention.num_kv_heads
        raise Refusal(
            f"The drafter's {own} kv heads cannot losslessly become the target's {heads}.",
            "Pass --target-out DIR to repeat the target's heads instead, or --average-kv-heads to accept a loss.",
            Code.KV_GEOMETRY,
        )
    tensors = _projections(target.tensors())
    are_separate = len(tensors) >= 2 * target.num_layers
    if target.quantization or not are_separate or any(tensor.rows != target.kv_size for tensor in tensors.values()):
        raise Refusal(
            "The target's kv heads can be repeated only in plain weights with separate k_proj and v_proj.",
            "Give the unquantized target with its weights, or pass --average-kv-heads to accept a loss.",
            Code.KV_GEOMETRY,
        )
    plan.target_changes.tensors |= {name: _regrouped(tensor, heads, wanted) for name, tensor in tensors.items()}
    plan.target_changes.text_fields["num_key_value_heads"] = wanted
    plan.did(_NAME, f"repeated the target's kv heads, {heads} -> {wanted}", why)


def _change_heads(plan: PlanBuilder, wanted: int, change: Callable[[Tensor, int, int], Tensor]) -> None:
    heads = plan.drafter.attention.num_kv_heads
    tensors = _projections(plan.drafter.weights)
    plan.set_weights({name: change(tensor, heads, wanted) for name, tensor in tensors.items()})
    plan.set_options(num_kv_heads=wanted)


def _set_heads(plan: PlanBuilder, wanted: int, why: str, *, match_target: bool) -> None:
    heads, query_heads = plan.drafter.attention.num_kv_heads, plan.drafter.attention.num_heads
    distinct = _distinct_heads(_projections(plan.drafter.weights), heads) if wanted % heads else heads
    lossless = math.lcm(distinct, wanted)  # the fewest heads that both counts give by repeating

    if lossless != wanted and plan.options.average_kv_heads and not heads % wanted:
        _change_heads(plan, wanted, _averaged)
        plan.did(_NAME, f"averaged kv heads, {heads} -> {wanted}", why)
        plan.warn_of_loss(f"Averaging {heads} kv heads into {wanted} is lossy.")
        return

    suits_both = not query_heads % lossless and not plan.target.num_heads % lossless
    if lossless != wanted and match_target and suits_both:
        _repeat_in_target(plan, lossless, why)
        wanted = lossless
    if query_heads % wanted or wanted % distinct:
        raise Refusal(
            f"{heads} kv heads cannot become {wanted} without loss, under {query_heads} query heads.",
            f"Choose a multiple of {distinct} that divides {query_heads}, or pass --average-kv-heads for a divisor.",
            Code.KV_GEOMETRY,
        )
    if wanted != heads:
        _change_heads(plan, wanted, _regrouped)
        how = "repeated" if wanted > heads else "dropped duplicate"
        plan.did(_NAME, f"{how} kv heads, {heads} -> {wanted}", why)


def _reason(plan: PlanBuilder) -> str | None:
    """Why the count must change, if it must and can."""
    attention, target = plan.drafter.attention, plan.target
    if plan.options.kv_heads:
        return "--kv-heads asks for it"
    if attention.kv_size != target.kv_size and attention.head_dim == target.head_dim:
        for release in plan.releases:
            if needs_equal_pages(release, plan.drafter, target):
                return f"{release.name} needs equal cache pages"
    return None


def normalise_kv_heads(plan: PlanBuilder) -> None:
    heads, target_heads = plan.drafter.attention.num_kv_heads, plan.target.num_kv_heads
    asked = plan.options.kv_heads
    if plan.drafter.method.has_latents:
        if asked:
            raise Refusal("Latent attention has no kv heads to change.", "Leave out --kv-heads.", Code.KV_GEOMETRY)
        return
    wanted = asked if isinstance(asked, int) else target_heads
    why = _reason(plan)
    if why is None:
        plan.skipped(_NAME, f"no chosen engine needs the drafter's {heads} changed (target: {target_heads})")
    elif wanted == heads:
        plan.skipped(_NAME, f"the drafter has {wanted} already")
    else:
        _set_heads(plan, wanted, why, match_target=not isinstance(asked, int))
