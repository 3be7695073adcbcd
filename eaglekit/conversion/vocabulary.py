"""Safe transform: adopt the target's padded vocabulary, and put the head's rows in the order of their ids."""

from dataclasses import replace

import numpy as np

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.files.tensors import take_rows, with_rows
from eaglekit.findings import Code
from eaglekit.layouts.token_map import offsets
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import EMBEDDING, HEAD, TOKEN_MAP

_NAME = "vocabulary"


def with_vocabulary(drafter: Drafter, size: int) -> Drafter:
    """Rows for ids that the target lacks are padding, which can never be accepted."""
    weights = dict(drafter.weights)
    for name in weights.keys() & {EMBEDDING, *drafter.weights_by("tokens")}:
        weights[name] = with_rows(weights[name], size)
    by_head_row = weights.keys() & {HEAD, *drafter.weights_by("head")}
    if HEAD not in weights and not drafter.has_token_list:
        weights |= {name: with_rows(weights[name], size) for name in by_head_row}
        return replace(drafter, weights=weights, vocab_size=size, draft_vocab_size=size)

    ids = drafter.token_ids()
    kept = np.flatnonzero(ids < size)
    kept = kept[np.argsort(ids[kept], kind="stable")]
    if not np.array_equal(kept, np.arange(len(ids))):
        weights |= {name: take_rows(weights[name], kept) for name in by_head_row}
    weights.pop(TOKEN_MAP, None)
    if len(kept) < size:
        weights[TOKEN_MAP] = offsets(ids[kept])
    return replace(drafter, weights=weights, vocab_size=size, draft_vocab_size=len(kept))


def normalise_vocabulary(plan: PlanBuilder) -> None:
    before, size = plan.drafter, plan.target.vocab_size
    if TOKEN_MAP in before.weights and before.token_ids().min() >= size:
        raise Refusal("No draft token lies in the target's vocabulary.", "Check the target.", Code.WRONG_TARGET)
    plan.drafter = with_vocabulary(before.with_embedding_for(plan.target), size)
    if before.vocab_size != size:
        own = before.weights.get(EMBEDDING)
        if own and plan.target.compare_table(own, "embedding", sample=plan.is_trial) not in (None, "different"):
            plan.set_weights({EMBEDDING: plan.target.require("embedding")})  # still a copy, down to its padding
        plan.did(_NAME, f"vocab_size {before.vocab_size} -> {size}", "engines share tables by shape")
    elif plan.drafter.weights.get(HEAD) is not before.weights.get(HEAD):
        plan.did(_NAME, "sorted the head's rows by target id", "t2d can describe no other order")
