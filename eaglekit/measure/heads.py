"""Which MTP head is measured on a target, and whose maths it runs by."""

from dataclasses import dataclass, replace

from eaglekit.drafters.alternatives import has_sizes_of, head_named_by
from eaglekit.drafters.mtp.families import family_of
from eaglekit.drafters.mtp.head import Head, check_head, head_of
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.mtp.signature import HEAD_SIGNATURE, head_signature
from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.target import Target, open_model
from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.mtp.maths import nearest_maths, served_maths
from eaglekit.engines.releases.release import Release
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.source import ModelName
from eaglekit.recording.source import TraceSource
from eaglekit.target.mtp.model import head_layer_ids, head_spec

_GRAFT_IT = "`convert` writes a copy of the target with this head. `--as-trained` measures without asking an engine."


@dataclass(frozen=True, slots=True)
class MeasuredHead:
    named: Head  # the one that is run
    served: Head  # the one that an engine would load, from the target's files
    maths: Maths | None = None  # None if no release that counts is known to run it


def named_head(name: ModelName, target: Target) -> Head | None:
    """A model of the target's sizes stands for its head. A smaller one would be a draft model."""
    head = head_named_by(name)
    return head if head and has_sizes_of(head.model, target) else None


def check_named_head(named: Head, target: Target) -> list[Finding]:
    """What keeps it from being run on this target."""
    if named.family != family_of(target):
        message = f"The head of {named.model.name} is for a {named.model.model_type} model, not {target.model_type}."
        return [Finding(Code.WRONG_TARGET, message)]
    if not named.family or named.family.unmeasured:
        why = named.family.unmeasured if named.family else "its family is not known"
        message = f"eaglekit cannot run the MTP head of a {target.model_type} model: {why}."
        raise EaglekitError(Code.UNSUPPORTED, message, "Measure it on the engine itself.")
    return check_head(named) if named.missing else []


def served_head(named: Head, source: TraceSource) -> tuple[Head, list[Finding]]:
    """With a finding, unless it is the one that was named. A trace knows only the signature of its target's."""
    target = source.target
    served = head_of(target) if target.source else replace(named, model=replace(target, source=named.source))
    signature = head_signature(served) if target.source else source.details.get(HEAD_SIGNATURE)
    if signature == head_signature(named) or (target.source and served.missing):  # engines' readings say that
        return served, []
    if signature is None:
        message = "An engine takes the head from the target's files, and this trace does not say which they hold."
        return served, [Finding(Code.TRACE_MISMATCH, message, fix="Record it again, or give --target.", undecided=True)]
    held = "another" if signature else "none"
    message = f"An engine takes the head from the files of {target.name}. They hold {held}, not {named.model.name}'s."
    return served, [Finding(Code.MTP_OTHER_HEAD, message, fix=_GRAFT_IT)]


def with_maths_of(release: Release, head: Head, deployment: Deployment) -> tuple[Maths | None, Deployment]:
    """One replay gives each k that the release runs by the same maths, and no longer one. They all begin alike."""
    k = longest = deployment.k
    maths = nearest_maths(release, head, k)
    if served_maths(release, head, k):
        maths = served_maths(release, head, max(k, 2)) or maths
        while longest < deployment.max_k and served_maths(release, head, longest + 1) == maths:
            longest += 1
    return maths, replace(deployment.drafting(head.method, release), max_k=longest)


def spec_of(named: Head, maths: Maths, deployment: Deployment, source: TraceSource) -> ProposerSpec:
    if source.has_images and not (named.family and named.family.takes_images):
        message = f"eaglekit does not know what engines give the head of a {named.model.family} model for an image."
        raise EaglekitError(Code.UNSUPPORTED, message, "Measure it on prompts without images.")
    if overrides := deployment.settings.hf_overrides:  # a release that keeps them from its head is not called fine
        named = replace(named, model=open_model(named.source, None, overrides))
    return head_spec(
        named, deployment.target, maths, deployment.settings.kv_cache_dtype, takes_images=source.has_images
    )


def layers_for_any_release(head: Head, target: Target) -> set[int]:
    """Those that a trace must hold, so that it serves every engine."""
    every_maths = {served_maths(release, head, 1) for release in RELEASES}
    return {layer_id for maths in every_maths if maths for layer_id in head_layer_ids(target, maths)}
