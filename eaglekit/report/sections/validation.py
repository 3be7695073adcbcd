"""The report of one measured drafter, and of several things that are compared prompt by prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from eaglekit.engines.model_refs import ModelRef, launch_as_given, target_ref
from eaglekit.findings import Finding, as_warning, errors
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.gates.baseline import compare_paired
from eaglekit.measure.validation import Result
from eaglekit.report.record import (
    Compared,
    Comparison,
    DrafterSummary,
    EngineVerdict,
    NextStep,
    Report,
    Sections,
    Standing,
)
from eaglekit.report.sections.fleet import said_of
from eaglekit.report.sections.inputs import (
    alternative_summary,
    alternative_verdicts,
    drafter_summary,
    engine_verdicts,
    head_summary,
    head_verdicts,
    target_summary,
)


def result_verdicts(result: Result, model: ModelRef | None = None) -> tuple[EngineVerdict, ...]:
    """With launch commands at the best k. `model` names the files with an MTP head, if they are not the target's."""
    candidate = result.candidate
    trained, readings = candidate.trained, candidate.judgement.readings
    deployment = result.launch or candidate.deployment
    if candidate.alternative:
        return alternative_verdicts(readings, candidate.alternative, deployment)
    if candidate.head:
        model = model or target_ref(deployment.target)
        return head_verdicts(readings, candidate.head.served, candidate.deployment, model, result.launch)
    if not trained:
        return ()
    launch = launch_as_given(deployment.target, trained, candidate.saved.name)
    return engine_verdicts(readings, trained.drafter, deployment, launch)


def candidate_summary(candidate: Candidate) -> DrafterSummary | None:
    if candidate.alternative:
        return alternative_summary(candidate.alternative)
    if candidate.head:
        return head_summary(candidate.head.named, candidate.head.maths, candidate.deployment.release)
    return drafter_summary(candidate.trained, candidate.saved.name) if candidate.trained else None


def result_sections(result: Result) -> Sections:
    candidate = result.candidate
    return Sections(
        drafter=candidate_summary(candidate),
        target=target_summary(candidate.deployment.target),
        engines=result_verdicts(result) or None,
        acceptance=result.acceptance,
        estimate=result.estimate,
        ngram=result.ngram,
        live=result.live,
        stopping=result.stopping,
        baseline=result.baseline,
        server=result.server,
        trace=result.trace,
        answers=result.answers,
        samples=result.samples,
        settings=result.settings,
        fingerprints=result.fingerprints | candidate.fingerprints,
        versions=result.versions,
    )


def result_report(
    name: str,
    result: Result,
    *,
    notes: tuple[str, ...],
    next_steps: tuple[NextStep, ...] = (),
    standing: Standing | None = None,
) -> Report:
    return Report(
        command="validate",
        name=name,
        step=result.candidate.saved.step,
        findings=tuple(result.findings),
        standing=standing,
        next_steps=next_steps or None,
        notes=notes,
        **result_sections(result),
    )


def _said_once(reports: Sequence[Report]) -> Iterator[Finding]:
    names: dict[Finding, list[str | None]] = {}
    for report in reports:
        for finding in report.findings:
            names.setdefault(finding, []).append(report.name)
    for finding, those in names.items():
        yield finding if len(those) == len(reports) else said_of(those, finding)


def _of_training_run(reports: Sequence[Report], best: Report) -> Iterator[Finding]:
    """Early checkpoints are expected to miss the gates, and the newest may be half written."""
    yield from best.findings
    for report in reports:
        if not report.acceptance:
            yield from (as_warning(said_of([report.name], each)) for each in errors(report.findings)[:1])


def _standing(result: Result, reference: Result, *, by_speed: bool) -> Standing | None:
    """A speed has the uncertainty of the tokens for each pass that it rests on."""
    if not result.acceptance or not reference.acceptance:
        return None
    paired = compare_paired(reference.acceptance, result.acceptance)
    relative_speed = result.merit / reference.merit if by_speed else None
    standing = Standing("undecided", paired.change, paired.interval, paired.prompts, relative_speed)
    if result is reference:
        return replace(standing, outcome="reference", interval=None)
    if not paired.interval:
        return standing
    scale = relative_speed / (1 + paired.change) if relative_speed else 1
    low, high = ((1 + change) * scale for change in paired.interval)
    if low <= 1 <= high:
        return replace(standing, outcome="tied")
    return replace(standing, outcome="better" if low > 1 else "worse")


def _is_by_speed(results: Sequence[Result], of: Compared) -> bool:
    """Where every step costs the same, the longer is the faster."""
    costs = {result.candidate.spec.cost for result in results if result.candidate.spec}
    return of == "trees" or (of == "drafters" and len(costs) > 1)


def _merit(result: Result, *, by_speed: bool) -> float:
    if not result.acceptance:
        return 0
    return result.merit if by_speed else result.acceptance.tokens_per_pass


def reference_of(results: Sequence[Result], of: Compared) -> Result:
    """The one that the others are held against."""
    return results[0] if of == "targets" else max(results, key=partial(_merit, by_speed=_is_by_speed(results, of)))


def comparison_report(
    name: str | None,
    named: Sequence[tuple[str, Result]],
    of: Compared,
    *,
    findings: Iterable[Finding],
    notes: tuple[str, ...],
    next_steps: tuple[NextStep, ...],
) -> Report:
    """The figures of the reference stand for the whole. `findings` are those that concern no one child."""
    results = [result for _, result in named]
    reference, by_speed = reference_of(results, of), _is_by_speed(results, of)
    if of in ("drafters", "trees"):
        named = sorted(named, key=lambda each: -_merit(each[1], by_speed=by_speed))
    children = [
        result_report(its_name, result, notes=notes, standing=_standing(result, reference, by_speed=by_speed))
        for its_name, result in named
    ]
    best = next((child for child in children if child.standing and child.standing.outcome == "reference"), None)
    tied = [str(child.name) for child in children if child.standing and child.standing.outcome == "tied"]
    of_children = _of_training_run(children, best) if best and of == "checkpoints" else _said_once(children)
    return Report(
        command="validate",
        name=name,
        findings=(*of_children, *findings),
        reports=tuple(children),
        comparison=Comparison(of, best.name if best else None, tuple(tied)),
        next_steps=next_steps or None,
        notes=notes,
        **result_sections(reference),
    )
