"""The flat config that vLLM makes of a drafter's files."""

from eaglekit.drafters.layouts.muse import MUSE_THETA, MUSE_TYPE, MUSE_VOCAB_SIZE, with_muse_defaults
from eaglekit.drafters.layouts.table import flatten_wrapper
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.vllm.speculators import from_speculators, is_translated
from eaglekit.findings import Code
from eaglekit.io.fields import Fields


def _from_muse(loading: Loading, config: Fields) -> Fields:
    nested = {"causal": False, **config.section("dflash_config").values}
    config = config.with_values({"dflash_config": nested, "vocab_size": config.size("vocab_size") or MUSE_VOCAB_SIZE})
    if loading.has(Fault.READS_MUSE_AS_QWEN3):
        return config.with_values({"model_type": "qwen3", "use_sliding_window": True})
    return with_muse_defaults(config).with_values({"rope_theta": config.positive("rope_theta") or MUSE_THETA})


def _with_merged_rope(loading: Loading, config: Fields, *, has_default_base: bool) -> Fields:
    """In transformers 4's spelling. That version gives a family's config a base, which then replaces the inner one."""
    key = "rope_scaling" if config.values.get("rope_scaling") is not None else "rope_parameters"
    inner = config.section(key)
    if inner.values and not any(name in inner for name in ("rope_type", "type", "full_attention")):
        loading.fails_to_start(Code.ENGINE_CONFIG, f"needs rope_type in {key}.")
    theta = config.positive("rope_theta") or (None if has_default_base else inner.positive("rope_theta"))
    return config.with_values({"rope_scaling": dict(inner.values), "rope_theta": theta})


def flat_config(loading: Loading) -> Fields:
    config = outer = loading.checkpoint.config
    if is_translated(outer):
        config = from_speculators(loading, outer)
    elif "speculators_model_type" in outer and not outer.text("model_type"):
        predicate = "translates the speculators layout only if it has speculators_config."
        raise loading.stop(Code.ENGINE_CONFIG, predicate)
    elif outer.text("model_type") == "eagle":
        config = flatten_wrapper(loading.checkpoint).config
    elif outer.text("model_type") == MUSE_TYPE:
        config = _from_muse(loading, outer)
    if loading.has(Fault.MERGES_ROPE_FIELDS):
        return _with_merged_rope(loading, config, has_default_base=not is_translated(outer))
    return config
