"""The diagnose command."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from eaglekit.api.default_target import default_target
from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.dflash.checks import refuse_tree_of_blocks, with_default_k
from eaglekit.drafters.layouts.named_target import target_named_by
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, Finding
from eaglekit.io.access import Kind, Output, permit, reading, refuse_loss, writing
from eaglekit.io.atomic import write_file
from eaglekit.io.source import ModelName
from eaglekit.measure.diagnosis.diagnoser import Diagnoser, boundaries_to_search, can_diagnose, everyday_length
from eaglekit.measure.diagnosis.evidence import Cause
from eaglekit.options import Decoding, Options, Overrides, Prompts, Runtime, Serving, unused_in_measuring
from eaglekit.progress import Progress, silent
from eaglekit.recipe import Job, repair_text
from eaglekit.recording.origin import trace_source
from eaglekit.recording.workers import Workers
from eaglekit.report.next_steps import Given
from eaglekit.report.record import Report
from eaglekit.report.sections.diagnosis import diagnosis_summary, repair_finding, step_after
from eaglekit.report.sections.inputs import drafter_fingerprint, drafter_summary, target_summary
from eaglekit.report.sections.measurement import (
    measured_fingerprints,
    measured_settings,
    measured_versions,
    with_answers_of,
)
from eaglekit.version import versions

_NARROW_TRACE = "Only the trace's boundaries were searched; `record --taps all` keeps every one."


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
    inputs = reading(models=(draft, target), files=(trace, *prompts.files, *overrides.files))
    permit(inputs + writing(recipe, Kind.REPAIR, overwrite=overwrite))
    options = Options(overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime)
    chosen = default_target([draft], options) if target is None and trace is None else target
    source = trace_source(chosen, trace, options=options, progress=progress)

    trained, static = open_drafter(draft, overrides, source.target, download=True)
    refuse_tree_of_blocks(trained.drafter, decoding)
    stated = source.options
    decoding = with_default_k(decoding, [trained.drafter], recorded=source.recorded_k)
    options, source.options = replace(options, decoding=decoding), replace(source.options, decoding=decoding)
    static += [*source.findings, *unused_in_measuring(options)]
    report = Report(
        command="diagnose",
        name=str(draft),
        findings=tuple(static),
        drafter=drafter_summary(trained, draft),
        target=target_summary(source.target),
        versions=versions(),
    )
    if not can_diagnose(static):
        return report

    boundaries = boundaries_to_search(trained.drafter, source.target)
    with source.open(boundaries, source.max_k, Workers()) as opened:
        diagnoser = Diagnoser(
            trained, opened.trace, options=options, placement=source.replay_placement, progress=progress
        )
        outcome = diagnoser.diagnose(static, partial(everyday_length, source, progress=progress))
    diagnosis = diagnosis_summary(outcome, overrides, recipe)
    repairs = [repair_finding(diagnosis)] if outcome.is_repair else []
    if recipe:
        target_name = os.fspath(chosen) if chosen else None
        job = Job(draft=os.fspath(draft), target=target_name, overrides=outcome.overrides, serving=serving)
        _write_repair(Output(recipe, Kind.REPAIR, overwrite), job, repairs)

    unsettled = [each for each in once_measured(static) if each.undecided or each.code is not Code.VALUE_ASSUMED]
    is_narrow = opened.trace.lacking(boundary for boundary in boundaries if boundary >= 0)
    given = Given(draft, source.target.pinned_name if trace and not target else target, stated, trace)
    next_step = step_after(outcome, given, named_target=_other_named_target(trained, source.target))
    causes = (*repairs, *outcome.findings) if outcome.cause is Cause.MISREAD else (*outcome.findings, *repairs)
    report = replace(
        report,
        findings=(*causes, *unsettled),
        next_steps=(next_step,),
        acceptance=outcome.before,
        diagnosis=diagnosis,
        notes=(_NARROW_TRACE,) if is_narrow else (),
        settings=measured_settings(source, decoding),
        fingerprints=measured_fingerprints(source, opened) | {"drafter": drafter_fingerprint(trained)},
        versions=measured_versions(source),
    )
    return with_answers_of(report, opened.trace)
