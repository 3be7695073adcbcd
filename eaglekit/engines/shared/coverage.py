"""What eaglekit must know before it calls anything fine: the target's family, the method and each quantization."""

from functools import cache

from eaglekit.drafters.layouts.unsupported import family_stem
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import TRY_THE_ENGINE, Attempt, Stop
from eaglekit.engines.releases.faults import family_of
from eaglekit.engines.releases.release import Fact, Fault, Release, matches
from eaglekit.engines.shared.config import reads_model_type
from eaglekit.findings import Code


@cache
def _seen_families() -> frozenset[str]:
    facts = (Fact.TARGETS, Fact.MODEL_TYPES, Fact.CAPTURABLE_MODEL_TYPES)
    return frozenset(map(family_stem, {name for release in RELEASES for fact in facts for name in release.fact(fact)}))


def _uncovered_family(release: Release, target: Target) -> str | None:
    """An engine chooses its class by `architectures`, and the class of the config by each model type."""
    if not family_of(release, target):
        return f"{target.family} ({', '.join(target.config.texts('architectures')) or 'no class'})"
    model_types = [target.family]
    if not target.family.startswith(target.model_type):  # as minimax_m3_vl does with its minimax_m3
        model_types.append(target.model_type)
    for model_type in filter(None, model_types):
        if family_stem(model_type) not in _seen_families() and not reads_model_type(release, model_type):
            return model_type
    return None


def check_target_is_covered(attempt: Attempt, target: Target, fix: str = TRY_THE_ENGINE) -> None:
    release, quantization = attempt.release, target.quantization
    if family := _uncovered_family(release, target):
        attempt.is_not_covered(f"is not covered by eaglekit with a target of the family {family}.", fix)
    if not quantization:
        return
    if quantization.unknown_format or not matches(quantization.method, release.quantized_targets):
        name = quantization.unknown_format or quantization.method
        predicate = f"is not covered by eaglekit with a target that is quantized as {name}."
        attempt.is_not_covered(predicate, fix)


def check_adapter(loading: Loading) -> None:
    if not loading.target.adapter:
        return
    fix = "Merge the adapter into its base model, and give that as the target."
    if loading.has(Fault.NO_ADAPTER):
        loading.fails_to_start(Code.NO_ADAPTER, "takes no adapter together with a drafter.", fix=fix)
    elif not loading.release.takes_adapter:
        loading.is_not_covered("is not covered by eaglekit with an adapter on the target.", fix)


def without_class(loading: Loading) -> Stop:
    """For a method that the release's data has no class for. Raise the result."""
    method = loading.trained.method
    if method.name in loading.release.lacks_methods:
        return loading.out_of_scope(f"has no class for this {method.title} drafter.", "Serve it with vLLM or SGLang.")
    return loading.stop_judging(f"is not covered by eaglekit for {method.title} drafters.")


def stop_at_undescribed_class(loading: Loading, name: str) -> None:
    """The release registers many drafters beside those that its data describes."""
    release = loading.release
    described = {each for drafter_class in release.classes for each in drafter_class.architectures}
    registered = {each for fact, names in release.facts.items() if fact.startswith(Fact.DRAFTERS) for each in names}
    if name in registered - described:
        raise loading.stop_judging(f"has the class {name}, which eaglekit does not cover.")
