"""Which of an engine's classes serves a target. Engines go by `architectures`, and so do the facts."""

from eaglekit.engines.facts import Fact
from eaglekit.engines.release import Release
from eaglekit.files.fields import Fields
from eaglekit.layouts.unsupported import family_stem
from eaglekit.spec.target import Target

_GENERIC = "LlamaForCausalLM"  # says no more than a model type that has a class of its own


def _named_like(known: frozenset[str], config: Fields) -> str | None:
    """For a config that names no class, as that of a language model inside a multimodal one."""
    stem = family_stem(config.text("model_type") or "")
    is_multimodal = "vision_config" in config
    alike = sorted(name for name in known if family_stem(name) == stem)
    return max(alike, key=lambda name: name.endswith("Generation") == is_multimodal, default=None)


def _class_of(release: Release, config: Fields) -> str | None:
    known = release.fact(Fact.TARGETS)
    names = config.texts("architectures")
    stated = next((name for name in names if name in known), None)
    if names and not stated:
        return None
    if stated and (stated != _GENERIC or config.text("model_type") == "llama"):
        return stated
    return _named_like(known, config) or (stated if config.text("model_type") in (None, "llama") else None)


def family_of(release: Release, target: Target) -> str | None:
    """None if the release has no class of its own for it."""
    return _class_of(release, target.config)


def decoder_family_of(release: Release, target: Target) -> str | None:
    """The same, but for a wrapper that of the language model inside it."""
    family = family_of(release, target)
    return _class_of(release, target.text) if family in release.fact(Fact.WRAPPERS) else family
