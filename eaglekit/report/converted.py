"""How a report, and the manifest beside the output, describe a conversion."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from eaglekit.conversion.plan import Plan
from eaglekit.files.public_names import Scrubber
from eaglekit.files.text import Json
from eaglekit.findings import Finding
from eaglekit.recipe.file import changed_values
from eaglekit.report.launch import Served, launch_of, local, public_launch, served_model
from eaglekit.report.record import ConversionSummary, Report
from eaglekit.report.summaries import engine_verdicts, public_target
from eaglekit.version import __version__


def with_plan(report: Report, plan: Plan, out: Path) -> Report:
    target = local(plan.overlay) if plan.overlay else served_model(plan.target)
    launch = launch_of(plan.target, target, local(out), plan.k)
    notes = list(report.notes)
    if plan.options.convert.target_out and not plan.overlay:
        notes.append("The target needs no change, so no overlay is written.")
    conversion = ConversionSummary(
        output=str(out),
        target_out=str(plan.overlay) if plan.overlay else None,
        written=False,
        steps=plan.steps,
        tensors=plan.tensors,
    )
    return replace(
        report.with_findings(plan.findings),
        engines=engine_verdicts(plan.readings, plan.deployment, launch) or None,
        conversion=conversion,
        notes=tuple(notes),
    )


def scrubber_for(plan: Plan) -> Scrubber:
    """Of every local file that the conversion read."""
    source, target, options = plan.trained.checkpoint.source, plan.target, plan.options
    folders = [each.name for each in (source, target.source) if each]
    return Scrubber((*folders, target.name, *options.overrides.files, *options.prompts.files))


def manifest_of(plan: Plan, findings: Iterable[Finding]) -> Json:
    """Its launch commands run from inside the folder, so that equal inputs give equal bytes wherever they go."""
    source, options = plan.trained.checkpoint.source, plan.options
    launch = public_launch(plan.target, Served("."), overlay=plan.overlay, k=plan.k)
    described = {
        "eaglekit": __version__,
        "source": {
            "name": source and source.name,
            "revision": source and source.revision,
            "layout": plan.trained.layout.name,
        },
        "target": asdict(public_target(plan.target)),
        "recipe": {
            "overrides": changed_values(options.overrides),
            "serving": changed_values(options.serving),
            "convert": changed_values(replace(options.convert, target_out=None)),
        },
        "changes": [asdict(step) for step in plan.steps],
        "tensors": plan.tensors,
        "warnings": [f"{finding.code} {finding.message}" for finding in findings if finding.severity == "warning"],
        "launch": {
            verdict.engine: verdict.launch for verdict in engine_verdicts(plan.readings, plan.deployment, launch)
        },
    }
    scrubbed: Json = scrubber_for(plan).scrubbed(described)
    return scrubbed
