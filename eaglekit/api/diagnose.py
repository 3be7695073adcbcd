"""The diagnose command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from eaglekit.api.isolation import isolated
from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.dflash.checks import refuse_tree_of_blocks
from eaglekit.drafters.layouts.named_target import default_target, target_named_by
from eaglekit.drafters.layouts.read import Trained, drafter_fingerprint
from eaglekit.drafters.mtp.assistant import find_assistant
from eaglekit.drafters.proposer import ProposerSpec
from eaglekit.drafters.spec.drafter import FINAL, stream_ids
from eaglekit.drafters.spec.footprint import drafter_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment, resolve_deployment
from eaglekit.findings import Code, Finding
from eaglekit.io.access import Kind, Output, input_access, output_access, permit, refuse_loss
from eaglekit.io.atomic import write_file
from eaglekit.io.formats.training_run import FoundDrafter
from eaglekit.io.source import ModelName
from eaglekit.measure.answers import check_answers
from eaglekit.measure.candidates import check_candidate, drafters_of, open_drafters
from eaglekit.measure.diagnosis.diagnoser import Diagnoser, can_diagnose, everyday_length, layers_to_search
from eaglekit.measure.diagnosis.evidence import Cause, Outcome
from eaglekit.measure.diagnosis.halves import expect_diagnosis
from eaglekit.measure.diagnosis.mtp import diagnose_mtp
from eaglekit.measure.gates.baseline import measured_settings
from eaglekit.measure.heads import named_head
from eaglekit.options import Decoding, Options, Overrides, Prompts, Runtime, Serving, require, unused_in_measuring
from eaglekit.progress import Progress, silent
from eaglekit.recipe import Job, repair_text
from eaglekit.recording.origin import Origin, open_origin
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.workers import Workers
from eaglekit.report.next_steps import Invocation, options_for
from eaglekit.report.record import Report, Sections
from eaglekit.report.sections.diagnosis import diagnosis_summary, repair_finding, step_after
from eaglekit.report.sections.inputs import drafter_summary, target_summary
from eaglekit.report.sections.validation import candidate_summary
from eaglekit.version import versions

_NARROW_TRACE = "Only the trace's layers were searched; `record --taps all` keeps every one."


def _write_repair(output: Output, job: Job, verdicts: Sequence[Finding]) -> None:
    status = verdicts[0].message if verdicts else "No reading is clearly better than the drafter's own."
    refuse_loss(output)  # again: the search may have taken hours
    write_file(output.path, repair_text(output.path, job, status).encode(errors="backslashreplace"))


def _other_named_target(trained: Trained, target: Target) -> str | None:
    source = trained.checkpoint.source
    named = target_named_by(source) if source else None
    return named if named and named.partition("@")[0] != target.name else None


def _measured(
    outcome: Outcome, source: TraceSource, opened: OpenTrace, deployment: Deployment, fingerprints: dict[str, str]
) -> tuple[Sections, list[Finding]]:
    answers, findings = check_answers(opened.trace.answers, len(opened.trace.skipped))
    sections = Sections(
        acceptance=outcome.before,
        answers=answers,
        settings=measured_settings(source, deployment),
        fingerprints=source.fingerprints(opened) | fingerprints,
        versions=source.versions(),
    )
    return sections, findings


def _diagnose_mtp(origin: Origin, given: Invocation, progress: Progress) -> Report:
    """A head, or Gemma 4's assistant. It starts from the newest release's maths, and asks no engine of its files."""
    options, target = given.options, origin.target
    (drafter,) = open_drafters([FoundDrafter(given.draft)], options, target, download=True)
    deployment = resolve_deployment(options, target, drafters_of([drafter]), trace=origin.trace)
    source = origin.source(deployment, options, progress)
    candidate = check_candidate(drafter, deployment, source)
    described = Sections(drafter=candidate_summary(candidate), target=target_summary(target), versions=versions())
    if not candidate.spec:
        return Report(command="diagnose", name=str(given.draft), findings=tuple(candidate.findings), **described)
    on_both_sides_of_the_norm = (FINAL, target.num_layers) if candidate.head and not stream_ids(target) else ()
    layer_ids = (*candidate.spec.layer_ids, *on_both_sides_of_the_norm)
    assert isinstance(candidate.spec, ProposerSpec)
    expect_diagnosis(source, candidate.spec.footprint)
    with source.open(layer_ids, candidate.deployment.max_k, Workers()) as opened:
        outcome = diagnose_mtp(candidate, opened.trace, source, progress)
    measured, of_answers = _measured(outcome, source, opened, candidate.deployment, candidate.fingerprints)
    return Report(
        command="diagnose",
        name=str(given.draft),
        findings=(*outcome.findings, *candidate.findings, *of_answers),
        diagnosis=diagnosis_summary(outcome, Overrides(), None),
        next_steps=() if outcome.is_undecided else (replace(given, target=target.pinned_name).checking(),),
        notes=(_NARROW_TRACE,) if opened.trace.lacking(layer_ids) else (),
        **described | measured,
    )


@isolated()
def diagnose(
    target: ModelName | None,
    draft: ModelName,
    *,
    trace: str | os.PathLike[str] | None = None,
    write_recipe: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Replay other readings of the same weights, and report the one that repairs the drafter, or else what the
    evidence points to. `acceptance` is that of the drafter as its files stand."""
    recipe = Path(write_recipe) if write_recipe else None
    inputs = input_access(models=(draft, target), files=(trace, *prompts.files, *overrides.files))
    permit(inputs + output_access(recipe, Kind.REPAIR, overwrite=overwrite))
    options = Options(overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime)
    chosen = default_target([draft], options) if target is None and trace is None else target
    origin = open_origin(chosen, trace, options)
    if named_head(draft, origin.target) or find_assistant(draft):
        require(not recipe, "--write-recipe is for a repair of a drafter's files, and an MTP head has none.")
        return _diagnose_mtp(origin, Invocation(draft, target, options, trace), progress)
    trained, static = open_drafter(draft, overrides, origin.target, download=True)
    deployment = resolve_deployment(options, origin.target, [trained.drafter], trace=origin.trace)
    refuse_tree_of_blocks(trained.drafter, deployment.tree)
    source = origin.source(deployment, options, progress)
    deployment = replace(deployment, samplings=source.samplings)
    static += [*source.findings, *unused_in_measuring(options)]
    described = Sections(drafter=drafter_summary(trained, draft), target=target_summary(source.target))
    if not can_diagnose(static):
        described["versions"] = versions()
        return Report(command="diagnose", name=str(draft), findings=tuple(static), **described)

    layer_ids = layers_to_search(trained.drafter, source.target)
    expect_diagnosis(source, drafter_footprint(trained.drafter, source.target))
    with source.open(layer_ids, deployment.max_k, Workers()) as opened:
        diagnoser = Diagnoser(trained, opened.trace, deployment, source, progress)
        outcome = diagnoser.diagnose(static, partial(everyday_length, source, progress=progress))
    diagnosis = diagnosis_summary(outcome, overrides, recipe)
    repairs = [repair_finding(diagnosis)] if outcome.is_repair else []
    if recipe:
        target_name = os.fspath(chosen) if chosen else None
        job = Job(draft=os.fspath(draft), target=target_name, overrides=outcome.overrides, serving=serving)
        _write_repair(
            Output(recipe, Kind.REPAIR, overwrite), job, outcome.findings if outcome.is_undecided else repairs
        )

    unsettled = [each for each in once_measured(static) if each.undecided or each.code is not Code.VALUE_ASSUMED]
    is_narrow = opened.trace.lacking(layer_id for layer_id in layer_ids if layer_id >= 0)
    stated = options_for(deployment, trained.drafter, options)
    given = Invocation(draft, source.target.pinned_name if trace and not target else target, stated, trace)
    next_step = step_after(outcome, given, named_target=_other_named_target(trained, source.target))
    causes = (*repairs, *outcome.findings) if outcome.cause is Cause.MISREAD else (*outcome.findings, *repairs)
    measured, of_answers = _measured(outcome, source, opened, deployment, {"drafter": drafter_fingerprint(trained)})
    return Report(
        command="diagnose",
        name=str(draft),
        findings=(*causes, *unsettled, *of_answers),
        diagnosis=diagnosis,
        next_steps=() if outcome.is_undecided else (next_step,),
        notes=(_NARROW_TRACE,) if is_narrow else (),
        **described | measured,
    )
