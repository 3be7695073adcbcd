"""The convert command, for an MTP head. It stays in its model's files, so its repair is an overlay of the model."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from eaglekit.conversion.builder import Refusal
from eaglekit.conversion.mtp import Repair, plan_repair
from eaglekit.conversion.mtp_overlay import write_repair
from eaglekit.conversion.staging import staged_output
from eaglekit.drafters.mtp.head import Head, open_head, refuse_false_index
from eaglekit.engines.catalogue import DEFAULT_ENGINE
from eaglekit.engines.deployment import choose_engines, resolve_deployment
from eaglekit.engines.judge import judge_head
from eaglekit.engines.model_refs import ModelRef, local, target_ref
from eaglekit.engines.mtp.reader import judged_releases
from eaglekit.findings import Code, EaglekitError, Finding, errors, listing
from eaglekit.io.access import Kind, input_access, output_access, permit
from eaglekit.io.manifest import write_manifest
from eaglekit.io.privacy import Scrubber
from eaglekit.io.source import ModelName
from eaglekit.options import Conversion, Options, changed_values, unused
from eaglekit.report.next_steps import serving_steps
from eaglekit.report.record import ConversionSummary, Report
from eaglekit.report.sections.conversion import DRY_RUN_NOTE, NO_OVERLAY_NOTE
from eaglekit.report.sections.inputs import head_sections, head_verdicts, public_target
from eaglekit.version import __version__

# Given the files that would be served and how a command will name them, it gives whatever must keep them back.
Gate = Callable[[ModelName, ModelRef], list[Finding]]


def _unused_options(options: Conversion, out: Path | None) -> list[Finding]:
    others = changed_values(replace(options, engines=(), target_out=None, ignore_list=False))
    findings = [unused(f"An MTP head is not converted, so these are not used: {listing(others)}.")] if others else []
    if out and options.target_out:
        findings.append(unused(f"Nothing goes to {out}: an MTP head stays in its model's files."))
    return findings


def _overlay_ref(repair: Repair, overlay: Path) -> ModelRef:
    source = repair.head.source
    repository = source.name.removesuffix(f"/{source.folder}") if source.folder else source.name
    download = shlex.join(["hf", "download", repository, "--revision", str(source.revision)])
    return replace(local(overlay), download=download if repair.needs_download else None)


def _write(folder: Path, repair: Repair, original: Head) -> None:
    checksums = write_repair(folder, repair)
    manifest = {
        "eaglekit": __version__,
        "source": {"name": original.model.name, "revision": original.model.revision, "layout": "mtp"},
        "target": asdict(public_target(repair.head.model)),
        "changes": [asdict(step) for step in repair.steps],
    }
    write_manifest(folder, Scrubber((original.model.name, repair.head.model.name)).scrubbed(manifest), checksums)


def convert_head(
    original: Head,
    out: Path | None,
    target: ModelName,
    options: Options,
    *,
    overwrite: bool,
    dry_run: bool,
    gate: Gate | None = None,
) -> Report:
    """`original` is the model whose head the target is to have. It may be the target itself.

    An output that passes a `gate` takes the place of an earlier one."""
    overlay = options.convert.target_out or out
    if overlay is None:
        message = "An MTP head is repaired in an overlay of its model."
        raise EaglekitError(Code.BAD_OPTION, message, "Pass --target-out.")
    written = output_access(overlay, Kind.FOLDER, overwrite=overwrite, renews=bool(gate))
    permit(input_access(models=(original.model.name, target)) + written, dry_run=dry_run)
    engines, head = choose_engines(options.convert.engines or [DEFAULT_ENGINE]), open_head(target)
    deployment = resolve_deployment(options, head.model, [original], engines=engines, is_measured=False)
    findings, sections = _unused_options(options.convert, out), head_sections(head)
    try:
        refuse_false_index(original)
        repair = plan_repair(head, original, judged_releases(engines.named.releases), download=not dry_run)
    except Refusal as refusal:
        return Report(command="convert", name=head.model.name, findings=(*findings, refusal.finding), **sections)

    judgement, notes = judge_head(repair.repaired if repair.steps else head, deployment), []
    model = _overlay_ref(repair, overlay) if repair.steps else target_ref(head.model)
    if repair.steps and not (dry_run or errors(judgement.findings)):
        with staged_output(overlay, None) as staged:
            _write(staged.drafter.path, repair, original)
            judgement = judge_head(open_head(staged.drafter.path), deployment)
            findings += gate(staged.drafter.path, model) if gate and not errors(judgement.findings) else []
            if not errors([*findings, *judgement.findings]):
                notes += staged.put_in_place(overwrite=overwrite, renews=bool(gate))
    elif gate and not errors(judgement.findings):
        findings += gate(target, model)
    has_passed = not errors([*findings, *judgement.findings])
    is_written = has_passed and not dry_run
    if repair.steps:
        sections["conversion"] = ConversionSummary(str(overlay), str(overlay), is_written, tuple(repair.steps), {})
    if has_passed and not repair.steps:
        notes.append(NO_OVERLAY_NOTE)
    elif has_passed and dry_run:
        notes.append(DRY_RUN_NOTE)
    verdicts = sections["engines"] = head_verdicts(judgement.readings, repair.repaired, deployment, model)
    can_be_served = is_written or (has_passed and not repair.steps)
    return Report(
        command="convert",
        name=head.model.name,
        findings=(*findings, *judgement.findings),
        next_steps=serving_steps(verdicts) if can_be_served else None,
        notes=tuple(notes),
        **sections,
    )
