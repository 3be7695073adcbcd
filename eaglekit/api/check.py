"""The commands that read only configs and headers: inspect, check and explain."""

from collections.abc import Sequence
from dataclasses import replace

from eaglekit.api.default_target import default_target
from eaglekit.api.heads import check_packaging
from eaglekit.conversion.advice import Adviser
from eaglekit.drafters.checks.drafter import open_drafter, unrepaired
from eaglekit.drafters.dflash.checks import check_k, with_default_k
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.mtp.head import find_head
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.judge import Judgement, judge_for_check
from eaglekit.engines.launch import launch_as_given
from eaglekit.engines.reading import Deployment
from eaglekit.findings import Code, EaglekitError, Finding, failures
from eaglekit.io.source import ModelName
from eaglekit.options import Decoding, Options, Overrides, Serving
from eaglekit.report.next_steps import Given, after_check
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import drafter_summary, engine_verdicts, target_summary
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


def check(
    draft: ModelName,
    target: ModelName | None,
    *,
    engines: Sequence[str] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    source: ModelName | None = None,
    k: int | None = None,
) -> Report:
    """Compare the drafter as trained with each engine's reading. Without `engines`, every one is shown, and the
    newest vLLM or SGLang must be fine; for a GGUF, llama.cpp.

    A `target` of None is the one that the drafter names. `source` is the drafter that this one was made from.
    The two are compared, and `overrides` then describe it. `k` is the number of drafts in a round that it is to be
    served with; by default a block drafter's own, or 3."""
    engines = [engines] if isinstance(engines, str) else engines
    selection = select_releases(engines)
    given = Given(
        draft, target, Options(overrides=Overrides() if source else overrides, serving=serving, decoding=Decoding(k=k))
    )
    if target is None:
        target = default_target([draft], Options(overrides=overrides))
    if find_head(draft):
        return check_packaging(target, engines, Decoding(k=k).depth, serving)
    opened = open_target(target, serving.hf_overrides)
    trained, general = (_open_either if source else open_drafter)(draft, overrides, opened)
    k = with_default_k(Decoding(k=k), [trained.drafter]).depth
    general += check_k(trained.drafter, k)
    launch = launch_as_given(opened, trained, draft, k=k)
    deployment = Deployment(trained.drafter, opened, serving)
    judgement = judge_for_check(trained.checkpoint, deployment, named=selection, general=general)
    findings = Adviser(trained, opened, serving, general).advised(judgement.findings)

    notes = []
    if source and unrepaired(general):
        notes.append("It is not compared with its source until its own errors are mended.")
    elif source:
        findings += _source_findings(source, overrides, trained, deployment=deployment, judgement=judgement)
    if not selection.releases and all(reading.verdict.fails for reading in judgement.readings):
        notes.append("No engine reads these files correctly as they are.")
    report = Report(
        command="check",
        name=str(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=engine_verdicts(judgement.readings, deployment, launch),
        notes=tuple(notes),
        versions=versions(),
    )
    return replace(report, next_steps=after_check(report, given, engines) or None)
