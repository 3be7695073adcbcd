"""The run command: convert, check, validate and gate, and put the output in place only if all pass."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from eaglekit.api.conversion import staged_conversion
from eaglekit.api.default_target import default_target
from eaglekit.api.failures import explained_failures
from eaglekit.api.measuring import validate_alone
from eaglekit.api.placing import put_in_place
from eaglekit.api.publishing import add_card_and_report, base_model_of, upload_step
from eaglekit.conversion.plan import Plan
from eaglekit.files.public_names import public_name
from eaglekit.files.source import ModelName
from eaglekit.findings import Code, EaglekitError
from eaglekit.outputs.access import refuse_conflicts
from eaglekit.outputs.jobs import recipe_access
from eaglekit.outputs.staging import StagedOutput
from eaglekit.progress import Progress, silent
from eaglekit.recipe.file import Job, read_recipe
from eaglekit.recipe.options import Overrides, Prompts, require
from eaglekit.report.next_steps import Given, after_low_acceptance, serving_steps
from eaglekit.report.record import Report
from eaglekit.report.several import findings_by_name
from eaglekit.version import versions


def _joined(converted: Report, measured: Report) -> Report:
    # The output repeats its source's guesses.
    new_findings = [finding for finding in measured.findings if finding.code is not Code.VALUE_ASSUMED]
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
    report = put_in_place(report, staged, overwrite=True)
    return replace(report, next_steps=(upload_step(job, output), *serving_steps(report.engines)))


def _run_job(job: Job, scratch: Path, progress: Progress) -> Report:
    if not job.draft:
        raise EaglekitError(Code.BAD_OPTION, "The recipe names no draft.", "Add one, or give it after the recipe.")
    draft, target = job.draft, job.target or os.fspath(default_target([job.draft], job))
    job = replace(job, target=target)
    with staged_conversion(
        draft,
        job.output or scratch / "drafter",
        target,
        options=replace(job, prompts=Prompts()),
        overwrite=True,
        published_target=base_model_of(job) or public_name(target),
    ) as converted:
        staged, plan = converted.staged, converted.plan
        if not staged or not plan:
            return converted.report
        # Every chosen engine reads the output as the drafter that it states, so one measurement serves them all.
        measured = validate_alone(
            staged.overlay.path if staged.overlay and not job.trace else target,
            staged.drafter.path,
            options=replace(job, overrides=Overrides()),
            progress=progress,
            trace=job.trace,
            is_served=bool(converted.report.engines),
        )
        report = _joined(converted.report, measured)
        if report.passed and job.output:
            report = _published(report, plan, job, staged, job.output)
        else:
            steps = after_low_acceptance(report, Given(draft, target, job, job.trace))
            report = replace(report, engines=None, next_steps=steps)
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
        try:
            with explained_failures(), tempfile.TemporaryDirectory() as scratch:
                report = _run_job(replace(job, runtime=runtime), Path(scratch), progress)
        except EaglekitError as error:
            report = Report(command="run", findings=(error.finding,), versions=versions())
        reports.append(replace(report, command="run", name=job.name or job.draft or path.stem))
    if len(reports) == 1:
        return reports[0]
    findings = findings_by_name(reports)
    return Report(command="run", name=str(path), findings=findings, reports=tuple(reports), versions=versions())
