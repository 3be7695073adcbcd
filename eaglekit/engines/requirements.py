"""What a release needs of a drafter and its target. `check` tests these, and `convert` meets them."""

from eaglekit.engines.facts import Fact
from eaglekit.engines.families import family_of
from eaglekit.engines.faults import strikes
from eaglekit.engines.release import Fault, Release
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


def needs_equal_pages(release: Release, drafter: Drafter, target: Target) -> bool:
    return strikes(Fault.EQUAL_CACHE_PAGES, release, drafter, target) and len(target.layer_types) > 1


def missing_image_field(release: Release, target: Target) -> str | None:
    """The release's name for the image token, if the target's config states it only under another."""
    field = release.image_token_field
    if field and target.multimodal and target.image_token is not None and field not in target.config:
        return field
    return None


def unshifted_taps(release: Release, drafter: Drafter, target: Target) -> tuple[int, ...]:
    """The nested ids for a class that adds 1 only if the first is 1. Empty where the usual ids will do."""
    taps = drafter.method.taps
    if not taps or taps[0] == 2 or family_of(release, target) not in release.fact(Fact.SHIFTED_ONLY_FROM_ONE):
        return ()
    return taps[::-1] if taps[0] == 1 else taps  # it takes the states in order of depth either way
