"""The run command: convert, check, validate and gate, and put the output in place only if all pass."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from eaglekit.api.conversion import Request, staged_conversion
from eaglekit.api.failures import explained_failures
from eaglekit.api.jobs import recipe_access
from eaglekit.api.summaries import tagged, versions
from eaglekit.api.validation import validate_alone
from eaglekit.findings import Code, EaglekitError
from eaglekit.outputs.access import refuse_conflicts
from eaglekit.progress import Progress, silent
from eaglekit.recipe.file import Job, read_recipe
from eaglekit.report.record import Report


def _unpinned(job: Job) -> list[str]:
    remote = [name for name in (job.draft, job.target) if name and not os.path.exists(name)]
    return [f"{name} is not pinned to a commit." for name in remote if not re.search("@[0-9a-f]{40}$", name)]


def _run_job(job: Job, progress: Progress) -> Report:
    if not job.draft or not job.target:
        raise EaglekitError(Code.BAD_OPTION, "The recipe needs both a draft and a target.", "See docs/recipes.md.")
    with tempfile.TemporaryDirectory() as scratch:
        out = job.output or Path(scratch, "drafter")
        request = Request(
            job.draft, out, job.target, job.convert, job.overrides, job.serving, True, k=job.decoding.depth
        )
        with staged_conversion(request) as converted:
            if not converted.draft or not converted.commit:
                return converted.report
            # Every chosen engine reads the output as the drafter that it states, so one measurement serves them all.
            measured = validate_alone(
                job.target if job.trace else converted.target or job.target,
                converted.draft,
                trace=job.trace,
                served=bool(converted.report.engines),
                serving=job.serving,
                prompts=job.prompts,
                decoding=job.decoding,
                runtime=job.runtime,
                gates=job.gates,
                progress=progress,
            )
            report = converted.commit() if measured.passed and job.output else converted.report
    engines = report.engines if measured.passed and job.output else None
    parts = {"drafter": report.drafter, "target": report.target, "conversion": report.conversion, "engines": engines}
    # The output repeats its source's guesses.
    findings = (*report.findings, *(f for f in measured.findings if f.code is not Code.VALUE_ASSUMED))
    return replace(measured, **parts, findings=findings, notes=(*report.notes, *_unpinned(job)))  # type: ignore[arg-type]


def run(recipe: str | os.PathLike[str], *, trust_remote_code: bool = False, progress: Progress = silent) -> Report:
    """Run a recipe. A fleet gives one child report for each drafter, and one failure does not stop the others.
    An earlier output of eaglekit is replaced only by one that passes."""
    path = Path(recipe)
    jobs = read_recipe(path)
    refuse_conflicts(recipe_access(path, jobs))
    reports = []
    for job in jobs:
        try:
            with explained_failures():
                trusted = replace(job, runtime=replace(job.runtime, trust_remote_code=trust_remote_code))
                report = _run_job(trusted, progress)
        except EaglekitError as error:
            report = Report(command="run", findings=(error.finding,), versions=versions())
        reports.append(replace(report, command="run", name=job.name or job.draft or path.stem))
    if len(reports) == 1:
        return reports[0]
    findings = tuple(finding for report in reports for finding in tagged(report.findings, report.name or ""))
    return Report(command="run", name=str(path), findings=findings, reports=tuple(reports), versions=versions())
