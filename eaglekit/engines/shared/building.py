"""The drafter that one of an engine's classes builds from a config, as the release's data describes that class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from eaglekit.drafters.dflash.config import NESTED, DFlash, block_windows
from eaglekit.drafters.dflash2.config import SIZE_FIELDS, DFlash2
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.methods import METHODS
from eaglekit.drafters.spec.drafter import Drafter, Method
from eaglekit.drafters.spec.latent import LatentAttention, latent_attention
from eaglekit.drafters.spec.layer import GroupedQueryAttention, Mlp
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import BlockFields, DrafterClass
from eaglekit.engines.shared.config import default_theta
from eaglekit.engines.shared.rope import rope_as_applied
from eaglekit.findings import Code
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.nn.patterns import AttentionPattern, full_attention, with_causality
from eaglekit.nn.rope import Rope, read_rope, read_scaling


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


def _read_flag(config: Fields, entries: tuple[str, ...]) -> bool:
    for entry in entries:
        places = [config.locate(path.strip()) for path in entry.split("|")]
        if any(key in section for section, key in places):
            return any(section.flag(key) for section, key in places)
    return False


def _num_aux_layers(config: Fields, drafter_class: DrafterClass, default: int) -> int:
    if drafter_class.aux_switch:
        section, key = config.locate(drafter_class.aux_switch)
        if section.flag(key) is False:
            return 0
    for section, key in map(config.locate, drafter_class.num_aux_layers):
        is_list = isinstance(section.values.get(key), list | tuple)
        if count := len(section.integers(key)) if is_list else section.size(key, limits.LAYERS):
            return count
    return default


def stated_aux_layers(config: Fields, fields: Mapping[str, int]) -> tuple[int, ...]:
    """The ids in the first of these fields that has any, with what that field adds to them."""
    for path, shift in fields.items():
        section, key = config.locate(path)
        if ids := section.integers(key):
            return tuple(index + shift for index in ids)
    return ()


def _rope(loading: Loading, config: Fields) -> Rope:
    context_length = config.required_size("max_position_embeddings")
    rope, _ = read_rope(config, context_length, default_theta(config), modern=loading.release.transformers >= 5)
    if loading.release.multimodal_rope:
        return rope
    return replace(rope, sections=(), interleaved_sections=False)


def _latent_attention(loading: Loading, config: Fields, num_layers: int) -> LatentAttention:
    """The engines take any scaling of its RoPE for YaRN."""
    rope = _rope(loading, config)
    if rope.scaling and rope.kind != "yarn":
        as_yarn = Fields({**rope.scaling, "rope_type": "yarn"}, config.name, "rope_scaling.")
        rope = replace(rope, scaling=read_scaling(as_yarn, config.required_size("max_position_embeddings")))
    attention = latent_attention(config, rope, num_layers)
    if not attention.q_lora_rank:
        loading.fails_to_start(Code.ENGINE_OPTION, "loads latent attention only with q_lora_rank.")
    return attention


def _attention(loading: Loading, config: Fields, drafter_class: DrafterClass, method: Method) -> GroupedQueryAttention:
    num_layers = config.required_size("num_hidden_layers", limits.LAYERS)
    num_layers = min(num_layers, drafter_class.max_layers or num_layers)
    if method.has_latents:
        return _latent_attention(loading, config, num_layers)
    num_heads = config.required_size("num_attention_heads")
    return GroupedQueryAttention(
        num_heads=num_heads,
        num_kv_heads=config.size("num_key_value_heads") or num_heads,
        head_dim=config.size("head_dim") or config.required_size("hidden_size") // num_heads or 1,
        rope=_rope(loading, config),
        patterns=method.read_patterns(config, num_layers)
        if drafter_class.reads_patterns
        else full_attention(num_layers),
    )


def _mlp(loading: Loading, config: Fields) -> Mlp:
    if config.text("hidden_act") != "silu":
        loading.fails_to_start(Code.ENGINE_OPTION, f"supports only silu, not hidden_act {config.text('hidden_act')}.")
    key = "intermediate_size_mlp" if config.text("model_type") == "llama4_text" else "intermediate_size"
    return Mlp(intermediate_size=config.size(key) or 16384)


def build_layers(loading: Loading, config: Fields, drafter_class: DrafterClass) -> Drafter:
    """As yet without weights or auxiliary layers."""
    method = METHODS[drafter_class.method]()
    hidden_size = config.required_size("hidden_size")
    vocab_size = config.required_size("vocab_size")
    drafter = Drafter(
        method=method,
        mlp=_mlp(loading, config),
        attention=_attention(loading, config, drafter_class, method),
        hidden_size=hidden_size,
        target_hidden_size=(method.num_aux_layers and config.size("target_hidden_size")) or hidden_size,
        vocab_size=vocab_size,
        draft_vocab_size=(method.has_draft_vocabulary and config.size("draft_vocab_size")) or vocab_size,
        context_length=config.required_size("max_position_embeddings"),
        rms_norm_eps=config.positive("rms_norm_eps") or 1e-6,
    )
    for key in drafter_class.required_fields:
        if key not in config:
            loading.fails_to_start(Code.ENGINE_CONFIG, f"needs {key} in the config, even if it is null.")
    options = {option: _read_flag(config, entries) for option, entries in drafter_class.all_reads.items()}
    num_aux_layers = _num_aux_layers(
        config, drafter_class, drafter.num_layers if isinstance(method, DFlash) else method.num_aux_layers
    )
    rope = rope_as_applied(loading.release, drafter, loading.target)
    drafter = drafter.with_options(**options, **drafter_class.always, num_aux_layers=num_aux_layers, rope=rope)
    return with_block_options(loading, config, drafter, drafter_class)
