"""When SGLang puts the target's embedding or head in place of the drafter's."""

import math

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import AS_PRINTED
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.shared import weights
from eaglekit.findings import Code
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import floats, map_blocks, with_rows


def _with_token_list(loading: Loading, drafter: Drafter) -> Drafter:
    """It takes the list as a launch option, from a file that torch saved."""
    trained, file = loading.trained, loading.checkpoint.token_list
    if not trained.has_token_list or not file or not file.endswith((".pt", ".pth")):
        return drafter
    loading.warn(Code.ENGINE_MAP, "applies the token list only with the printed command's option.", fix=AS_PRINTED)
    listed = drafter.with_options(draft_vocab_size=trained.draft_vocab_size).without(HEAD)
    return listed.with_weights({TOKEN_MAP: trained.weights[TOKEN_MAP]})


def _with_target_vocab_weights(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    if config.flag("tie_word_embeddings"):
        predicate = "fails to put the target's embedding and LM head in place of tied ones."
        loading.fails_to_start(Code.TIED_HEAD, predicate, expected="false", found="true")
    return _with_token_list(loading, weights.share_head(loading, drafter.without(EMBEDDING, HEAD, TOKEN_MAP)))


def _with_tied_head(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    """The first rows of the embedding stand in for the draft tokens, and d2t is still applied."""
    details = {"expected": "false", "found": "true"}
    if config.size("draft_vocab_size") is None:
        loading.fails_to_start(
            Code.TIED_HEAD, "ties the head to the embedding, and then needs draft_vocab_size.", **details
        )
        return drafter
    loading.loses_acceptance(Code.TIED_HEAD, "makes the embedding the head, and drops the trained head.", **details)
    table = drafter.weights.get(EMBEDDING) or loading.target.vocab_weight("embedding")
    return drafter.with_weights({HEAD: with_rows(table, drafter.draft_vocab_size)}) if table else drafter


def _choose_head(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    if config.flag("tie_word_embeddings"):
        return _with_tied_head(loading, config, drafter)
    if config.size("draft_vocab_size") is None:
        return weights.share_head(loading, drafter)
    return weights.leave_uninitialised(loading, drafter, [HEAD])


def share_vocab_weights(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    if not drafter.method.has_draft_vocabulary:
        return _with_target_vocab_weights(loading, config, drafter)
    drafter = _choose_head(loading, config, weights.share_embedding_unless_narrow(loading, drafter))
    weights.check_token_map(loading, drafter)
    return drafter


def embed_blocks(loading: Loading, drafter: Drafter) -> Drafter:
    """It calls the target's own module, and Gemma's scales what it looks up."""
    if not loading.target.family.startswith("gemma") or not loading.has(Fault.SCALES_GEMMA_EMBEDDING):
        return drafter
    scale = math.sqrt(loading.target.hidden_size)
    loading.loses_acceptance(
        Code.TABLE_REPLACED, f"gives the drafter Gemma's embedding times {scale:.3g}.", fix="Serve it with vLLM."
    )
    table = loading.target.vocab_weight("embedding")
    return drafter.with_weights(
        {EMBEDDING: map_blocks(table, lambda rows: scale * floats(rows), "F32")} if table else {}
    )
