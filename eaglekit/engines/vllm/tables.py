"""When vLLM puts the target's embedding or head in place of the drafter's."""

from eaglekit.engines import weights
from eaglekit.engines.reading import Loading
from eaglekit.engines.release import Fault
from eaglekit.findings import Code
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import EMBEDDING, HEAD


def _embedding_by_shape(loading: Loading, drafter: Drafter) -> Drafter:
    target = loading.target
    if (drafter.vocab_size, drafter.hidden_size) == (target.vocab_size, target.hidden_size):
        return drafter.without(EMBEDDING)
    if loading.has(Fault.IGNORES_STORED_EMBEDDING, drafter):
        drafter = drafter.without(EMBEDDING)
    return weights.keep_embedding(loading, drafter)


def settle_embedding(loading: Loading, drafter: Drafter) -> Drafter:
    is_stored = EMBEDDING in drafter.weights
    if loading.deployment.serving.pipeline_parallel and loading.has(Fault.PIPELINE_SHARES_NO_EMBEDDING, drafter):
        if loading.has(Fault.PIPELINE_DEMANDS_EMBEDDING, drafter) and not is_stored:
            predicate = "has no embedding on the last pipeline stage, and none in the file."
            loading.fails_to_start(Code.EMBEDDING_MISSING, predicate)
        return weights.keep_embedding(loading, drafter)
    if loading.has(Fault.SHARES_TABLES_BY_SHAPE, drafter):
        return _embedding_by_shape(loading, drafter)
    is_narrow = drafter.hidden_size != loading.target.hidden_size
    if is_stored or (is_narrow and loading.has(Fault.BUILDS_NARROW_EMBEDDING, drafter)):
        return weights.keep_embedding(loading, drafter)
    return weights.share_embedding(loading, drafter)


def settle_head(loading: Loading, drafter: Drafter) -> Drafter:
    target = loading.target
    is_full = drafter.draft_vocab_size == target.vocab_size
    if loading.has(Fault.ALWAYS_SHARES_HEAD, drafter):
        return weights.share_head(loading, drafter)
    if loading.has(Fault.SHARES_TABLES_BY_SHAPE, drafter):
        if is_full and drafter.hidden_size == target.hidden_size:
            return weights.share_head(loading, drafter)
        return weights.leave_uninitialised(loading, drafter, [HEAD])
    if is_full and drafter.vocab_size != target.vocab_size and loading.has(Fault.ASSERTS_VOCAB_SIZE, drafter):
        loading.crashes(
            Code.ENGINE_CONFIG, f"asserts that vocab_size is {target.vocab_size}, not {drafter.vocab_size}."
        )
    return weights.share_head_if_absent(loading, drafter)
