"""How a report, and the manifest beside the output, describe a conversion."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from eaglekit.conversion.plan import Plan
from eaglekit.engines.launch import ANY_TEMPLATE, Served, launch_of, local, public_launch, served_model, with_inputs
from eaglekit.engines.reading import Launch
from eaglekit.findings import Finding
from eaglekit.io.privacy import Scrubber, in_hub_cache, is_local, public_name
from eaglekit.io.text import Json
from eaglekit.options import changed_values
from eaglekit.report.record import ConversionSummary, Report, TargetSummary
from eaglekit.report.sections.inputs import engine_verdicts, public_target
from eaglekit.version import __version__

_LOCAL_SOURCE = "a local checkpoint"
_LOCAL_FILE = "a local file"


def with_plan(report: Report, plan: Plan, out: Path) -> Report:
    target = local(plan.overlay) if plan.overlay else served_model(plan.target)
    launch = with_inputs(launch_of(plan.target, target, local(out), plan.k), plan.options)
    launch = replace(launch, tree=plan.options.decoding.tree)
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


def _base_model(plan: Plan) -> str | None:
    """The Hub id that is stated for a target which is a folder."""
    return plan.publication.base_model if plan.publication and is_local(plan.target.name) else None


def target_for_others(plan: Plan) -> TargetSummary:
    summary = public_target(plan.target)
    return replace(summary, name=_base_model(plan) or summary.name)


def source_for_others(plan: Plan, name: str) -> str:
    is_private = plan.publication and is_local(name) and not in_hub_cache(name)
    return _LOCAL_SOURCE if is_private else public_name(name)


def _file_for_others(plan: Plan, value: object) -> object:
    return _LOCAL_FILE if plan.publication and isinstance(value, Path) else value


def launch_for_others(plan: Plan, draft: Served) -> Launch:
    launch = with_inputs(public_launch(plan.target, draft, overlay=plan.overlay, k=plan.k), plan.options)
    launch = replace(launch, tree=plan.options.decoding.tree, chat_template=launch.chat_template and ANY_TEMPLATE)
    if (base_model := _base_model(plan)) and not (plan.overlay or plan.target.adapter):
        return replace(launch, target=base_model)
    return launch


def scrubber_for(plan: Plan) -> Scrubber:
    """Of every local file that the conversion read. A publication does not keep even their names."""
    source, target, options = plan.trained.checkpoint.source, plan.target, plan.options
    files = (*options.overrides.files, *options.prompts.files)
    scrubber = Scrubber((*(each.name for each in (source, target.source) if each), target.name, *files))
    if plan.publication:
        for file in filter(None, files):
            scrubber.add(file, _LOCAL_FILE)
        if source:
            scrubber.add(source.name, source_for_others(plan, source.name))
        if base_model := _base_model(plan):
            scrubber.add(target.name, base_model)
    return scrubber


def manifest_of(plan: Plan, findings: Iterable[Finding]) -> Json:
    """Its launch commands run from inside the folder, so that equal inputs give equal bytes wherever they go."""
    source, options = plan.trained.checkpoint.source, plan.options
    launch = launch_for_others(plan, Served("."))
    overrides = {name: _file_for_others(plan, value) for name, value in changed_values(options.overrides).items()}
    described = {
        "eaglekit": __version__,
        "source": {
            "name": source and source_for_others(plan, source.name),
            "revision": source and source.revision,
            "layout": plan.trained.layout.name,
        },
        "target": asdict(target_for_others(plan)),
        "recipe": {
            "overrides": overrides,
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
