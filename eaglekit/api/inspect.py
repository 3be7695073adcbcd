"""The inspect command. It reads only configs and headers."""

import os

from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.layouts.named_target import target_named_by
from eaglekit.drafters.mtp.assistant import check_assistant, find_assistant
from eaglekit.drafters.mtp.head import check_head, find_head, refuse_false_index
from eaglekit.io.source import ModelName
from eaglekit.options import Options, Overrides
from eaglekit.report.next_steps import Invocation
from eaglekit.report.record import Report
from eaglekit.report.sections.inputs import alternative_summary, drafter_summary, head_sections
from eaglekit.version import versions


def inspect(draft: ModelName, *, overrides: Overrides = Overrides()) -> Report:
    """Say what a checkpoint is, and where each value came from."""
    if head := find_head(draft):
        refuse_false_index(head)
        return Report(
            command="inspect",
            name=head.model.name,
            findings=tuple(check_head(head)),
            next_steps=(Invocation(draft, None).checking(),),
            **head_sections(head),
        )
    if assistant := find_assistant(draft):
        return Report(
            command="inspect",
            name=os.fspath(draft),
            findings=tuple(check_assistant(assistant, None)),
            drafter=alternative_summary(assistant),
            next_steps=(Invocation(draft, "TARGET").checking(),),
            versions=versions(),
        )
    trained, findings = open_drafter(draft, overrides, None)
    source = trained.checkpoint.source
    named = target_named_by(source, overrides.config) if source else None
    given = Invocation(draft, None if named else "TARGET", Options(overrides=overrides))
    return Report(
        command="inspect",
        name=os.fspath(draft),
        findings=tuple(findings),
        drafter=drafter_summary(trained, draft, named),
        next_steps=(given.checking(),),
        versions=versions(),
    )
