"""What SGLang does with a block drafter, beside reading its options."""

from eaglekit.engines.reading import Loading
from eaglekit.engines.release import BlockFields
from eaglekit.files.fields import Fields
from eaglekit.files.tensors import Tensor
from eaglekit.findings import Code
from eaglekit.spec.weights import EMBEDDING, HEAD, TOKEN_MAP


def flat_config(loading: Loading) -> Fields:
    """Of the speculators layout it translates only DSpark on Qwen3, with the whole vocabulary."""
    outer = loading.checkpoint.config
    is_translated = outer.text("speculators_model_type") in loading.release.speculators_types
    if not is_translated or outer.texts("architectures") != ("DSparkDraftModel",):
        return outer
    inner = outer.section("transformer_layer_config")
    if inner.text("model_type") != "qwen3" or outer.size("draft_vocab_size") not in (None, inner.size("vocab_size")):
        predicate = "takes DSpark in the speculators layout only with qwen3 layers and the whole vocabulary."
        raise loading.stop(Code.ARCHITECTURE, predicate)
    values = {**outer.values, **inner.values, "architectures": ["DSparkDraftModel"]}
    values["target_layer_ids"] = [tap - 1 for tap in outer.integers("aux_hidden_state_layer_ids")]
    del values["speculators_model_type"]
    return Fields(values, outer.name)


def kept_by_blocks(config: Fields, tensors: dict[str, Tensor], block: BlockFields) -> dict[str, Tensor]:
    """It takes the target's tables, and no token map."""
    keeps_head = block.own_head_field and config.flag(block.own_head_field)
    dropped = (EMBEDDING, TOKEN_MAP) if keeps_head else (EMBEDDING, TOKEN_MAP, HEAD)
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}


def check_layer_ids(loading: Loading, ids: tuple[int, ...]) -> None:
    if min(ids) < 0:
        loading.fails_to_start(Code.ENGINE_TAPS, "cannot tap the embeddings for a block drafter.", found=str(list(ids)))
