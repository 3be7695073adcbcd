"""Rules on a block drafter: its mask token, the depth of its target, and k against the block that it was trained on."""

from collections.abc import Iterator

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.options import Tree


def check_mask_token(drafter: Drafter, target: Target | None) -> Iterator[Finding]:
    if not isinstance(drafter.method, DFlash):
        return
    token = drafter.method.mask_token_id
    count = min(drafter.vocab_size, target.vocab_size) if target else drafter.vocab_size
    expected = f"an id below {count}"
    if token is None:
        yield Finding(Code.MASK_TOKEN, "The config states no mask_token_id.", expected=expected, found="nothing")
    elif not 0 <= token < count:
        message = f"The mask token, {token}, lies outside the vocabulary of {count}."
        yield Finding(Code.MASK_TOKEN, message, expected=expected, found=str(token))


def check_depth(drafter: Drafter, target: Target) -> Iterator[Finding]:
    """Some configs hold the count of auxiliary layers in that field."""
    ours, theirs = drafter.options.get("target_layers"), target.num_layers
    if ours not in (None, theirs, drafter.method.num_aux_layers):
        message = f"Wrong target: the drafter was trained on one of {ours} layers, but {target.name} has {theirs}."
        yield Finding(Code.WRONG_TARGET, message, expected=str(ours), found=str(theirs))


def check_k(drafter: Drafter, k: int) -> list[Finding]:
    trained_k = drafter.method.trained_k
    if trained_k is None or k == trained_k:
        return []
    trained = f"its block of {drafter.options['block_size']} rows was trained for k={trained_k}"
    if k < trained_k:
        return [Finding(Code.BLOCK_SIZE, f"This is at k={k}, but {trained}. Try -k {trained_k}.", "info")]
    message = f"k={k} is more than the drafter knows: {trained}."
    return [Finding(Code.BLOCK_SIZE, message, "warning", expected=f"k of at most {trained_k}", found=f"k={k}")]


def refuse_tree_of_blocks(drafter: Drafter, tree: Tree | None) -> None:
    if tree and drafter.method.drafts_in_one_pass:
        message = f"{drafter.method.title} drafts one block in a round, so it takes no tree."
        raise EaglekitError(Code.BAD_OPTION, message, "Leave out --tree, and choose the block's length with -k.")
