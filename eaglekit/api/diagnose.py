"""The diagnose command."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.dflash.checks import refuse_tree_of_blocks
from eaglekit.drafters.layouts.named_target import default_target, target_named_by
from eaglekit.drafters.layouts.read import Trained, drafter_fingerprint
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.findings import Code, Finding
from eaglekit.io.access import Kind, Output, input_access, output_access, permit, refuse_loss
from eaglekit.io.atomic import write_file
from eaglekit.io.source import ModelName
from eaglekit.measure.answers import check_answers
from eaglekit.measure.diagnosis.diagnoser import Diagnoser, can_diagnose, everyday_length, layers_to_search
from eaglekit.measure.diagnosis.evidence import Cause
from eaglekit.measure.gates.baseline import measured_settings
from eaglekit.options import Decoding, Options, Overrides, Prompts, Runtime, Serving, unused_in_measuring
from eaglekit.progress import Progress, silent
from eaglekit.recipe import Job, repair_text
from eaglekit.recording.origin import open_origin
from eaglekit.recording.workers import Workers
from eaglekit.report.next_steps import Invocation, options_for
from eaglekit.report.record import Report, Sections
from eaglekit.report.sections.diagnosis import diagnosis_summary, repair_finding, step_after
from eaglekit.report.sections.inputs import drafter_summary, target_summary
from eaglekit.version import versions

_NARROW_TRACE = "Only the trace's layers were searched; `record --taps all` keeps every one."


def _write_repair(output: Output, job: Job, repairs: list[Finding]) -> None:
    status = repairs[0].message if repairs else "No reading is clearly better than the drafter's own."
    refuse_loss(output)  # again: the search may have taken hours
    write_file(output.path, repair_text(output.path, job, status).encode(errors="backslashreplace"))


def _other_named_target(trained: Trained, target: Target) -> str | None:
    source = trained.checkpoint.source
    named = target_named_by(source) if source else None
    return named if named and named.partition("@")[0] != target.name else None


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
    with source.open(layer_ids, deployment.max_k, Workers()) as opened:
        diagnoser = Diagnoser(trained, opened.trace, deployment, source, progress)
        outcome = diagnoser.diagnose(static, partial(everyday_length, source, progress=progress))
    diagnosis = diagnosis_summary(outcome, overrides, recipe)
    repairs = [repair_finding(diagnosis)] if outcome.is_repair else []
    if recipe:
        target_name = os.fspath(chosen) if chosen else None
        job = Job(draft=os.fspath(draft), target=target_name, overrides=outcome.overrides, serving=serving)
        _write_repair(Output(recipe, Kind.REPAIR, overwrite), job, repairs)

    unsettled = [each for each in once_measured(static) if each.undecided or each.code is not Code.VALUE_ASSUMED]
    is_narrow = opened.trace.lacking(layer_id for layer_id in layer_ids if layer_id >= 0)
    stated = options_for(deployment, trained.drafter, options)
    given = Invocation(draft, source.target.pinned_name if trace and not target else target, stated, trace)
    next_step = step_after(outcome, given, named_target=_other_named_target(trained, source.target))
    causes = (*repairs, *outcome.findings) if outcome.cause is Cause.MISREAD else (*outcome.findings, *repairs)
    answers, of_answers = check_answers(opened.trace.answers, len(opened.trace.skipped))
    measured = Sections(
        acceptance=outcome.before,
        answers=answers,
        settings=measured_settings(source, deployment),
        fingerprints=source.fingerprints(opened) | {"drafter": drafter_fingerprint(trained)},
        versions=source.versions(),
    )
    return Report(
        command="diagnose",
        name=str(draft),
        findings=(*causes, *unsettled, *of_answers),
        diagnosis=diagnosis,
        next_steps=(next_step,),
        notes=(_NARROW_TRACE,) if is_narrow else (),
        **described | measured,
    )
