"""What a release needs of a drafter and its target. `check` tests these, and `convert` meets them."""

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
