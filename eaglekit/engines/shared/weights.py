"""Loading steps that the engines share: tensors into parameters, and the target's embedding and LM head in place of the
drafter's."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, MASK_EMBEDDING, TOKEN_MAP, Role
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import DrafterClass, Fault
from eaglekit.findings import Code, listing
from eaglekit.io.formats.checkpoint import MASK_FILE
from eaglekit.io.tensors import Array, Tensor, filled, with_rows

_LATER_NORM = re.compile(r"^(layers\.[1-9]\d*)\.(hidden_norm|input_layernorm)\.")
_MOST_SHAPES_NAMED = 3
_PADDED_TO = 64  # rows


def _padded(rows: int) -> int:
    return math.ceil(rows / _PADDED_TO) * _PADDED_TO


def noise(shape: tuple[int, ...]) -> Tensor:
    """Stands for memory that was never written. Zeros would flatter it: a layer of zeros changes nothing."""

    def read(start: int, stop: int) -> Array:
        return np.random.default_rng([start, *shape]).standard_normal((stop - start, *shape[1:]), np.float32)

    return Tensor("F32", shape, read)


def leave_uninitialised(loading: Loading, drafter: Drafter, names: Iterable[str]) -> Drafter:
    """Of these, the ones that the files lack. Norms start as ones; the rest is whatever memory held."""
    left, zeroed = {}, {}
    for weight in (drafter.expected[name] for name in names if name not in drafter.weights):
        if weight.role is Role.BIAS and weight.name.startswith("layers.") and loading.has(Fault.ZEROES_BIASES):
            zeroed[weight.name] = filled(weight.shape, "F32", 0)
        else:
            left[weight.name] = filled(weight.shape, "F32", 1) if weight.role is Role.NORM else noise(weight.shape)
    if left:
        predicate = f"builds {listing(left)}, finds no such tensor, and does not complain."
        loading.loses_acceptance(Code.UNINITIALISED, predicate)
    return drafter.with_weights(left | zeroed)


def renamed(tensors: Mapping[str, Tensor], drafter_class: DrafterClass) -> dict[str, Tensor]:
    """Under the canonical names of the parameters that the class loads them into."""
    found = {}
    for name, tensor in tensors.items():
        for pattern, replacement in drafter_class.renames.items():
            name = re.sub(pattern, replacement, name)
        later = _LATER_NORM.match(name)
        if later and drafter_class.later_norm != "input_layernorm":
            if later[2] != drafter_class.later_norm:
                continue  # loaded, but never applied
            name = _LATER_NORM.sub(r"\1.input_layernorm.", name)
        found[name] = tensor
    return found


def load_weights(
    loading: Loading, drafter: Drafter, tensors: Mapping[str, Tensor], drafter_class: DrafterClass
) -> Drafter:
    """Fill the parameters that the engine built. An unknown tensor stops it, unless the class skips that name."""
    expected = drafter.expected
    if unknown := [name for name in tensors if name not in expected and not drafter_class.ignores(name)]:
        loading.fails_to_start(Code.ENGINE_TENSOR, f"has no parameter for {listing(unknown)}.", found=listing(unknown))
    weights = {name: tensor for name, tensor in tensors.items() if name in expected}
    misshapen = [name for name, tensor in weights.items() if tensor.shape != expected[name].shape]
    for name in misshapen[:_MOST_SHAPES_NAMED]:
        built = str(list(expected[name].shape))
        found = str(list(weights[name].shape))
        loading.fails_to_start(
            Code.ENGINE_TENSOR, f"builds {name} as {built}, not {found}.", expected=built, found=found
        )
    drafter = replace(drafter, weights=weights)
    if drafter_class.needs_every_weight and (missing := listing(weight.name for weight in drafter.missing_weights())):
        loading.fails_to_start(Code.ENGINE_TENSOR, f"requires {missing}.")
    return leave_uninitialised(loading, drafter, [weight.name for weight in drafter.missing_weights()])


def share_head(loading: Loading, drafter: Drafter) -> Drafter:
    """Use the target's head. Under a reduced vocabulary, its first rows stand in for the draft tokens."""
    target = loading.target
    if drafter.hidden_size != target.hidden_size:
        predicate = f"shares the target's head of width {target.hidden_size}, not {drafter.hidden_size}."
        loading.fails_to_draft(Code.ENGINE_TENSOR, predicate)
    elif drafter.draft_vocab_size < drafter.vocab_size and TOKEN_MAP in drafter.weights:
        predicate = "finds no lm_head, and maps the first rows of the target's head through d2t."
        loading.loses_acceptance(Code.HEAD_MISSING, predicate)
        if table := target.vocab_weight("head"):
            return drafter.with_weights({HEAD: with_rows(table, drafter.draft_vocab_size)})
    elif drafter.vocab_size < target.vocab_size and drafter.vocab_size < (target.token_count() or 0):
        predicate = f"cuts the target's head to the drafter's {drafter.vocab_size} tokens, and drafts no later one."
        loading.loses_acceptance(Code.ENGINE_VOCABULARY, predicate)
        if table := target.vocab_weight("head"):
            cut = drafter.with_options(draft_vocab_size=drafter.vocab_size)
            return cut.without(TOKEN_MAP).with_weights({HEAD: with_rows(table, drafter.vocab_size)})
    return drafter.without(HEAD)


