"""inspect, check and convert, where the drafter is an MTP head inside its target's files."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from eaglekit.api.placing import put_in_place
from eaglekit.conversion.builder import Refusal
from eaglekit.conversion.mtp import Repair, plan_repair, write_repair
from eaglekit.conversion.staging import staged_output
from eaglekit.drafters.mtp.head import Head, check_head, head_of, refuse_false_index
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.catalogue import DEFAULT_ENGINE, Selection, select_releases
from eaglekit.engines.judge import surveyed_findings
from eaglekit.engines.launch import local, served_model
from eaglekit.engines.mtp.reader import judged_releases, launch_command, read_head_as
from eaglekit.engines.reading import Launch
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.io.access import Kind, permit, reading, writing
from eaglekit.io.manifest import write_manifest
from eaglekit.io.privacy import Scrubber
from eaglekit.io.source import ModelName
from eaglekit.options import Conversion, Options, Serving, changed_values, unused
from eaglekit.report.next_steps import serving_steps
from eaglekit.report.record import ConversionSummary, Report
from eaglekit.report.sections.inputs import engine_verdict, head_summary, public_target, target_summary
from eaglekit.version import __version__, versions


def _report(command: str, head: Head, findings: Sequence[Finding]) -> Report:
    return Report(
        command=command,
        name=head.model.name,
        findings=tuple(findings),
        drafter=head_summary(head),
        target=target_summary(head.model),
        versions=versions(),
    )


def _judged(report: Report, head: Head, named: Selection, launch: Launch, serving: Serving) -> Report:
    readings = named.counted(read_head_as(release, head, serving) for release in judged_releases(named.releases))
    findings = check_head(head)
    if named.releases:
        findings += [finding for reading in readings for finding in reading.findings]
    else:
        findings = surveyed_findings(readings, findings, "safetensors")
    command = partial(launch_command, launch=launch)
    report = replace(report.with_findings(findings), engines=tuple(engine_verdict(each, command) for each in readings))
    return replace(report, next_steps=serving_steps(report.engines) if report.passed else None)


def _launch_as_given(head: Head, k: int) -> Launch:
    model = served_model(head.model)
    before = (model.download,) if model.download else ()
    return Launch(model.name, model.name, k, target_revision=model.revision, before=before)


def _head_to_serve(target: ModelName) -> Head:
    head = head_of(open_target(target))
    refuse_false_index(head)
    return head


def inspect_head(head: Head) -> Report:
    refuse_false_index(head)
    return _report("inspect", head, check_head(head))


def check_packaging(target: ModelName, engines: Sequence[str], k: int, serving: Serving) -> Report:
    """Engines take the head from the target's files, whichever copy of the model was named as the drafter."""
    selection, head = select_releases(engines), _head_to_serve(target)
    return _judged(_report("check", head, ()), head, selection, _launch_as_given(head, k), serving)


def _launch_of_overlay(repair: Repair, overlay: Path, k: int) -> Launch:
    source, name = repair.head.source, local(overlay).name
    repository = source.name.removesuffix(f"/{source.folder}") if source.folder else source.name
    download = shlex.join(["hf", "download", repository, "--revision", str(source.revision)])
    return Launch(name, name, k, before=(download,) if repair.needs_download else ())


def _unused_options(options: Conversion, out: Path | None) -> list[Finding]:
    others = changed_values(replace(options, engines=(), target_out=None, ignore_list=False))
    findings = [unused(f"An MTP head is not converted, so these are not used: {listing(others)}.")] if others else []
    if out and options.target_out:
        findings.append(unused(f"Nothing goes to {out}: an MTP head stays in its model's files."))
    return findings


def repair_packaging(
    original: Head, out: Path | None, target: ModelName, *, given: Options, overwrite: bool, dry_run: bool
) -> Report:
    options, k = given.convert, given.decoding.depth
    overlay = options.target_out or out
    if overlay is None:
        raise EaglekitError(
            Code.BAD_OPTION, "An MTP head is repaired in an overlay of its model.", "Pass --target-out."
        )
    access = reading(models=(original.model.name, target)) + writing(overlay, Kind.FOLDER, overwrite=overwrite)
    permit(access, dry_run=dry_run)
    selection, head = select_releases(options.engines or [DEFAULT_ENGINE]), _head_to_serve(target)
    releases = judged_releases(selection.releases)
    report = _report("convert", head, _unused_options(options, out))

    def judged(report: Report, head: Head, launch: Launch) -> Report:
        return _judged(report, head, selection, launch, given.serving)

    try:
        refuse_false_index(original)
        repair = plan_repair(head, original, releases, download=not dry_run)
    except Refusal as refusal:
        return report.with_findings([refusal.finding])
    if not repair.steps:
        report = judged(report, head, _launch_as_given(head, k))
        return replace(
            report, notes=("The target needs no change, so no overlay is written.",) if report.passed else ()
        )

    conversion = ConversionSummary(str(overlay), str(overlay), written=False, steps=tuple(repair.steps), tensors={})
    report = replace(report, conversion=conversion)
    if dry_run or not judged(report, repair.repaired, Launch("", "")).passed:
        return replace(judged(report, repair.repaired, _launch_of_overlay(repair, overlay, k)), next_steps=None)
    with staged_output(overlay, None) as staged:
        checksums = write_repair(staged.drafter.path, repair)
        manifest = {
            "eaglekit": __version__,
            "source": {"name": original.model.name, "revision": original.model.revision, "layout": "mtp"},
            "target": asdict(public_target(head.model)),
            "changes": [asdict(step) for step in repair.steps],
        }
        scrubber = Scrubber((original.model.name, head.model.name))
        write_manifest(staged.drafter.path, scrubber.scrubbed(manifest), checksums)
        report = judged(report, _head_to_serve(staged.drafter.path), _launch_of_overlay(repair, overlay, k))
        return put_in_place(report, staged, overwrite=overwrite) if report.passed else report
