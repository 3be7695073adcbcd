"""What a recipe's jobs read and write."""

from collections.abc import Iterable
from pathlib import Path

from eaglekit.outputs.access import Access, Kind, drafter_kind, reading, writing
from eaglekit.recipe.file import Job


def job_inputs(job: Job) -> Access:
    files = (job.trace, job.gates.baseline, *job.overrides.files, *job.prompts.files)
    return reading(models=(job.draft, job.target), files=files)


def recipe_access(recipe: Path, jobs: Iterable[Job]) -> Access:
    access = reading(files=[recipe])
    for job in jobs:
        access += job_inputs(job)
        # A model that is absent now would be read from here, if another job wrote it.
        access += reading(models=[recipe.parent / name for name in (job.draft, job.target) if name], absent_too=True)
        if job.output:
            access += writing(job.output, drafter_kind(job.output), holds_reports=True)
        access += writing(job.convert.target_out, Kind.FOLDER)
    return access
