"""The run command: convert, check, validate and gate, and put the output in place only if all pass."""

import os
from dataclasses import replace
from pathlib import Path

from eaglekit.api.convert import staged_conversion
from eaglekit.api.default_target import default_target
from eaglekit.api.measuring import engine_choice, read_baseline_of, validate_alone
from eaglekit.api.placing import put_in_place
from eaglekit.api.publishing import add_card_and_report, base_model_of, upload_step
from eaglekit.conversion.builder import Publication
from eaglekit.conversion.plan import Plan
from eaglekit.conversion.staging import StagedOutput
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.dflash.checks import with_default_k
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.judge import AS_TRAINED, choose_engines
from eaglekit.findings import Code, EaglekitError, explained_failures, listing
from eaglekit.io.access import refuse_conflicts
from eaglekit.io.privacy import public_name
from eaglekit.io.source import ModelName
from eaglekit.options import Overrides, changed_values, require, unused
from eaglekit.progress import Progress, silent
from eaglekit.recipe import Job, read_recipe, recipe_access
from eaglekit.report.next_steps import Given, after_failure, after_low_acceptance, serving_steps
from eaglekit.report.record import Report
from eaglekit.report.sections.comparison import findings_by_name
from eaglekit.trace.format import read_trace
from eaglekit.version import versions


def _joined(converted: Report, measured: Report) -> Report:
    """The output repeats its source's guesses, losses and look of noise."""
    repeated = (Code.VALUE_ASSUMED, Code.LOSSY, Code.UNTRAINED)
    new_findings = [each for each in measured.findings if each.severity == "error" or each.code not in repeated]
    return replace(
        measured,
        command="run",
        drafter=converted.drafter,
        target=converted.target,
        conversion=converted.conversion,
        engines=converted.engines,
        findings=(*converted.findings, *new_findings),
        notes=converted.notes,
    )


def _published(report: Report, plan: Plan, job: Job, staged: StagedOutput, output: Path) -> Report:
    """A GGUF drafter that is one file has no place for a card."""
    if staged.drafter.path.is_dir():
        staged, findings = add_card_and_report(report, plan, job, staged)
        report = report.with_findings(findings)
    report = put_in_place(report, staged, overwrite=job.overwrite, renews=True)
    return replace(report, next_steps=(upload_step(job, output), *serving_steps(report.engines)))


def _gate_as_given(job: Job, draft: str, target: str, progress: Progress) -> Report:
    """Nothing is written, so the files that were given are the ones to be served."""
    names = job.convert.engines
    engines = choose_engines(names, both_runners=True) if names and not job.as_trained else engine_choice((), job)
    report = validate_alone(target, draft, options=job, progress=progress, trace=job.trace, engines=engines)
    if ignored := listing(changed_values(replace(job.convert, engines=()))):
        report = report.with_findings([unused(f"The recipe has no output, so these are not used: {ignored}.")])
    return replace(report, next_steps=after_failure(report, Given(draft, target, job, job.trace), names) or None)


def _with_k(job: Job, draft: str, target: str) -> Job:
    """The conversion writes launch commands, which must have the k that is then measured."""
    if job.decoding.k:
        return job
    baseline = read_baseline_of(job.gates)
    decoding = with_default_k(
        job.decoding,
        [open_drafter(draft, job.overrides, open_target(target, job.serving.hf_overrides))[0].drafter],
        of_baseline=baseline.k if baseline else None,
        recorded=read_trace(job.trace).max_k if job.trace else None,
    )
    return replace(job, decoding=decoding)


def _release(job: Job, draft: str, target: str, output: Path, progress: Progress) -> Report:
    job = _with_k(job, draft, target)
    with staged_conversion(
        draft,
        output,
        target,
        options=job,
        overwrite=job.overwrite,
        publication=Publication(base_model_of(job) or public_name(target), job.publish.base_model),
    ) as converted:
        staged, plan = converted.staged, converted.plan
        if not staged or not plan:
            return converted.report
        # Every chosen engine reads the output as the drafter that it states, so one measurement serves them all.
        measured = validate_alone(
            staged.overlay.path if staged.overlay and not job.trace else target,
            staged.drafter.path,
            options=replace(job, overrides=Overrides(embedding="own" if job.overrides.embedding == "own" else None)),
            progress=progress,
            trace=job.trace,
            engines=AS_TRAINED if plan.readings else engine_choice((), job),
        )
        report = _joined(converted.report, measured)
        if not (report.passed and report.acceptance):
            steps = after_low_acceptance(report, Given(draft, target, job, job.trace))
            return replace(report, engines=None, next_steps=steps)
        return _published(report, plan, job, staged, output)


def _run_job(job: Job, progress: Progress) -> Report:
    if not job.draft:
        raise EaglekitError(Code.BAD_OPTION, "The recipe names no draft.", "Add one, or give it after the recipe.")
    draft, target = job.draft, job.target or os.fspath(default_target([job.draft], job))
    job = replace(job, target=target)
    if job.output:
        report = _release(job, draft, target, job.output, progress)
    else:
        report = _gate_as_given(job, draft, target, progress)
    unpinned = [f"{name} is not pinned to a commit." for name in job.unpinned()]
    return replace(report, notes=(*report.notes, *unpinned))


def _with_models(jobs: list[Job], draft: ModelName | None, target: ModelName | None) -> list[Job]:
    if draft is not None:
        require(len(jobs) == 1, "A fleet names its own drafters, so it takes none beside the recipe.")
        jobs = [replace(job, draft=os.fspath(draft)) for job in jobs]
    if target is not None:
        jobs = [replace(job, target=os.fspath(target)) for job in jobs]
    return jobs


def run(
    recipe: str | os.PathLike[str],
    *,
    draft: ModelName | None = None,
    target: ModelName | None = None,
    trust_remote_code: bool = False,
    samples: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Report:
    """Run a recipe. A fleet gives one child report for each drafter, and one failure does not stop the others.

    `draft` and `target` take the place of the recipe's. An earlier output is replaced only by one that passes."""
    path = Path(recipe)
    jobs = _with_models(read_recipe(path), draft, target)
    refuse_conflicts(recipe_access(path, jobs))
    reports = []
    for job in jobs:
        runtime = replace(job.runtime, trust_remote_code=trust_remote_code)
        job = replace(job, runtime=runtime, samples=samples or job.samples, overwrite=overwrite or job.overwrite)
        try:
            with explained_failures():
                report = _run_job(job, progress)
        except EaglekitError as error:
            report = Report(command="run", findings=(error.finding,), versions=versions())
        reports.append(replace(report, command="run", name=job.name or job.draft or path.stem))
    if len(reports) == 1:
        return reports[0]
    findings = findings_by_name(reports)
    return Report(command="run", name=str(path), findings=findings, reports=tuple(reports), versions=versions())
