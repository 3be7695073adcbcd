"""The commands that read only configs and headers: inspect, check and explain."""

from collections.abc import Sequence

from eaglekit.api.summaries import (
    Model,
    as_argument,
    drafter_summary,
    engine_verdicts,
    served_name,
    target_summary,
    versions,
)
from eaglekit.engines.profiles import PROFILES, select_profiles
from eaglekit.engines.reading import Deployment, Verdict
from eaglekit.files.checkpoint import open_checkpoint
from eaglekit.findings import Code, Finding, Severity, errors, naming
from eaglekit.layouts.read import Trained, read_drafter
from eaglekit.recipe.options import Overrides, Serving
from eaglekit.report.record import Report
from eaglekit.rules.catalogue import Rule, find_rules
from eaglekit.rules.drafter import check_drafter
from eaglekit.rules.engine import engine_findings, no_engine, read_as
from eaglekit.target import Target, open_target


def open_drafter(
    draft: Model, overrides: Overrides, target: Target | None, *, download: bool = False
) -> tuple[Trained, list[Finding]]:
    """The drafter as trained, and the findings that hold whatever the engine."""
    checkpoint = open_checkpoint(draft, config=overrides.config, download=download)
    with naming(checkpoint.name, overrides.config, target and target.name):
        trained = read_drafter(checkpoint, overrides, target)
        return trained, check_drafter(trained, target)


def inspect(draft: Model, *, overrides: Overrides = Overrides()) -> Report:
    """Say what a checkpoint is, and where each value came from."""
    trained, findings = open_drafter(draft, overrides, None)
    summary = drafter_summary(trained, draft)
    return Report(command="inspect", name=summary.name, findings=tuple(findings), drafter=summary, versions=versions())


def check(
    draft: Model,
    target: Model,
    *,
    engines: Sequence[str] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
) -> Report:
    """Compare the drafter as trained with each engine's reading. Without `engines`, every one is shown, and the
    report fails only if none is fine."""
    profiles, notes = select_profiles([engines] if isinstance(engines, str) else engines)
    opened = open_target(target, serving.hf_overrides)
    trained, findings = open_drafter(draft, overrides, opened)
    deployment = Deployment(trained.drafter, opened, serving)
    readings = [read_as(profile, trained.checkpoint, deployment, general=findings) for profile in profiles or PROFILES]
    if not any(finding.code is Code.WRONG_TARGET for finding in findings):
        findings += engine_findings(readings, chosen=bool(profiles))
    severity: Severity = "warning"
    if not profiles and all(reading.verdict is not Verdict.FINE for reading in readings):
        notes.append("No engine reads these files correctly as they are.")
        severity = "error"
    if not profiles and not errors(findings):
        findings += no_engine(readings, severity)
    paths = as_argument(opened.name), served_name(trained.checkpoint.source, draft)
    return Report(
        command="check",
        name=str(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=engine_verdicts(readings, deployment, *paths),
        notes=tuple(notes),
        versions=versions(),
    )


def explain(code: str = "") -> list[Rule]:
    """The rule with this code or name; for a prefix such as EK4, every rule under it."""
    return find_rules(code)
