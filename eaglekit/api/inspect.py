"""The inspect command."""

from dataclasses import replace

from eaglekit.api.heads import inspect_head
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.layouts.named_target import target_named_by
from eaglekit.drafters.mtp.head import find_head
from eaglekit.io.source import ModelName
from eaglekit.options import Options, Overrides
from eaglekit.report.next_steps import Given
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import drafter_summary
from eaglekit.version import versions


def inspect(draft: ModelName, *, overrides: Overrides = Overrides()) -> Report:
    """Say what a checkpoint is, and where each value came from."""
    if head := find_head(draft):
        return replace(inspect_head(head), next_steps=(Given(draft, None).checking(),))
    trained, findings = open_drafter(draft, overrides, None)
    summary = drafter_summary(trained, draft)
    report = Report(
        command="inspect", name=summary.name, findings=tuple(findings), drafter=summary, versions=versions()
    )
    source = trained.checkpoint.source
    named = target_named_by(source, overrides.config) if source else None
    given = Given(draft, None if named else "TARGET", Options(overrides=overrides))
    return replace(report, drafter=replace(summary, target=named), next_steps=(given.checking(),))
