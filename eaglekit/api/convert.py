"""The convert command, and the staged conversion that `run` measures before putting it in place."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.api.convert_head import convert_head
from eaglekit.api.isolation import isolated
from eaglekit.conversion.advice import Adviser
from eaglekit.conversion.builder import Publication, Refusal
from eaglekit.conversion.plan import Plan, conversion_engines, outlasting, plan_conversion
from eaglekit.conversion.spelling import is_only_gguf
from eaglekit.conversion.staging import StagedOutput, conversion_outputs, staged_output
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.layouts.named_target import default_target
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.mtp.assistant import find_assistant
from eaglekit.drafters.mtp.head import find_head
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.deployment import AS_TRAINED, Deployment, resolve_deployment
from eaglekit.findings import Code, EaglekitError, Finding, as_undecided, errors
from eaglekit.io.access import input_access, permit
from eaglekit.io.source import ModelName
from eaglekit.measure.metrics import length_of
from eaglekit.options import (
    Conversion,
    Decoding,
    Options,
    Overrides,
    Prompts,
    Runtime,
    Serving,
    require,
    unused_in_converting,
)
from eaglekit.progress import Progress, silent
from eaglekit.report.next_steps import Invocation, options_for, serving_steps
from eaglekit.report.record import EngineVerdict, NextStep, Report
from eaglekit.report.sections.conversion import (
    DRY_RUN_NOTE,
    NO_OVERLAY_NOTE,
    conversion_summary,
    manifest_of,
    plan_verdicts,
)
from eaglekit.report.sections.inputs import drafter_summary, target_summary
from eaglekit.version import versions


@dataclass(frozen=True, slots=True)
class Converted:
    findings: list[Finding]
    plan: Plan | None = None
    staged: StagedOutput | None = None  # None when there is nothing to put in place

    @property
    def notes(self) -> list[str]:
        plan = self.plan
        return [NO_OVERLAY_NOTE] if plan and plan.options.convert.target_out and not plan.overlay else []


def refuse_assistant(draft: ModelName) -> None:
    if find_assistant(draft):
        message = "Engines read Gemma 4's assistant as it is, so there is nothing to convert."
        raise EaglekitError(Code.UNSUPPORTED, message, "Check or measure it; in a recipe, leave out `output`.")


def permit_conversion(
    draft: ModelName, out: Path, target: ModelName, options: Options, *, overwrite: bool, renews: bool, dry_run: bool
) -> None:
    inputs = input_access(models=(draft, target), files=(*options.overrides.files, *options.prompts.files))
    outputs = conversion_outputs(out, options.convert.target_out, overwrite=overwrite, renews=renews)
    permit(inputs + outputs, dry_run=dry_run)
    only_gguf = is_only_gguf(conversion_engines(options.convert).named.releases, options.convert.layout)
    require(only_gguf or out.suffix != ".gguf", "An output named *.gguf needs --engine llamacpp alone.")


@contextmanager
def staged_conversion(
    trained: Trained,
    general: list[Finding],
    deployment: Deployment,
    out: Path | None,
    options: Options,
    publication: Publication | None = None,
) -> Iterator[Converted]:
    """`general` holds the findings on the source. Without `out`, the conversion is only planned."""
    selection = deployment.engines.named
    only_gguf = is_only_gguf(selection.releases, options.convert.layout)
    findings = outlasting(general)
    findings += unused_in_converting(options, only_gguf=only_gguf, is_measured=bool(publication))
    if errors(findings):
        yield Converted(findings)
        return
    with ExitStack() as stack:
        staged = plan = None
        try:
            plan = plan_conversion(trained, deployment, options, publication=publication)
            findings += Adviser(trained, deployment, general).advised(plan.findings)
            if out and not errors(findings):
                staged = stack.enter_context(staged_output(out, plan.overlay))
                findings += staged.write(plan, manifest_of(plan, findings))
        except (Refusal, EaglekitError) as error:
            if isinstance(error, EaglekitError) and error.finding.code is not Code.NOT_FINITE:
                raise
            if selection.uncovered and isinstance(error, Refusal):  # it may be the nearest release's alone
                findings += [*selection.uncovered[0].findings, as_undecided(error.finding)]
            else:
                findings.append(error.finding)
            plan = plan and replace(plan, readings=())
        yield Converted(findings, plan, None if errors(findings) else staged)


def _acceptance_length(draft: ModelName, deployment: Deployment, options: Options, progress: Progress) -> float | None:
    from eaglekit.measure.validation import validate_alone
    from eaglekit.recording.origin import Origin

    deployment = replace(deployment, engines=AS_TRAINED)
    source = Origin(deployment.target).source(deployment, options, progress)
    return length_of(validate_alone(draft, source, deployment, progress).acceptance)


def _steps_after(plan: Plan, out: Path, target: ModelName, verdicts: Sequence[EngineVerdict]) -> tuple[NextStep, ...]:
    deployment = plan.deployment
    stated = options_for(deployment, plan.drafter, Options(as_trained=not verdicts))
    written = Invocation(out, plan.overlay or target, stated)
    if not plan.overlay and plan.target.revision and out.is_dir():
        written = replace(written, target=None)  # the manifest names a target on the Hub
    return written.measuring(engines=plan.options.convert.engines), *serving_steps(verdicts)


def _convert_drafter(
    draft: ModelName,
    out: Path,
    target: ModelName,
    options: Options,
    *,
    overwrite: bool,
    dry_run: bool,
    progress: Progress,
) -> Report:
    permit_conversion(draft, out, target, options, overwrite=overwrite, renews=False, dry_run=dry_run)
    opened = open_target(target, options.serving.hf_overrides)
    trained, general = open_drafter(draft, options.overrides, opened, download=not dry_run)
    engines = conversion_engines(options.convert)
    is_measured = options.convert.average_kv_heads
    deployment = resolve_deployment(options, opened, [trained.drafter], engines=engines, is_measured=is_measured)
    with staged_conversion(trained, general, deployment, None if dry_run else out, options) as converted:
        plan, staged, notes = converted.plan, converted.staged, converted.notes
        summary = conversion_summary(plan, out, written=bool(staged)) if plan else None
        is_lossy = plan and any(finding.code is Code.LOSSY for finding in plan.findings)
        if summary and staged and is_lossy and options.convert.average_kv_heads:
            as_written = replace(options, overrides=Overrides())
            summary = replace(
                summary,
                acceptance_length_before=_acceptance_length(draft, deployment, options, progress),
                acceptance_length_after=_acceptance_length(staged.drafter.path, deployment, as_written, progress),
            )
        if staged:
            notes += staged.put_in_place(overwrite=overwrite)
    if dry_run and not errors(converted.findings):
        notes.append(DRY_RUN_NOTE)
    verdicts = plan_verdicts(plan, out) if plan else ()
    return Report(
        command="convert",
        name=str(draft),
        findings=tuple(converted.findings),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        engines=verdicts or None,
        conversion=summary,
        next_steps=_steps_after(plan, out, target, verdicts) if plan and staged else None,
        notes=tuple(notes),
        versions=versions(),
    )


@isolated()
def convert(
    draft: ModelName,
    out: str | os.PathLike[str] | None,
    target: ModelName | None,
    *,
    options: Conversion = Conversion(),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    overwrite: bool = False,
    dry_run: bool = False,
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Write a checkpoint that every chosen engine reads as the drafter that was trained, or nothing at all.

    A `target` of None is the one that the drafter names. `prompts`, `decoding` and `runtime` serve the measurement
    around averaged kv heads. A model with an MTP head needs no `out`: its repair goes to the options' `target_out`."""
    given = Options(
        convert=options, overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime
    )
    if target is None:
        target = default_target([draft], given)
    path = None if out is None else Path(out)
    if head := find_head(draft):
        return convert_head(head, path, target, given, overwrite=overwrite, dry_run=dry_run)
    refuse_assistant(draft)
    if path is None:
        raise EaglekitError(Code.BAD_OPTION, "The output is not named.", "Give a new folder after the drafter.")
    return _convert_drafter(draft, path, target, given, overwrite=overwrite, dry_run=dry_run, progress=progress)
