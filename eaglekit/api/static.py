"""The commands that read only configs and headers: inspect, check and explain."""

from collections.abc import Sequence

from eaglekit.conversion.advice import Adviser
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.reading import Deployment
from eaglekit.files.source import ModelName
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.layouts.read import Trained
from eaglekit.recipe.options import Overrides, Serving
from eaglekit.report.launch import launch_as_given
from eaglekit.report.record import Report
from eaglekit.report.summaries import drafter_summary, engine_verdicts, target_summary
from eaglekit.rules.catalogue import Rule, find_rules
from eaglekit.rules.drafter import open_drafter, unrepaired
from eaglekit.rules.verdicts import is_any_fine, judge_for_check
from eaglekit.spec.target import Target, open_target
from eaglekit.version import versions


def inspect(draft: ModelName, *, overrides: Overrides = Overrides()) -> Report:
    """Say what a checkpoint is, and where each value came from."""
    trained, findings = open_drafter(draft, overrides, None)
    summary = drafter_summary(trained, draft)
    return Report(command="inspect", name=summary.name, findings=tuple(findings), drafter=summary, versions=versions())


def _open_either(name: ModelName, overrides: Overrides, target: Target) -> tuple[Trained, list[Finding]]:
    """Beside a source, the overrides describe that. Its layout also settles the doubt of files that two layouts fit."""
    try:
        return open_drafter(name, Overrides(), target)
    except EaglekitError as error:
        if error.finding.code is not Code.AMBIGUOUS_LAYOUT or not overrides.layout:
            raise
        return open_drafter(name, Overrides(layout=overrides.layout), target)


def _source_findings(source: ModelName, overrides: Overrides, made: Trained, target: Target) -> list[Finding]:
    from eaglekit.conversion.comparison import compare_with_source

    original, findings = open_drafter(source, overrides, target)
    if faults := unrepaired(findings):
        raise EaglekitError(
            Code.BAD_FILE, f"The source {source} cannot be compared: {faults[0].message}", faults[0].fix
        )
    differences = compare_with_source(original, made, target)
    return differences or [Finding(Code.SOURCE_DIFFERS, f"It computes what {source} does.", "info")]


def check(
    draft: ModelName,
    target: ModelName,
    *,
    engines: Sequence[str] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    source: ModelName | None = None,
) -> Report:
    """Compare the drafter as trained with each engine's reading. Without `engines`, every one is shown, and the
    report fails only if none is fine.

    `source` is the drafter that this one was made from. The two are compared, and `overrides` then describe it."""
    selection = select_releases([engines] if isinstance(engines, str) else engines)
    opened = open_target(target, serving.hf_overrides)
    trained, general = (_open_either if source else open_drafter)(draft, overrides, opened)
    deployment = Deployment(trained.drafter, opened, serving)
    judgement = judge_for_check(trained.checkpoint, deployment, chosen=selection.releases, general=general)
    findings = [*selection.findings, *Adviser(trained, opened, serving, general).advised(judgement.findings)]

    notes = []
    if source and unrepaired(general):
        notes.append("It is not compared with its source until its own errors are mended.")
    elif source:
        findings += _source_findings(source, overrides, trained, opened)
    if not selection.releases and not is_any_fine(judgement.readings):
        notes.append("No engine reads these files correctly as they are.")
    return Report(
        command="check",
        name=str(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=engine_verdicts(judgement.readings, deployment, launch_as_given(opened, trained, draft)),
        notes=tuple(notes),
        versions=versions(),
    )


def explain(code: str = "") -> list[Rule]:
    """The rule with this code or name; for a prefix such as EK4, every rule under it."""
    return find_rules(code)
