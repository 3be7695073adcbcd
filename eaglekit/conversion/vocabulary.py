"""Safe transform: adopt the target's padded vocabulary, and put the head's rows in the order of their ids."""

from dataclasses import replace

import numpy as np

from eaglekit.conversion.work import Refusal, Work
from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter
from eaglekit.files.tensors import take_rows, with_rows
from eaglekit.findings import Code
from eaglekit.layouts.token_map import offsets
from eaglekit.rules.engine import against_target


def with_vocabulary(drafter: Drafter, size: int) -> Drafter:
    """Rows for ids that the target lacks are padding, which can never be accepted."""
    weights, rows = dict(drafter.weights), size
    if EMBEDDING in weights:
        weights[EMBEDDING] = with_rows(weights[EMBEDDING], size)
    if HEAD in weights:
        ids = drafter.token_ids()
        kept = np.flatnonzero(ids < size)
        kept = kept[np.argsort(ids[kept], kind="stable")]
        rows = len(kept)
        if not np.array_equal(kept, np.arange(len(ids))):
            weights[HEAD] = take_rows(weights[HEAD], kept)
        weights.pop(MAP, None)
        weights |= {MAP: offsets(ids[kept])} if rows < size else {}
    return replace(drafter, weights=weights, vocabulary=size, draft_vocabulary=rows)


def normalise_vocabulary(work: Work) -> None:
    before, size = work.drafter, work.target.vocabulary
    if MAP in before.weights and before.token_ids().min() >= size:
        raise Refusal("No draft token lies in the target's vocabulary.", "Check the target.", Code.WRONG_TARGET)
    work.drafter = with_vocabulary(before, size)
    if before.vocabulary != size:
        own = before.weights.get(EMBEDDING)
        if own and against_target(own, "embedding", work.target, sample=False) == "equal":
            work.change({EMBEDDING: work.target.require("embedding")})  # still a copy, down to its padding
        work.did("vocabulary", f"vocab_size {before.vocabulary} -> {size}", "engines share tables by shape")
    elif work.drafter.weights.get(HEAD) is not before.weights.get(HEAD):
        work.did("vocabulary", "sorted the head's rows by target id", "t2d can describe no other order")
