"""How a report, and the manifest beside the output, describe a conversion."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from eaglekit.conversion.plan import Plan
from eaglekit.engines.deployment import ANY_TEMPLATE
from eaglekit.engines.model_refs import ModelRef, launch_of, local, public_launch, target_ref
from eaglekit.engines.reading import EngineReading
from eaglekit.findings import Finding
from eaglekit.io.privacy import Scrubber, in_hub_cache, is_local, public_name
from eaglekit.io.text import Json
from eaglekit.options import changed_values
from eaglekit.report.record import ConversionSummary, EngineVerdict, TargetSummary
from eaglekit.report.sections.inputs import engine_verdicts, public_target
from eaglekit.rules import as_reported
from eaglekit.version import __version__

_LOCAL_SOURCE = "a local checkpoint"
_LOCAL_FILE = "a local file"

NO_OVERLAY_NOTE = "The target needs no change, so no overlay is written."
DRY_RUN_NOTE = "To write it, run this again without --dry-run."


def plan_verdicts(plan: Plan, out: Path) -> tuple[EngineVerdict, ...]:
    """With the commands that serve the output on this machine."""
    model = local(plan.overlay) if plan.overlay else target_ref(plan.target)
    return engine_verdicts(plan.readings, plan.drafter, plan.deployment, launch_of(plan.target, model, local(out)))


def conversion_summary(plan: Plan, out: Path, *, written: bool) -> ConversionSummary:
    return ConversionSummary(str(out), str(plan.overlay) if plan.overlay else None, written, plan.steps, plan.tensors)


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


def verdicts_for_others(plan: Plan, readings: Iterable[EngineReading], draft: ModelRef) -> tuple[EngineVerdict, ...]:
    """With launch commands that name no path of this machine."""
    launch = public_launch(plan.target, draft, overlay=plan.overlay)
    if (base_model := _base_model(plan)) and not (plan.overlay or plan.target.adapter):
        launch = replace(launch, target=replace(launch.target, name=base_model))
    deployment = replace(plan.deployment, chat_template=plan.deployment.chat_template and ANY_TEMPLATE)
    return engine_verdicts(readings, plan.drafter, deployment, launch)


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


def manifest_launch(plan: Plan) -> Json:
    """The commands run from inside the folder, so that equal inputs give equal bytes wherever they go."""
    verdicts = verdicts_for_others(plan, plan.readings, ModelRef("."))
    commands: Json = scrubber_for(plan).scrubbed({verdict.engine: verdict.launch for verdict in verdicts})
    return commands


def manifest_of(plan: Plan, findings: Iterable[Finding]) -> Json:
    source, options = plan.trained.checkpoint.source, plan.options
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
        "warnings": [
            f"{finding.code} {finding.message}" for finding in as_reported(findings) if finding.severity == "warning"
        ],
        "launch": manifest_launch(plan),
    }
    scrubbed: Json = scrubber_for(plan).scrubbed(described)
    return scrubbed
