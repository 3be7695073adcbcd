"""The drafters that are to be measured, after the static checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from eaglekit.conversion.advice import Adviser
from eaglekit.drafters.alternatives import Alternative, Lookup, find_alternative
from eaglekit.drafters.checks.drafter import examine, open_drafter
from eaglekit.drafters.dflash.checks import check_k, refuse_tree_of_blocks
from eaglekit.drafters.layouts.read import Trained, drafter_fingerprint
from eaglekit.drafters.load import proposer_spec
from eaglekit.drafters.mtp.assistant import Assistant
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.signature import HEAD_SIGNATURE, head_fingerprint, head_signature
from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.alternatives import is_modelled, skips_first_token
from eaglekit.engines.deployment import AS_TRAINED, Deployment
from eaglekit.engines.judge import Judgement, judge_alternative, judge_for_validate, judge_head_for_validate
from eaglekit.engines.mtp.maths import assistant_maths
from eaglekit.engines.releases.release import Release
from eaglekit.engines.shared.requests import check_sampler
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.formats.training_run import FoundDrafter
from eaglekit.measure.heads import MeasuredHead, check_named_head, named_head, served_head, spec_of, with_maths_of
from eaglekit.options import Options, unused_in_measuring
from eaglekit.recording.source import TraceSource
from eaglekit.target.load.files import target_files
from eaglekit.target.mtp.assistant import assistant_spec
from eaglekit.target.standalone import standalone_spec

_UNFIT = (Code.WRONG_TARGET, Code.TENSOR_MISSING)


@dataclass(frozen=True, slots=True)
class OpenedDrafter:
    """A drafter, with the findings that hold whatever the engine."""

    saved: FoundDrafter
    trained: Trained | None  # None if it cannot be read
    findings: list[Finding]
    alternative: Alternative | None = None  # in place of a trained drafter
    head: Head | None = None  # the same
    is_to_be_served: bool = False  # the head's own files are, in place of the target's


def _opened(saved: FoundDrafter, options: Options, target: Target, *, download: bool) -> OpenedDrafter:
    if saved.in_memory:
        return OpenedDrafter(saved, *examine(saved.in_memory, options.overrides, target))
    if head := named_head(saved.name, target):
        return OpenedDrafter(saved, None, check_named_head(head, target), head=head)
    if not saved.run and (alternative := find_alternative(saved.name, options.decoding, target)):
        return OpenedDrafter(saved, None, [], alternative)
    return OpenedDrafter(saved, *open_drafter(saved.name, options.overrides, target, download=download))


def open_drafters(
    drafts: Sequence[FoundDrafter], options: Options, target: Target, *, download: bool
) -> list[OpenedDrafter]:
    """Among several drafters, one that cannot be read does not hide the others."""
    opened = []
    for saved in drafts:
        try:
            opened.append(_opened(saved, options, target, download=download))
        except EaglekitError as error:
            if len(drafts) == 1:
                raise
            opened.append(OpenedDrafter(saved, None, [error.finding]))
    return opened


def drafters_of(opened: Sequence[OpenedDrafter]) -> list[Drafter | Head]:
    return [*(each.trained.drafter for each in opened if each.trained), *(each.head for each in opened if each.head)]


@dataclass(frozen=True, slots=True)
class Candidate:
    """One drafter on one deployment."""

    saved: FoundDrafter
    deployment: Deployment
    findings: list[Finding]
    trained: Trained | None = None
    judgement: Judgement = field(default_factory=lambda: Judgement((), []))
    alternative: Alternative | None = None
    head: MeasuredHead | None = None
    spec: ProposerSpec | Lookup | None = None  # None if there is nothing to run
    fingerprints: dict[str, str] = field(default_factory=dict)


def _alternative_candidate(
    saved: FoundDrafter, alternative: Alternative, deployment: Deployment, source: TraceSource
) -> Candidate:
    if deployment.tree:
        message = f"eaglekit measures {alternative.title} only as a chain."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give -k in place of --tree.")
    if isinstance(alternative, Lookup):  # it has no distribution to draw from
        deployment = replace(deployment, sample_drafts=False)
    judgement = judge_alternative(alternative, deployment)
    deployment = deployment.drafting(alternative.name, judgement.release)
    findings = [*judgement.findings, *source.findings, *check_sampler(deployment), *unused_in_measuring(source.options)]
    candidate = Candidate(saved, deployment, findings, judgement=judgement, alternative=alternative)
    if any(each.code in _UNFIT for each in findings) or not is_modelled(alternative, deployment.release):
        return candidate
    if isinstance(alternative, Lookup):
        return replace(candidate, spec=alternative)
    cache_dtype = deployment.draft_cache_dtype
    if isinstance(alternative, Assistant):
        spec = assistant_spec(
            alternative, deployment.target, cache_dtype, assistant_maths(deployment.release, deployment.target)
        )
    else:
        spec = standalone_spec(alternative, cache_dtype, skips_first=skips_first_token(deployment.release))
    return replace(candidate, spec=spec, fingerprints={"drafter": target_files(alternative.model).target_fingerprint()})


def as_run_by(release: Release, candidate: Candidate, source: TraceSource) -> Candidate:
    """An MTP head with that release's maths. Any other drafter is as it was."""
    if not candidate.head:
        return candidate
    named = candidate.head.named
    maths, deployment = with_maths_of(release, named, candidate.deployment)
    spec = spec_of(named, maths, deployment, source) if maths else None
    return replace(candidate, deployment=deployment, head=replace(candidate.head, maths=maths), spec=spec)


