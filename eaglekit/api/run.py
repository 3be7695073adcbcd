"""The run command: convert, check, validate and gate, and put the output in place only if all pass."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from eaglekit.api.convert import permit_conversion, refuse_assistant, staged_conversion
from eaglekit.api.convert_head import convert_head
from eaglekit.api.isolation import isolated
from eaglekit.api.validate import as_trained_notes, engines_asked
from eaglekit.conversion.builder import Publication
from eaglekit.conversion.plan import Plan, conversion_engines
from eaglekit.conversion.staging import StagedOutput
from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.mtp.head import Head, find_head
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.catalogue import DEFAULT_ENGINE
from eaglekit.engines.deployment import AS_TRAINED, EngineChoice, choose_engines, resolve_deployment
from eaglekit.engines.model_refs import ModelRef
from eaglekit.findings import Code, EaglekitError, Finding, errors, explained_failures, listing
from eaglekit.io.access import refuse_conflicts
from eaglekit.io.formats.training_run import FoundDrafter
from eaglekit.io.privacy import public_name
from eaglekit.io.source import ModelName
from eaglekit.measure.candidates import as_run_by, check_candidate, drafters_of, open_drafters
from eaglekit.measure.gates.baseline import Baseline
from eaglekit.measure.metrics import length_of
from eaglekit.measure.validation import Result, Validation, read_baseline_of, validate_alone
from eaglekit.options import Overrides, changed_values, require, unused
from eaglekit.progress import Progress, silent
from eaglekit.recipe import Job, read_recipe, recipe_access
from eaglekit.recording.origin import Origin, open_origin, share_prompts
from eaglekit.recording.source import TraceSource
from eaglekit.report.next_steps import Invocation, after_failure, after_low_acceptance, options_for, serving_steps
from eaglekit.report.publishing import add_card_and_report, base_model_of, upload_step
from eaglekit.report.record import NextStep, Report, Sections
from eaglekit.report.sections.conversion import conversion_summary, plan_verdicts
from eaglekit.report.sections.fleet import findings_by_name
from eaglekit.report.sections.inputs import drafter_summary, target_summary
from eaglekit.report.sections.validation import result_sections, result_verdicts
from eaglekit.version import versions

_REPEATED = (Code.VALUE_ASSUMED, Code.LOSSY, Code.UNTRAINED)  # an output repeats these warnings on its source


def _report(
    job: Job,
    findings: Sequence[Finding],
    sections: Sections,
    next_steps: tuple[NextStep, ...] = (),
    notes: Sequence[str] = (),
) -> Report:
    unpinned = [f"{name} is not pinned to a commit." for name in job.unpinned()]
    return Report(
        command="run",
        name=job.name,
        findings=tuple(findings),
        next_steps=next_steps or None,
        notes=(*notes, *unpinned),
        **sections,
    )


def _measure_as_given(
    job: Job, draft: ModelName, target: str, engines: EngineChoice, progress: Progress, *, is_to_be_served: bool = False
) -> Result:
    """Engines run an MTP head by different maths, so each one's are measured, and the worst result stands."""
    baseline, origin = read_baseline_of(job.gates), open_origin(target, job.trace, job)
    (opened,) = open_drafters([FoundDrafter(draft)], job, origin.target, download=True)
    deployment = resolve_deployment(
        job,
        origin.target,
        drafters_of([opened]),
        engines=engines,
        trace=origin.trace,
        baseline=baseline.inherited if baseline else None,
    )
    source = origin.source(deployment, job, progress)
    candidates = [check_candidate(replace(opened, is_to_be_served=is_to_be_served), deployment, source)]
    if opened.head and candidates[0].spec:
        others = [as_run_by(release, candidates[0], source) for release in engines.measured]
        candidates += [each for each in others if each.head != candidates[0].head]
    must_pay = is_to_be_served and job.gates.min_speedup is None
    results = Validation(source=source, progress=progress, baseline=baseline, must_pay=must_pay).run(candidates)
    return min(results, key=lambda result: (not errors(result.findings), length_of(result.acceptance) or 0))


