"""The commands that read only configs and headers: inspect, check and explain."""

from collections.abc import Sequence

from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.reading import Deployment
from eaglekit.files.source import ModelName
from eaglekit.recipe.options import Overrides, Serving
from eaglekit.report.record import Report
from eaglekit.report.summaries import drafter_summary, engine_verdicts, launch_as_given, target_summary
from eaglekit.rules.catalogue import Rule, find_rules
from eaglekit.rules.drafter import open_drafter
from eaglekit.rules.verdicts import is_any_fine, judge_for_check
from eaglekit.spec.target import open_target
from eaglekit.version import versions


def inspect(draft: ModelName, *, overrides: Overrides = Overrides()) -> Report:
    """Say what a checkpoint is, and where each value came from."""
    trained, findings = open_drafter(draft, overrides, None)
    summary = drafter_summary(trained, draft)
    return Report(command="inspect", name=summary.name, findings=tuple(findings), drafter=summary, versions=versions())


def check(
    draft: ModelName,
    target: ModelName,
    *,
    engines: Sequence[str] = (),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
) -> Report:
    """Compare the drafter as trained with each engine's reading. Without `engines`, every one is shown, and the
    report fails only if none is fine."""
    selection = select_releases([engines] if isinstance(engines, str) else engines)
    opened = open_target(target, serving.hf_overrides)
    trained, findings = open_drafter(draft, overrides, opened)
    deployment = Deployment(trained.drafter, opened, serving)
    judgement = judge_for_check(trained.checkpoint, deployment, chosen=selection.releases, general=findings)

    notes = list(selection.notes)
    if not selection.releases and not is_any_fine(judgement.readings):
        notes.append("No engine reads these files correctly as they are.")
    return Report(
        command="check",
        name=str(draft),
        findings=tuple(judgement.findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=engine_verdicts(judgement.readings, deployment, launch_as_given(opened, trained, draft)),
        notes=tuple(notes),
        versions=versions(),
    )


def explain(code: str = "") -> list[Rule]:
    """The rule with this code or name; for a prefix such as EK4, every rule under it."""
    return find_rules(code)
