"""The options of a block drafter, as one of an engine's classes reads them."""

from typing import Any

from eaglekit.engines.reading import Loading
from eaglekit.engines.release import BlockFields, DrafterClass
from eaglekit.files.fields import Fields
from eaglekit.findings import Code
from eaglekit.methods.dflash import NESTED, block_windows
from eaglekit.methods.dflash2 import SIZE_FIELDS, DFlash2
from eaglekit.methods.dspark import DSpark
from eaglekit.spec.attention import AttentionPattern, full_attention, with_causality
from eaglekit.spec.drafter import Drafter


def _flag(config: Fields, paths: tuple[str, ...]) -> bool | None:
    home, key = config.first_stated(paths)
    return home.flag(key)


def _integer(config: Fields, paths: tuple[str, ...]) -> int | None:
    home, key = config.first_stated(paths)
    return home.integer(key)


def _patterns(
    loading: Loading, config: Fields, drafter_class: DrafterClass, block: BlockFields, num_layers: int
) -> tuple[AttentionPattern, ...]:
    patterns = full_attention(num_layers)
    if drafter_class.reads_patterns:
        patterns = block_windows(config, num_layers, takes_use_swa=block.takes_use_swa)
        kinds = config.texts("layer_types")
        if 0 < len(kinds) < num_layers:
            loading.fails_to_start(Code.ENGINE_CONFIG, f"needs one of layer_types for each of {num_layers} layers.")
        elif "sliding_attention" in kinds and not any(pattern.window for pattern in patterns):
            predicate = "finds no window for the sliding layers: sliding_window counts only with use_sliding_window."
            loading.fails_to_start(Code.ENGINE_CONFIG, predicate)
    causal = _flag(config, block.causal)
    return with_causality(patterns, "sliding" if causal is None else causal)


def _anchor(config: Fields, block: BlockFields, default: bool) -> bool:
    if (is_bonus := _flag(config, block.bonus_anchor)) is not None:
        return not is_bonus
    stated = _flag(config, block.anchor)
    return default if stated is None else stated


def _markov_options(loading: Loading, config: Fields, block: BlockFields) -> dict[str, Any]:
    rank = config.size("markov_rank") if config.integer("markov_rank") else 0
    if "markov_rank" not in config or (block.needs_markov_head and not rank):
        predicate = "builds the Markov head from markov_rank at the top of the config, and finds none there."
        raise loading.stop(Code.ENGINE_CONFIG, predicate, expected="markov_rank above 0", found="none")
    kind = block.markov_heads[0] if len(block.markov_heads) == 1 else (config.text("markov_head_type") or "").lower()
    if kind not in block.markov_heads:
        raise loading.stop(Code.ENGINE_CONFIG, f"needs markov_head_type to be one of {', '.join(block.markov_heads)}.")
    return {"markov_rank": rank, "markov_head_type": kind, "draft_top_k": _integer(config, block.draft_top_k)}


def _selector_options(loading: Loading, config: Fields) -> dict[str, Any]:
    nested = config.section(NESTED)
    if missing := [key for key in SIZE_FIELDS if nested.size(key) is None]:
        raise loading.stop(Code.ENGINE_CONFIG, f"needs {missing[0]} under {NESTED}.")
    return {key: nested.size(key) for key in SIZE_FIELDS}


def with_block_options(loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    block = drafter_class.block
    if block is None:
        return drafter
    options: dict[str, Any] = {
        "qk_norm": True,
        "patterns": _patterns(loading, config, drafter_class, block, drafter.num_layers),
        "sample_from_anchor": _anchor(config, block, default=drafter.method.flags["sample_from_anchor"]),
        "adjacent_pairs": _flag(config, block.half_split) is False,
        "mask_token_id": _integer(config, block.mask_token),
    }
    if options["mask_token_id"] is None:
        loading.fails_to_start(Code.ENGINE_CONFIG, f"finds no mask token at {' or '.join(block.mask_token)}.")
    if isinstance(drafter.method, DSpark):
        options |= _markov_options(loading, config, block)
    if isinstance(drafter.method, DFlash2):
        options |= _selector_options(loading, config)
    return drafter.with_options(**options)
