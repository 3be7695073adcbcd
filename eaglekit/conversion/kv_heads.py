"""Change the number of kv heads: safely by repeating or dropping duplicates, or on request by averaging."""

import math
import re
from collections.abc import Mapping

import numpy as np

from eaglekit.conversion.work import Refusal, Work
from eaglekit.engines.vllm_serving import needs_equal_pages
from eaglekit.files.dtypes import Array, cast, floats
from eaglekit.files.tensors import Tensor, take_rows
from eaglekit.findings import Code, Finding

_NAME = "kv heads"
_KEYS_AND_VALUES = re.compile(r"layers\.\d+\.self_attn\.[kv]_proj\.(weight|bias)$")


def _projections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if _KEYS_AND_VALUES.search(name) and "vis" not in name}


def _regrouped(tensor: Tensor, heads: int, wanted: int) -> Tensor:
    """Query heads share kv heads in consecutive runs, so new head h stands for old head h * heads // wanted."""
    return take_rows(tensor, np.arange(tensor.rows).reshape(heads, -1)[np.arange(wanted) * heads // wanted].reshape(-1))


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


def _repeat_in_target(work: Work, wanted: int, why: str) -> None:
    target = work.target
    if not work.options.target_out:
        raise Refusal(
            f"The drafter's {work.drafter.kv_heads} kv heads cannot losslessly become the target's {target.kv_heads}.",
            "Pass --target-out DIR to repeat the target's heads instead, or --average-kv-heads to accept a loss.",
            Code.KV_GEOMETRY,
        )
    tensors = _projections(target.tensors())
    rows = target.kv_heads * target.head_dim
    if target.quantization or len(tensors) < 2 * target.layers or any(t.rows != rows for t in tensors.values()):
        raise Refusal(
            "The target's kv heads can be repeated only in plain weights with separate k_proj and v_proj.",
            "Give the unquantized target with its weights, or pass --average-kv-heads to accept a loss.",
            Code.KV_GEOMETRY,
        )
    work.target_changes.tensors |= {name: _regrouped(t, target.kv_heads, wanted) for name, t in tensors.items()}
    work.target_changes.text_fields["num_key_value_heads"] = wanted
    work.did(_NAME, f"repeated the target's kv heads, {target.kv_heads} -> {wanted}", why)


def _set_heads(work: Work, wanted: int, why: str, *, match_target: bool) -> None:
    drafter, target = work.drafter, work.target
    tensors, heads = _projections(drafter.weights), drafter.kv_heads
    distinct = _distinct_heads(tensors, heads) if wanted % heads else heads
    common = math.lcm(distinct, wanted)
    lossy = common != wanted and work.options.average_kv_heads and not heads % wanted
    if common != wanted and not lossy and match_target and not (drafter.heads % common or target.heads % common):
        _repeat_in_target(work, common, why)
        wanted = common
    if drafter.heads % wanted or (wanted % distinct and not lossy):
        raise Refusal(
            f"{heads} kv heads cannot become {wanted} without loss, under {drafter.heads} query heads.",
            f"Choose a multiple of {distinct} that divides {drafter.heads}, or pass --average-kv-heads for a divisor.",
            Code.KV_GEOMETRY,
        )
    if wanted == heads:
        return
    work.change(
        {name: (_averaged if lossy else _regrouped)(t, heads, wanted) for name, t in tensors.items()}, kv_heads=wanted
    )
    how = "averaged" if lossy else "repeated" if wanted > heads else "dropped duplicate"
    work.did(_NAME, f"{how} kv heads, {heads} -> {wanted}", why)
    if lossy:
        work.findings.append(Finding(Code.LOSSY, f"Averaging {heads} kv heads into {wanted} is lossy.", "warning"))


def normalise_kv_heads(work: Work) -> None:
    drafter, target, asked = work.drafter, work.target, work.options.kv_heads
    needing = [profile.name for profile in work.profiles if needs_equal_pages(profile, target)]
    pages_differ = drafter.kv_heads * drafter.head_dim != target.kv_heads * target.head_dim
    if asked is None and not (needing and pages_differ and drafter.head_dim == target.head_dim):
        work.skipped(
            _NAME, f"no chosen engine needs the drafter's {drafter.kv_heads} changed (target: {target.kv_heads})"
        )
        return
    wanted = asked if isinstance(asked, int) else target.kv_heads
    if wanted == drafter.kv_heads:
        work.skipped(_NAME, f"the drafter has {wanted} already")
        return
    why = "--kv-heads asks for it" if asked else f"{needing[0]} needs equal cache pages"
    _set_heads(work, wanted, why, match_target=not isinstance(asked, int))