def _gate_as_given(job: Job, draft: str, target: str, progress: Progress) -> Report:
    """Nothing is written, so the files that were given are the ones to be served."""
    names = job.convert.engines
    engines = choose_engines(names) if names and not job.as_trained else engines_asked((), job)
    result = _measure_as_given(job, draft, target, engines, progress)
    trained, deployment = result.candidate.trained, result.candidate.deployment
    findings = list(result.findings)
    if ignored := listing(changed_values(replace(job.convert, engines=()))):
        findings.append(unused(f"The recipe has no output, so these are not used: {ignored}."))
    steps: tuple[NextStep, ...] = ()
    if trained:
        given = Invocation(draft, target, options_for(deployment, trained.drafter, result.as_limited(job)), job.trace)
        steps = after_failure(findings, given, names)
    return _report(job, findings, result_sections(result), steps, as_trained_notes(job))


def _measure_output(
    job: Job,
    plan: Plan,
    staged: StagedOutput,
    origin: Origin,
    given: TraceSource,
    baseline: Baseline | None,
    progress: Progress,
) -> Result:
    """Every chosen engine reads the output as the drafter that it states, so one measurement serves them all."""
    if staged.overlay and not origin.file:
        origin = Origin(open_target(staged.overlay.path, plan.deployment.settings.hf_overrides))
    engines = AS_TRAINED if plan.readings else engines_asked((), job)
    if casting := [reading.release.name for reading in plan.readings if reading.dtype == "float16"]:
        engines = choose_engines(casting[:1])
    deployment = replace(plan.deployment, target=origin.target, engines=engines)
    options = replace(job, overrides=Overrides(embedding="own" if job.overrides.embedding == "own" else None))
    source = origin.source(deployment, options, progress)
    share_prompts(given, source)
    must_pay = job.gates.min_speedup is None
    return validate_alone(staged.drafter.path, source, deployment, progress, baseline, must_pay=must_pay)


def _slowdown(result: Result, job: Job) -> list[Finding]:
    """A floor of the recipe's own takes the place of this one."""
    if result.pays is not False or job.gates.min_speedup is not None:
        return []
    return [
        Finding(Code.SLOWER, "The drafter would slow its server down, at every load and k, so it is not published.")
    ]


def _release(job: Job, draft: str, target: str, output: Path, progress: Progress) -> Report:
    permit_conversion(draft, output, target, job, overwrite=job.overwrite, renews=True, dry_run=False)
    baseline, origin = read_baseline_of(job.gates), open_origin(target, job.trace, job)
    # A trace holds too little of its target to convert for.
    opened = open_target(target, origin.trace.identity.settings.hf_overrides) if origin.trace else origin.target
    trained, general = open_drafter(draft, job.overrides, opened, download=True)
    engines = conversion_engines(job.convert)
    deployment = resolve_deployment(
        job,
        opened,
        [trained.drafter],
        engines=engines,
        trace=origin.trace,
        baseline=baseline.inherited if baseline else None,
    )
    source = origin.source(deployment, job, progress)
    deployment = replace(deployment, samplings=source.samplings).drafting(trained.drafter.method.name)
    publication = Publication(base_model_of(job) or public_name(target), job.publish.base_model)
    sections = Sections(drafter=drafter_summary(trained, draft), target=target_summary(opened))
    # The output is measured next, so the doubts that this settles do not stop it.
    with staged_conversion(trained, once_measured(general), deployment, output, job, publication) as converted:
        plan, staged, findings = converted.plan, converted.staged, converted.findings
        if plan:
            sections["engines"] = plan_verdicts(plan, output) or None
            sections["conversion"] = conversion_summary(plan, output, written=False)
        if not plan or not staged:
            return _report(job, findings, sections | Sections(versions=versions()), notes=converted.notes)

        result = _measure_output(job, plan, staged, origin, source, baseline, progress)
        findings += [each for each in result.findings if each.severity == "error" or each.code not in _REPEATED]
        findings += [] if errors(findings) else _slowdown(result, job)
        sections = result_sections(result) | sections
        if errors(findings) or not result.acceptance:
            given = Invocation(
                draft, target, options_for(deployment, trained.drafter, result.as_limited(job)), job.trace
            )
            sections["engines"] = None
            return _report(job, findings, sections, after_low_acceptance(findings, given), converted.notes)

        best = result.launch or deployment
        plan = replace(plan, deployment=replace(plan.deployment, k=best.k, schedule=best.schedule))
        sections["engines"] = plan_verdicts(plan, output) or None
        if staged.drafter.path.is_dir():  # a GGUF drafter that is one file has no place for a card
            staged, of_card = add_card_and_report(result, findings, plan, job, staged)
            findings += of_card
        notes = converted.notes + staged.put_in_place(overwrite=job.overwrite, renews=True)
    sections["conversion"] = conversion_summary(plan, output, written=True)
    return _report(job, findings, sections, (upload_step(job, output), *serving_steps(sections["engines"])), notes)