def share_head_if_absent(loading: Loading, drafter: Drafter) -> Drafter:
    return drafter if HEAD in drafter.weights else share_head(loading, drafter)


def share_embedding(loading: Loading, drafter: Drafter) -> Drafter:
    if drafter.hidden_size != loading.target.hidden_size:
        predicate = f"shares the target's embedding of width {loading.target.hidden_size}, not {drafter.hidden_size}."
        loading.fails_to_draft(Code.EMBEDDING_MISSING, predicate)
    return drafter.without(EMBEDDING)


def keep_embedding(loading: Loading, drafter: Drafter) -> Drafter:
    """Engines pad an embedding with rows of zeros, and fail on a token beyond those."""
    drafter, target = leave_uninitialised(loading, drafter, [EMBEDDING]), loading.target
    if drafter.vocab_size >= target.vocab_size:
        return drafter
    tokens = min(target.token_count() or target.vocab_size, target.vocab_size)
    sizes = {"expected": f"{tokens} rows", "found": f"{drafter.vocab_size} rows"}
    if tokens > _padded(drafter.vocab_size):
        predicate = f"looks the target's {tokens} tokens up in the drafter's embedding of {drafter.vocab_size}."
        loading.crashes(Code.ENGINE_VOCABULARY, predicate, **sizes)
    elif tokens > drafter.vocab_size:
        predicate = f"embeds the target's tokens from {drafter.vocab_size} on as zeros."
        loading.loses_acceptance(Code.ENGINE_VOCABULARY, predicate, **sizes)
    return drafter.with_weights({EMBEDDING: with_rows(drafter.weights[EMBEDDING], target.vocab_size)})


def share_embedding_unless_narrow(loading: Loading, drafter: Drafter) -> Drafter:
    if drafter.target_hidden_size != drafter.hidden_size:
        return keep_embedding(loading, drafter)
    return share_embedding(loading, drafter)


def check_token_map(loading: Loading, drafter: Drafter) -> None:
    token_map = drafter.weights.get(TOKEN_MAP)
    if token_map is None or token_map.shape != (drafter.draft_vocab_size,):
        return
    ids = drafter.token_ids()
    if ids.min() < 0 or ids.max() >= drafter.vocab_size:
        loading.fails_to_draft(
            Code.ENGINE_MAP,
            f"adds d2t to each row's index, which gives ids up to {ids.max()}, outside the vocabulary.",
            expected=f"ids below {drafter.vocab_size}",
            found=f"ids from {ids.min()} to {ids.max()}",
        )
    elif ids.max() >= _padded(loading.target.vocab_size):
        predicate = f"can draft token {ids.max()} through d2t, and the target's embedding has no such row."
        loading.crashes(Code.ENGINE_MAP, predicate, expected=f"ids below {loading.target.vocab_size}")


def with_mask_file(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    file, block, source = loading.checkpoint.mask_file, drafter_class.block, loading.checkpoint.source
    if not (file and block and block.takes_mask_file):
        return drafter
    if block.is_strict_with_mask_file and source and source.revision:
        return drafter
    token = drafter.options["mask_token_id"]
    if file.token != token and (file.token is not None or block.is_strict_with_mask_file):
        loading.fails_to_start(Code.ENGINE_CONFIG, f"needs {MASK_FILE} to state mask_token_id as {token}.")
    return drafter.with_weights({MASK_EMBEDDING: file.vector})
