"""The convert command, and the staged conversion that `run` measures before putting it in place."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.api.default_target import default_target
from eaglekit.api.heads import repair_packaging
from eaglekit.api.placing import put_in_place
from eaglekit.conversion.advice import Adviser
from eaglekit.conversion.builder import Publication, Refusal
from eaglekit.conversion.plan import Plan, chosen_releases, outlasting, plan_conversion
from eaglekit.conversion.spelling import is_only_gguf
from eaglekit.conversion.staging import StagedOutput, conversion_outputs, staged_output
from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.mtp.head import find_head
from eaglekit.drafters.spec.target import open_target
from eaglekit.findings import Code, EaglekitError, as_undecided
from eaglekit.io.access import permit, reading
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
from eaglekit.report.next_steps import Given, serving_steps
from eaglekit.report.record import NextStep, Report
from eaglekit.report.sections.conversion import manifest_of, with_plan
from eaglekit.report.sections.inputs import drafter_summary, target_summary
from eaglekit.version import versions


@dataclass(frozen=True, slots=True)
class Converted:
    report: Report
    staged: StagedOutput | None = None  # None when there is nothing to put in place
    plan: Plan | None = None


@contextmanager
def staged_conversion(
    draft: ModelName,
    out: Path,
    target: ModelName,
    *,
    options: Options,
    overwrite: bool,
    dry_run: bool = False,
    publication: Publication | None = None,
) -> Iterator[Converted]:
    """A `publication` is measured next, so the doubts that this settles do not stop it. It renews its own folder."""
    selection = chosen_releases(options.convert)
    only_gguf = is_only_gguf(selection.releases, options.convert.layout)
    inputs = reading(models=(draft, target), files=(*options.overrides.files, *options.prompts.files))
    outputs = conversion_outputs(out, options.convert.target_out, overwrite=overwrite, renews=bool(publication))
    permit(inputs + outputs, dry_run=dry_run)
    require(only_gguf or out.suffix != ".gguf", "An output named *.gguf needs --engine llamacpp alone.")

    opened = open_target(target, options.serving.hf_overrides)
    trained, findings = open_drafter(draft, options.overrides, opened, download=not dry_run)
    if publication:
        findings = once_measured(findings)
    report = Report(
        command="convert",
        name=str(draft),
        findings=(
            *outlasting(findings),
            *unused_in_converting(options, only_gguf=only_gguf, is_measured=bool(publication)),
        ),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened),
        versions=versions(),
    )
    if not report.passed:
        yield Converted(report)
        return

    with ExitStack() as stack:
        staged = plan = None
        try:
            plan = plan_conversion(trained, opened, options, publication=publication)
            advised = Adviser(trained, opened, options.serving, findings).advised(plan.findings)
            report = with_plan(report, replace(plan, findings=tuple(advised)), out)
            if report.passed and not dry_run:
                staged = stack.enter_context(staged_output(out, plan.overlay))
                report = report.with_findings(staged.write(plan, manifest_of(plan, report.findings)))
        except (Refusal, EaglekitError) as error:
            if isinstance(error, EaglekitError) and error.finding.code is not Code.NOT_FINITE:
                raise
            refusal = [error.finding]
            if selection.uncovered and isinstance(error, Refusal):  # it may be the nearest release's alone
                refusal = [*selection.uncovered[0].findings, as_undecided(error.finding)]
            report = replace(report.with_findings(refusal), engines=None)
        yield Converted(report, staged if report.passed else None, plan)


def _with_lengths(report: Report, before: Report, after: Report) -> Report:
    conversion = report.conversion and replace(
        report.conversion,
        acceptance_length_before=length_of(before.acceptance),
        acceptance_length_after=length_of(after.acceptance),
    )
    return replace(report, conversion=conversion)


def _steps_after(report: Report, written: Given, engines: Sequence[str]) -> tuple[NextStep, ...]:
    """A folder's manifest names a target on the Hub."""
    if report.conversion and report.conversion.target_out:
        written = replace(written, target=report.conversion.target_out)
    elif report.target and report.target.revision and os.path.isdir(written.draft):
        written = replace(written, target=None)
    return written.measuring(engines=engines), *serving_steps(report.engines)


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
    if target is None:
        target = default_target([draft], Options(overrides=overrides, runtime=runtime))
    given = Options(
        convert=options, overrides=overrides, serving=serving, prompts=prompts, decoding=decoding, runtime=runtime
    )
    if head := find_head(draft):
        overlay = None if out is None else Path(out)
        return repair_packaging(head, overlay, target, given=given, overwrite=overwrite, dry_run=dry_run)
    if out is None:
        raise EaglekitError(Code.BAD_OPTION, "The output is not named.", "Give a new folder after the drafter.")
    with staged_conversion(
        draft,
        Path(out),
        target,
        options=given,
        overwrite=overwrite,
        dry_run=dry_run,
    ) as converted:
        report, staged = converted.report, converted.staged
        if not staged:
            return report
        if (
            options.average_kv_heads
            and converted.plan
            and any(each.code is Code.LOSSY for each in converted.plan.findings)
        ):
            from eaglekit.api.measuring import validate_alone

            before = validate_alone(target, draft, options=given, progress=progress)
            as_written = replace(given, overrides=Overrides())
            after = validate_alone(target, staged.drafter.path, options=as_written, progress=progress)
            report = _with_lengths(report, before, after)
        report = put_in_place(report, staged, overwrite=overwrite)
    drafting = Decoding(k=decoding.k, tree=decoding.tree)
    written = Given(out, target, Options(serving=serving, decoding=drafting, as_trained=not report.engines))
    return replace(report, next_steps=_steps_after(report, written, options.engines))
