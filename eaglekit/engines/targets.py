"""What an engine needs of the target's class: to give features, to lend its tables, and to be split into stages."""

from functools import partial

from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.facts import Fact
from eaglekit.engines.families import decoder_family_of, family_of
from eaglekit.engines.reading import Loading
from eaglekit.engines.release import Fault, Release
from eaglekit.findings import Code
from eaglekit.spec.target import Target

_WITHOUT_PIPELINE = "Serve it without pipeline parallelism: leave out --pipeline-parallel."


def can_tap(release: Release, target: Target, *, for_blocks: bool = False) -> bool | None:
    """None if that is not known."""
    able = (for_blocks and release.fact(Fact.TAPPABLE_FOR_BLOCKS)) or release.fact(Fact.TAPPABLE)
    model_types = release.fact(Fact.TAPPABLE_MODEL_TYPES)
    if model_types and not any(model_type in target.model_type for model_type in model_types):
        return False
    family = family_of(release, target)
    return family in able if family and able else None


def _check_taps(loading: Loading) -> None:
    release, target = loading.release, loading.target
    method = loading.deployment.trained.method
    features = f"{method.title} features from a {target.family} target"
    can_tap_it = partial(can_tap, target=target, for_blocks=method.drafts_blocks)
    if can_tap_it(release) is False:
        able = " or ".join(other.number for other in RELEASES if is_newest(other) and can_tap_it(other))
        fix = f"Serve it with {able}." if able else "No other release is known to; EAGLE-1 needs no taps."
        loading.fails_to_start(Code.UNTAPPABLE, f"takes no {features}.", found=target.family, fix=fix)


def _check_lending(loading: Loading) -> None:
    family = family_of(loading.release, loading.target)
    if family and family not in loading.release.fact(Fact.LENDING):
        predicate = f"cannot give a drafter the embedding and head of a {loading.target.family} target."
        loading.fails_to_start(Code.NO_SHARED_TABLES, predicate, found=family)


def check_pipeline(loading: Loading, *, takes_taps: bool) -> None:
    if not loading.deployment.serving.pipeline_parallel:
        return
    release, target = loading.release, loading.target
    family, decoder = family_of(release, target), decoder_family_of(release, target)
    if loading.has(Fault.NO_PIPELINE):
        predicate = "runs no drafter under pipeline parallelism."
    elif family and family not in release.fact(Fact.PIPELINED):
        predicate = f"cannot split a {target.family} target into pipeline stages."
    elif takes_taps and decoder and decoder not in release.fact(Fact.TAPPED_ACROSS_STAGES):
        predicate = f"passes no features between the pipeline stages of a {target.family} target."
    else:
        return
    loading.fails_to_start(Code.NO_PIPELINE, predicate, fix=_WITHOUT_PIPELINE)


def check_target_class(loading: Loading, *, takes_taps: bool) -> None:
    if takes_taps:
        _check_taps(loading)
    if not (loading.deployment.trained.method.drafts_blocks and loading.release.fact(Fact.TAPPABLE_FOR_BLOCKS)):
        _check_lending(loading)  # which such a release does by other means too
    check_pipeline(loading, takes_taps=takes_taps)
