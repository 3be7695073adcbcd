"""The check command. It reads only configs, headers and a few rows."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from eaglekit.conversion.advice import Adviser
from eaglekit.drafters.alternatives import Alternative, find_alternative
from eaglekit.drafters.checks.drafter import open_drafter, unrepaired
from eaglekit.drafters.dflash.checks import check_k
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.mtp.head import find_head, open_head
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.engines.catalogue import Selection, select_releases
from eaglekit.engines.deployment import Deployment, EngineChoice, choose_engines, resolve_deployment
from eaglekit.engines.judge import Judgement, judge_alternative, judge_for_check, judge_head
from eaglekit.engines.model_refs import launch_as_given, target_ref
from eaglekit.findings import Code, EaglekitError, Finding, errors, explained_failures, failures
from eaglekit.io.source import ModelName
from eaglekit.options import Decoding, Options, Overrides, Serving, require
from eaglekit.report.formats.blocks import merged
from eaglekit.report.next_steps import Invocation, after_failure, serving_steps
from eaglekit.report.record import Report, Sections
from eaglekit.report.sections.fleet import findings_by_name
from eaglekit.report.sections.inputs import (
    alternative_summary,
    alternative_verdicts,
    drafter_summary,
    engine_verdicts,
    head_sections,
    head_verdicts,
    target_summary,
)
from eaglekit.report.sections.upgrades import built_alternative, built_head, upgrades
from eaglekit.version import versions


def _open_either(name: ModelName, overrides: Overrides, target: Target) -> tuple[Trained, list[Finding]]:
    """Beside a source, the overrides describe that. Its layout also settles the doubt of files that two layouts fit."""
    try:
        return open_drafter(name, Overrides(), target)
    except EaglekitError as error:
        if error.finding.code is not Code.AMBIGUOUS_LAYOUT or not overrides.layout:
            raise
        return open_drafter(name, Overrides(layout=overrides.layout), target)


def _source_findings(
    source: ModelName, overrides: Overrides, made: Trained, *, deployment: Deployment, judgement: Judgement
) -> list[Finding]:
    from eaglekit.conversion.comparison import compare_with_source, newly_misread

    original, findings = open_drafter(source, overrides, deployment.target)
    if faults := unrepaired(findings):
        raise EaglekitError(
            Code.BAD_FILE, f"The source {source} cannot be compared: {faults[0].message}", faults[0].fix
        )
    differences = compare_with_source(original, made, deployment.target)
    is_served = not failures(judgement.findings)
    differences += newly_misread(original, judgement.readings, deployment, "warning" if is_served else "error")
    return differences or [Finding(Code.SOURCE_DIFFERS, f"It computes what {source} does.", "info")]


def _check_head(target: ModelName, options: Options, engines: EngineChoice) -> Report:
    """Engines take an MTP head from the target's files, whichever copy of the model was named as the drafter."""
    head = open_head(target)
    deployment = resolve_deployment(options, head.model, [head], engines=engines, is_measured=False)
    judgement = judge_head(head, deployment)
    verdicts = head_verdicts(judgement.readings, head, deployment, target_ref(head.model))
    return Report(
        command="check",
        name=head.model.name,
        findings=tuple(judgement.findings),
        upgrades=upgrades(engines.named, judgement.readings, verdicts, partial(built_head, head, deployment.k)),
        next_steps=None if errors(judgement.findings) else serving_steps(verdicts),
        **head_sections(head) | Sections(engines=verdicts),
    )


def _check_alternative(alternative: Alternative, deployment: Deployment, given: Invocation) -> Report:
    judgement = judge_alternative(alternative, deployment)
    verdicts = alternative_verdicts(judgement.readings, alternative, deployment)
    built = partial(built_alternative, alternative, deployment)
    return Report(
        command="check",
        name=str(given.draft),
        findings=tuple(judgement.findings),
        drafter=alternative_summary(alternative),
        target=target_summary(deployment.target),
        engines=verdicts or None,
        upgrades=upgrades(deployment.engines.named, judgement.readings, verdicts, built),
        next_steps=None if errors(judgement.findings) else (given.measuring(), *serving_steps(verdicts)[:1]),
        versions=versions(),
    )


