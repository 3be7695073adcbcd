"""Safe transform: fold away a bias that an engine would drop, and write zeros for those that it always builds."""

import numpy as np

from eaglekit.conversion.work import Work
from eaglekit.drafter import PROJECTIONS, Drafter, expected_shapes, missing_weights
from eaglekit.files.dtypes import floats
from eaglekit.files.tensors import Tensor, filled, from_array, is_zero

_NAME = "biases"


def _fill(work: Work, groups: set[str], why: str) -> None:
    if groups - work.drafter.biases:
        work.change(biases=work.drafter.biases | groups)
        shapes, dtype = expected_shapes(work.drafter), work.drafter.dtype
        zeros: dict[str, Tensor | None] = {name: filled(shapes[name], dtype) for name in missing_weights(work.drafter)}
        work.change(zeros)
        work.did(_NAME, f"wrote zeros for {', '.join(zeros)}", why)


def _fold_fc_bias(work: Work) -> None:
    """EAGLE-1's first layer has no input norm, so fc's bias b meets only linear maps: W(x + b) = Wx + Wb for q, k
    and v, and the residual's b joins o_proj's bias. Unlike a folded embedding table, every engine keeps these."""
    weights = work.drafter.weights
    bias = floats(weights["fc.bias"].array(), np.float64)
    added = {
        module: np.concatenate(
            [floats(rows, np.float64) @ bias for rows in weights[f"layers.0.{module}.weight"].blocks()]
        )
        for module in PROJECTIONS["qkv"]
    } | {PROJECTIONS["o"][0]: bias}
    folded: dict[str, Tensor | None] = {"fc.bias": None}
    for module, values in added.items():
        name = f"layers.0.{module}.bias"
        own = floats(weights[name].array(), np.float64) if name in weights else 0
        folded[name] = from_array((values + own).astype(np.float32))
    work.change(folded, biases=work.drafter.biases - {"fc"} | {"qkv", "o"})
    shapes = expected_shapes(work.drafter)
    work.change({name: filled(shapes[name], "F32") for name in missing_weights(work.drafter)})
    work.did(_NAME, "folded fc.bias into the attention's biases, exactly", "vLLM builds fc without a bias")


def _names(drafter: Drafter, group: str) -> list[str]:
    endings = tuple(f"{module}.bias" for module in PROJECTIONS.get(group, ("fc",)))
    return [name for name in drafter.weights if name.endswith(endings)]


def _nonzero(drafter: Drafter) -> frozenset[str]:
    weights = drafter.weights
    return frozenset(
        group for group in drafter.biases if not all(is_zero(weights[name]) for name in _names(drafter, group))
    )


def _needed(work: Work, held: frozenset[str]) -> set[str]:
    """The biases that the chosen readers build, given those that matter."""
    eagle3, sglang = work.drafter.kind == "eagle3", work.wants("sglang")
    needed = set(held) | ({"fc"} if sglang and not eagle3 else set())
    # One flag, attention_bias, covers all four projections. Only EAGLE-1 has ways to name q, k and v alone.
    qkv_alone = not eagle3 and not (sglang and work.wants("vllm"))
    if eagle3 and sglang and "fc" in held:
        return needed | {"o"}  # SGLang's `bias` switches on both
    return needed | {"qkv", "o"} if "o" in held or ("qkv" in held and not qkv_alone) else needed


def normalise_biases(work: Work) -> None:
    steps = len(work.steps)
    foldable = work.drafter.kind == "eagle" and not work.drafter.first_input_norm
    if foldable and work.wants("vllm") and "fc" in _nonzero(work.drafter):
        _fold_fc_bias(work)
    needed = _needed(work, _nonzero(work.drafter))
    for group in sorted(work.drafter.biases - needed):
        names = _names(work.drafter, group)
        work.change(dict.fromkeys(names), biases=work.drafter.biases - {group})
        work.did(_NAME, f"dropped {', '.join(names)}", "it is all zeros, and not every engine takes it")
    _fill(work, needed, "the engine builds these biases, and would leave them uninitialised")
    if len(work.steps) == steps:
        work.skipped(_NAME, "the engine builds the biases that the drafter has")
