"""Safe transforms of the embedding and the LM head: adopt the target's padded vocabulary, drop a copy of the target's
weights, or add them where an engine will not share its own."""

from dataclasses import replace

import numpy as np

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS, compare_with_target
from eaglekit.drafters.layouts.token_map import offsets
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import VocabWeight
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.engines.releases.release import Fault
from eaglekit.findings import Code
from eaglekit.io.tensors import take_rows, with_rows

_VOCABULARY = "vocabulary"

_EMBEDDINGS = "embeddings"
_TIE_ASKED = "--embeddings tie asks for it"
_COPY_ASKED = "--embeddings copy asks for it"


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
        if own and plan.target.compare_vocab_weight(own, "embedding", sample=plan.is_trial) not in (None, "different"):
            plan.set_weights({EMBEDDING: plan.target.require("embedding")})  # still a copy, down to its padding
        plan.did(
            _VOCABULARY, f"vocab_size {before.vocab_size} -> {size}", "engines share the embedding and LM head by shape"
        )
    elif plan.drafter.weights.get(HEAD) is not before.weights.get(HEAD):
        plan.did(_VOCABULARY, "sorted the head's rows by target id", "t2d can describe no other order")


def _drop_copy(plan: PlanBuilder, which: VocabWeight, why: str, *, must: bool) -> None:
    name = VOCAB_WEIGHTS[which]
    if name not in plan.drafter.weights:
        return
    equality = compare_with_target(plan.drafter, which, plan.target, sample=plan.is_trial)
    if equality is None and must:
        plan.target.require(which)
    if equality in ("equal", "probably equal"):
        plan.drop_weights(name)
        plan.did(_EMBEDDINGS, f"dropped {name}, which equals the target's", why)
    elif must:
        raise Refusal(
            f"The drafter's {which} differs from the target's, so it is not dropped, though {why}.",
            f"It may be trained. If `eaglekit diagnose` shows that it is not, pass --set {which}=target.",
            Code.TABLE_REPLACED,
        )


def _add_copy(plan: PlanBuilder, which: VocabWeight, why: str) -> None:
    name = VOCAB_WEIGHTS[which]
    if name not in plan.drafter.weights:
        plan.set_weights({name: plan.target.require(which)})
        plan.did(_EMBEDDINGS, f"added the target's {which} as {name}", why)


def _choose_embedding(plan: PlanBuilder) -> None:
    mode = plan.options.embeddings
    if mode == "tie" and plan.serving.pipeline_parallel:
        raise Refusal("Pipeline parallelism needs the embedding in the file.", "Leave out --embeddings tie.")
    if mode == "tie":
        _drop_copy(plan, "embedding", _TIE_ASKED, must=True)
    elif mode == "copy":
        _add_copy(plan, "embedding", _COPY_ASKED)
    elif plan.serving.pipeline_parallel:
        _add_copy(plan, "embedding", "the last pipeline stage cannot share it")
    elif skipping := plan.struck_by(Fault.IGNORES_STORED_EMBEDDING):
        _drop_copy(plan, "embedding", f"{skipping[0].name} does not load it", must=False)


def _choose_head(plan: PlanBuilder) -> None:
    mode, method = plan.options.embeddings, plan.drafter.method
    if not method.keeps_head:
        _drop_copy(plan, "head", f"{method.title} always uses the target's head", must=True)
    elif mode == "tie":
        _drop_copy(plan, "head", _TIE_ASKED, must=False)

    if not method.has_draft_vocabulary:
        return
    if mode == "copy":
        _add_copy(plan, "head", _COPY_ASKED)
    elif plan.options.layout == "original":
        _add_copy(plan, "head", "the original code shares no head")


def normalise_sharing(plan: PlanBuilder) -> None:
    _choose_embedding(plan)
    _choose_head(plan)
    if not plan.mentions(_EMBEDDINGS):
        held = " and ".join(which for which, name in VOCAB_WEIGHTS.items() if name in plan.drafter.weights)
        plan.skipped(
            _EMBEDDINGS,
            f"the drafter keeps its own {held}" if held else "the engine shares the target's embedding and LM head",
        )