def _release_head(job: Job, head: Head, target: str, output: Path, progress: Progress) -> Report:
    """The output is an overlay of the target, whose card is its makers'."""
    measured = Sections()

    def gate(files: ModelName, model: ModelRef) -> list[Finding]:
        engines = choose_engines(job.convert.engines or [DEFAULT_ENGINE])
        result = _measure_as_given(job, files, target, engines, progress, is_to_be_served=True)
        measured.update(result_sections(result))
        measured["engines"] = result_verdicts(result, model)
        measured["drafter"] = measured["drafter"] and replace(measured["drafter"], name=model.name)
        return result.findings + ([] if errors(result.findings) else _slowdown(result, job))

    converted = convert_head(head, output, target, job, overwrite=job.overwrite, dry_run=False, gate=gate)
    sections = Sections(drafter=converted.drafter, target=converted.target, versions=converted.versions) | measured
    sections["conversion"] = converted.conversion
    sections["engines"] = sections.get("engines") if converted.passed else None
    findings = list(dict.fromkeys(converted.findings))
    return _report(job, findings, sections, serving_steps(sections["engines"]), converted.notes)


def _run_job(job: Job, progress: Progress) -> Report:
    if not job.draft:
        raise EaglekitError(Code.BAD_OPTION, "The recipe names no draft.", "Add one, or give it after the recipe.")
    draft, target = job.draft, job.target or os.fspath(default_target([job.draft], job))
    job = replace(job, target=target)
    if job.output and (head := find_head(draft)):
        return _release_head(job, head, target, job.output, progress)
    if job.output:
        refuse_assistant(draft)
        return _release(job, draft, target, job.output, progress)
    return _gate_as_given(job, draft, target, progress)


def with_models(jobs: list[Job], draft: ModelName | None, target: ModelName | None) -> list[Job]:
    if draft is not None:
        require(len(jobs) == 1, "A fleet names its own drafters, so it takes none beside the recipe.")
        jobs = [replace(job, draft=os.fspath(draft)) for job in jobs]
    if target is not None:
        jobs = [replace(job, target=os.fspath(target)) for job in jobs]
    return jobs


@isolated()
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
    jobs = with_models(read_recipe(path), draft, target)
    return run_jobs(
        path, jobs, trust_remote_code=trust_remote_code, samples=samples, overwrite=overwrite, progress=progress
    )


def run_jobs(
    path: Path, jobs: list[Job], *, trust_remote_code: bool, samples: bool, overwrite: bool, progress: Progress
) -> Report:
    """Those of the recipe at `path`."""
    refuse_conflicts(recipe_access(path, jobs))
    reports = []
    for job in jobs:
        job = replace(
            job,
            name=job.name or job.draft or path.stem,
            runtime=replace(job.runtime, trust_remote_code=trust_remote_code),
            samples=samples or job.samples,
            overwrite=overwrite or job.overwrite,
        )
        try:
            with explained_failures():
                reports.append(_run_job(job, progress))
        except EaglekitError as error:
            reports.append(Report(command="run", name=job.name, findings=(error.finding,), versions=versions()))
    if len(reports) == 1:
        return reports[0]
    findings = findings_by_name(reports)
    return Report(command="run", name=str(path), findings=findings, reports=tuple(reports), versions=versions())
