"""What a release needs of a drafter and its target. `check` tests these, and `convert` meets them."""

from eaglekit.engines.release import Fault, Release
from eaglekit.recipe.options import Serving
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.target import Target


def needs_equal_pages(release: Release, drafter: Drafter, target: Target) -> bool:
    return release.has(Fault.EQUAL_CACHE_PAGES, drafter, target) and len(target.layer_types) > 1


def missing_image_field(release: Release, target: Target) -> str | None:
    """The release's name for the image token, if the target's config states it only under another."""
    field = release.image_token_field
    if field and target.multimodal and target.image_token is not None and field not in target.config:
        return field
    return None


def reuses_target_layer_names(release: Release, drafter: Drafter, target: Target, *, serving: Serving) -> bool:
    """Whether a draft layer takes the name of one of the target's, so that no list of names can single it out."""
    return serving.pipeline_parallel and release.has(Fault.COUNTS_STAGE_LAYERS, drafter, target)