def _check_one(
    draft: ModelName,
    target: ModelName | None,
    *,
    opener: Callable[[ModelName], Target],
    engines: Sequence[str],
    options: Options,
    source: ModelName | None,
) -> Report:
    choice, overrides = choose_engines(engines), options.overrides
    options = replace(options, overrides=Overrides()) if source else options
    given = Invocation(draft, target, options)
    if target is None:
        target = default_target([draft], Options(overrides=overrides), opener=opener)
    opened = opener(target)
    if alternative := find_alternative(draft, options.decoding, opened):
        return _check_alternative(
            alternative, resolve_deployment(options, opened, engines=choice, is_measured=False), given
        )
    if find_head(draft):
        return _check_head(target, options, choice)
    trained, general = (_open_either if source else open_drafter)(draft, overrides, opened)
    deployment = resolve_deployment(options, opened, [trained.drafter], engines=choice, is_measured=False)
    general += check_k(trained.drafter, deployment.k)
    judgement = judge_for_check(trained, deployment, general)
    findings = Adviser(trained, deployment, general).advised(judgement.findings)
    notes = []
    if source and unrepaired(general):
        notes.append("It is not compared with its source until its own errors are mended.")
    elif source:
        findings += _source_findings(source, overrides, trained, deployment=deployment, judgement=judgement)
    if not engines and all(reading.verdict.fails for reading in judgement.readings):
        notes.append("No engine reads these files correctly as they are.")
    verdicts = engine_verdicts(judgement.readings, trained.drafter, deployment, launch_as_given(opened, trained, draft))
    if errors(findings):
        next_steps = after_failure(findings, given, engines)
    else:
        next_steps = (given.measuring(engines=engines), *serving_steps(verdicts)[:1])
    return Report(
        command="check",
        name=str(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=verdicts,
        upgrades=upgrades(choice.named, judgement.readings, verdicts),
        next_steps=next_steps or None,
        notes=tuple(notes),
        versions=versions(),
    )


def _fleet_report(drafts: Sequence[ModelName], check_one: Callable[[ModelName], Report], named: Selection) -> Report:
    """Its own findings are the drafters' errors. Their warnings, many for each release, stay in their own reports."""
    reports = []
    for draft in drafts:
        try:
            with explained_failures():
                reports.append(replace(check_one(draft), name=str(draft)))
        except EaglekitError as error:
            reports.append(
                Report(command="check", name=str(draft), findings=(error.finding,), upgrades=upgrades(named))
            )
    briefly = [replace(report, findings=tuple(merged(errors(report.findings)))) for report in reports]
    return Report(command="check", findings=findings_by_name(briefly), reports=tuple(reports), versions=versions())


def check(
    draft: ModelName | Sequence[ModelName],
    target: ModelName | None,
    *,
    engines: Sequence[str] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    source: ModelName | None = None,
    k: int | None = None,
) -> Report:
    """Compare the drafter as trained with each engine's reading. Without `engines`, every one is shown, and the
    newest vLLM or SGLang must be fine; for a GGUF, llama.cpp. With two releases of one engine, the report's `upgrades`
    say what changes from the older to the newer. Several drafters give one report, with a child for each.

    A `target` of None is the one that each drafter names. `source` is the drafter that this one was made from.
    The two are compared, and `overrides` then describe it. `k` is the number of drafts in a round that it is to be
    served with; by default a block drafter's own, or 3."""
    drafts = [draft] if isinstance(draft, str | os.PathLike) else list(dict.fromkeys(draft))
    require(drafts, "Give at least one drafter.")
    engines = [engines] if isinstance(engines, str) else engines
    named = select_releases(engines)
    options = Options(overrides=overrides, serving=serving, decoding=Decoding(k=k))
    opener: Callable[[Any], Target] = cache(partial(open_target, overrides=serving.hf_overrides))
    if target is not None:
        opener(target)  # what is wrong with it is no drafter's fault
    check_one = partial(_check_one, target=target, opener=opener, engines=engines, options=options, source=source)
    return check_one(drafts[0]) if len(drafts) == 1 else _fleet_report(drafts, check_one, named)
