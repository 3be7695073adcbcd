"""Loading steps that the engines share: tensors into parameters, taps into fc, and the head onto the vocabulary."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter, expected_shapes, missing_weights
from eaglekit.engines.reading import Log
from eaglekit.files.dtypes import Array
from eaglekit.files.tensors import Tensor, filled, with_rows
from eaglekit.findings import Code, listing
from eaglekit.target import Target


def noise(shape: tuple[int, ...]) -> Tensor:
    """Stands for memory that was never written. Zeros would flatter it: a layer of zeros changes nothing."""

    def read(start: int, stop: int) -> Array:
        return np.random.default_rng([start, *shape]).standard_normal((stop - start, *shape[1:]), np.float32)

    return Tensor("F32", shape, read)


def uninitialised(log: Log, drafter: Drafter, names: Iterable[str]) -> Drafter:
    """Engines do not notice a missing tensor. Norms start as ones; the rest is whatever memory held."""
    shapes = expected_shapes(drafter)
    left = {name: filled(shapes[name], "F32", 1) if "norm" in name else noise(shapes[name]) for name in names}
    if left:
        log.lose(Code.UNINITIALISED, f"builds {listing(left)}, finds no such tensor, and does not complain.")
    return replace(drafter, weights={**drafter.weights, **left})


def load(log: Log, drafter: Drafter, tensors: Mapping[str, Tensor], skips: Callable[[str], object]) -> Drafter:
    """Fill the parameters that the engine built. An unknown tensor stops it, unless it `skips` that name."""
    shapes = expected_shapes(drafter)
    if unknown := [name for name in tensors if name not in shapes and not skips(name)]:
        log.refuse(Code.ENGINE_TENSOR, f"has no parameter for {listing(unknown)}.", found=listing(unknown))
    weights = {name: tensor for name, tensor in tensors.items() if name in shapes}
    for name in [name for name, tensor in weights.items() if tensor.shape != shapes[name]][:3]:
        expected, found = str(list(shapes[name])), str(list(weights[name].shape))
        log.refuse(Code.ENGINE_TENSOR, f"builds {name} as {expected}, not {found}.", expected=expected, found=found)
    drafter = replace(drafter, weights=weights)
    return uninitialised(log, drafter, missing_weights(drafter))


def without(drafter: Drafter, *names: str) -> Drafter:
    return replace(drafter, weights={name: tensor for name, tensor in drafter.weights.items() if name not in names})


def capture(log: Log, drafter: Drafter, ids: Iterable[int], target: Target, last: int) -> Drafter:
    """States are captured in order of depth, once each, and only at boundaries up to `last`."""
    asked = list(ids)
    taps = tuple(sorted({tap for tap in asked if 0 <= tap <= last}))
    built, given = drafter.tap_count * drafter.target_width, len(taps) * target.width
    if built != given:
        log.crash(
            Code.ENGINE_TAPS,
            f"asks for boundaries {asked} and gets {len(taps)} states of {target.width}, but its fc takes {built}.",
            expected=f"{built} features",
            found=f"{given} features",
        )
    return replace(drafter, taps=taps)


def skip_fc_of_one_state(log: Log, drafter: Drafter) -> None:
    """SGLang and TensorRT-LLM tell features from fed-back states by width alone."""
    if drafter.tap_count * drafter.target_width == drafter.width:
        log.lose(Code.ENGINE_OPTION, "skips fc when the features are as wide as the drafter, as with a single tap.")


def share_head(log: Log, drafter: Drafter, target: Target) -> Drafter:
    """Use the target's head. Under a reduced vocabulary, its first rows stand in for the draft tokens."""
    if drafter.width != target.width:
        log.crash(Code.ENGINE_TENSOR, f"shares the target's head of width {target.width}, not {drafter.width}.")
    elif drafter.draft_vocabulary < drafter.vocabulary and MAP in drafter.weights:
        log.lose(Code.HEAD_MISSING, "finds no lm_head, and maps the first rows of the target's head through d2t.")
        table = target.table("head")
        if table is not None:
            return replace(drafter, weights={**drafter.weights, HEAD: with_rows(table, drafter.draft_vocabulary)})
    return without(drafter, HEAD)


def share_embedding(log: Log, drafter: Drafter, target: Target) -> Drafter:
    if drafter.width != target.width:
        log.crash(
            Code.EMBEDDING_MISSING, f"shares the target's embedding of width {target.width}, not {drafter.width}."
        )
    return without(drafter, EMBEDDING)


def own_embedding(log: Log, drafter: Drafter) -> Drafter:
    return uninitialised(log, drafter, [] if EMBEDDING in drafter.weights else [EMBEDDING])


def check_map(log: Log, drafter: Drafter) -> None:
    if MAP in drafter.weights and drafter.weights[MAP].shape == (drafter.draft_vocabulary,):
        ids = drafter.token_ids()
        if ids.min() < 0 or ids.max() >= drafter.vocabulary:
            log.crash(
                Code.ENGINE_MAP,
                f"adds d2t to each row's index, which gives ids up to {ids.max()}, outside the vocabulary.",
                expected=f"ids below {drafter.vocabulary}",
                found=f"ids from {ids.min()} to {ids.max()}",
            )
