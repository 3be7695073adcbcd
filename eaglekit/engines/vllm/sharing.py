"""When vLLM puts the target's embedding or head in place of the drafter's."""

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.faults import decoder_family_of
from eaglekit.engines.releases.release import Fact, Fault
from eaglekit.engines.shared import weights
from eaglekit.findings import Code


def _embedding_by_shape(loading: Loading, drafter: Drafter) -> Drafter:
    target = loading.target
    if (drafter.vocab_size, drafter.hidden_size) == (target.vocab_size, target.hidden_size):
        return drafter.without(EMBEDDING)
    if loading.has(Fault.IGNORES_STORED_EMBEDDING):
        drafter = drafter.without(EMBEDDING)
    return weights.keep_embedding(loading, drafter)


def _last_stage_lacks_embedding(loading: Loading) -> bool:
    if not loading.deployment.pipeline_parallel or loading.has(Fault.NO_PIPELINE):
        return False
    decoder = decoder_family_of(loading.release, loading.target)
    return decoder is not None and decoder not in loading.release.fact(Fact.EMBEDDING_ON_LAST_STAGE)


def choose_embedding(loading: Loading, drafter: Drafter) -> Drafter:
    is_stored = EMBEDDING in drafter.weights
    if not is_stored and _last_stage_lacks_embedding(loading):
        predicate = "has no embedding on the last pipeline stage, and none in the file."
        loading.fails_to_start(Code.EMBEDDING_MISSING, predicate)
    if loading.has(Fault.SHARES_BY_SHAPE):
        return _embedding_by_shape(loading, drafter)
    if is_stored and loading.has(Fault.IGNORES_STORED_EMBEDDING):
        return weights.keep_embedding(loading, drafter.without(EMBEDDING))
    is_narrow = drafter.hidden_size != loading.target.hidden_size
    if is_stored or (is_narrow and loading.has(Fault.BUILDS_NARROW_EMBEDDING)):
        return weights.keep_embedding(loading, drafter)
    return weights.share_embedding(loading, drafter)


def _without_head(loading: Loading, drafter: Drafter) -> Drafter:
    """Only a class that can load a head has built one."""
    if drafter.method.keeps_head:
        return weights.leave_uninitialised(loading, drafter, [HEAD])
    predicate = f"finds no head to give the drafter in its class for a {loading.target.family} target."
    loading.fails_to_draft(Code.NO_SHARED_TABLES, predicate)
    return drafter


def choose_head(loading: Loading, drafter: Drafter) -> Drafter:
    target = loading.target
    is_full = drafter.draft_vocab_size == target.vocab_size
    if HEAD not in drafter.weights and decoder_family_of(loading.release, target) in loading.release.fact(
        Fact.HEADLESS
    ):
        return _without_head(loading, drafter)
    if loading.has(Fault.ALWAYS_SHARES_HEAD):
        return weights.share_head(loading, drafter)
    if loading.has(Fault.SHARES_BY_SHAPE):
        if is_full and drafter.hidden_size == target.hidden_size:
            return weights.share_head(loading, drafter)
        return weights.leave_uninitialised(loading, drafter, [HEAD])
    if is_full and drafter.vocab_size != target.vocab_size and loading.has(Fault.ASSERTS_VOCAB_SIZE):
        loading.fails_to_draft(
            Code.ENGINE_CONFIG, f"asserts that vocab_size is {target.vocab_size}, not {drafter.vocab_size}."
        )
    return weights.share_head_if_absent(loading, drafter)