def _head_candidate(opened: OpenedDrafter, named: Head, deployment: Deployment, source: TraceSource) -> Candidate:
    if opened.findings:
        return Candidate(opened.saved, deployment, opened.findings, head=MeasuredHead(named, named))
    served, general = (named, []) if opened.is_to_be_served else served_head(named, source)
    judgement = judge_head_for_validate(named, served, deployment, general)
    candidate = Candidate(
        opened.saved,
        deployment,
        findings=[*judgement.findings, *source.findings, *unused_in_measuring(source.options)],
        judgement=judgement,
        head=MeasuredHead(named, served),
        fingerprints={"drafter": head_fingerprint(named), HEAD_SIGNATURE: head_signature(named)},
    )
    candidate = as_run_by(judgement.release, candidate, source) if judgement.release else candidate
    return replace(candidate, findings=candidate.findings + check_sampler(candidate.deployment))


def check_candidate(opened: OpenedDrafter, deployment: Deployment, source: TraceSource) -> Candidate:
    saved, trained, options = opened.saved, opened.trained, source.options
    deployment = replace(deployment, samplings=source.samplings)
    if opened.alternative:
        return _alternative_candidate(saved, opened.alternative, deployment, source)
    if not (trained or opened.head):
        return Candidate(saved, deployment, opened.findings)
    if saved.run and not (deployment.engines.measured or options.gates.require_engine):
        deployment = replace(deployment, engines=AS_TRAINED)  # a checkpoint is chosen first, and converted afterwards
    if opened.head:
        return _head_candidate(opened, opened.head, deployment, source)
    assert trained
    refuse_tree_of_blocks(trained.drafter, deployment.tree)
    general = opened.findings + check_k(trained.drafter, deployment.k)
    judgement = judge_for_validate(trained, deployment, general)
    deployment = deployment.drafting(trained.drafter.method.name, judgement.release)
    advised = Adviser(trained, deployment, general).advised(judgement.findings)
    return Candidate(
        saved,
        deployment,
        findings=[*advised, *source.findings, *check_sampler(deployment), *unused_in_measuring(options)],
        trained=trained,
        judgement=judgement,
        spec=proposer_spec(judgement.to_measure, deployment.target, judgement.dtype) if judgement.to_measure else None,
        fingerprints={"drafter": drafter_fingerprint(trained)},
    )


def check_candidates(
    opened: Sequence[OpenedDrafter], deployments: Sequence[Deployment], source: TraceSource
) -> list[Candidate]:
    """One for each drafter and deployment."""
    candidates = []
    for each, deployment in product(opened, deployments):
        try:
            candidates.append(check_candidate(each, deployment, source))
        except EaglekitError as error:
            if len(opened) == 1:
                raise
            candidates.append(Candidate(each.saved, deployment, [error.finding]))
    return candidates
