"""The run command: convert, check, validate and gate, and put the output in place only if all pass."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from eaglekit.api.conversion import put_in_place, staged_conversion
from eaglekit.api.failures import explained_failures
from eaglekit.api.validation import validate_alone
from eaglekit.findings import Code, EaglekitError
from eaglekit.outputs.access import refuse_conflicts
from eaglekit.outputs.jobs import recipe_access
from eaglekit.progress import Progress, silent
from eaglekit.recipe.file import Job, read_recipe
from eaglekit.recipe.options import Overrides, Prompts
from eaglekit.report.record import Report
from eaglekit.report.several import findings_by_name
from eaglekit.version import versions


def _joined(converted: Report, measured: Report, job: Job) -> Report:
    is_written = converted.conversion is not None and converted.conversion.written
    # The output repeats its source's guesses.
    new_findings = [finding for finding in measured.findings if finding.code is not Code.VALUE_ASSUMED]
    unpinned = [f"{name} is not pinned to a commit." for name in job.unpinned()]
    return replace(
        measured,
        drafter=converted.drafter,
        target=converted.target,
        conversion=converted.conversion,
        engines=converted.engines if is_written else None,
        findings=(*converted.findings, *new_findings),
        notes=(*converted.notes, *unpinned),
    )


def _run_job(job: Job, scratch: Path, progress: Progress) -> Report:
    if not job.draft or not job.target:
        raise EaglekitError(Code.BAD_OPTION, "The recipe needs both a draft and a target.", "See docs/recipes.md.")
    out = job.output or scratch / "drafter"
    converting = replace(job, prompts=Prompts())
    with staged_conversion(job.draft, out, job.target, options=converting, overwrite=True) as converted:
        report, staged = converted.report, converted.staged
        if not staged:
            return report
        # Every chosen engine reads the output as the drafter that it states, so one measurement serves them all.
        measured = validate_alone(
            staged.overlay.path if staged.overlay and not job.trace else job.target,
            staged.drafter.path,
            options=replace(job, overrides=Overrides()),
            progress=progress,
            trace=job.trace,
            is_served=bool(report.engines),
        )
        if measured.passed and job.output:
            report = put_in_place(report, staged, overwrite=True)
    return _joined(report, measured, job)


def run(recipe: str | os.PathLike[str], *, trust_remote_code: bool = False, progress: Progress = silent) -> Report:
    """Run a recipe. A fleet gives one child report for each drafter, and one failure does not stop the others.

    An earlier output of eaglekit is replaced only by one that passes."""
    path = Path(recipe)
    jobs = read_recipe(path)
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
