"""The families, from the releases' data and the installed transformers. A new one joins by itself."""

from transformers.models.auto import modeling_auto

from eaglekit.drafters.mtp.families import FAMILIES as HEADS
from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.releases.release import Fact


def _stated(*facts):
    """Engines and transformers differ in case and underscores."""
    releases = [release for release in RELEASES if release.engine in ("vllm", "sglang")]
    return {_plain(name) for release in releases for fact in facts for name in release.fact(fact)}


def _plain(name):
    return name.lower().replace("_", "")


def draftable_families():
    """Those whose class gives a drafter hidden states or tables, and those with MTP heads. One that an engine knows
    only by its model type may go by any class there, so it counts too."""
    able = _stated(Fact.CAPTURABLE, Fact.CAPTURABLE_FOR_BLOCKS, Fact.SHARING)
    known, model_types = _stated(Fact.TARGETS), _stated(Fact.MODEL_TYPES)
    with_heads = {model_type for head in HEADS for model_type in head.model_types}
    classes = [
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    ]
    return sorted(
        {
            family
            for family, name in classes
            if _plain(name) in able
            or family in with_heads
            or (_plain(name) not in known and _plain(family) in model_types)
        }
    )
