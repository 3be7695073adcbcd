"""What makes the output of `run` ready for the Hub: a model card and the report, with no local path in either."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from eaglekit.conversion.plan import Plan
from eaglekit.conversion.staging import StagedOutput
from eaglekit.drafters.layouts.named_target import named_target
from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.deployment import ANY_TEMPLATE
from eaglekit.engines.judge import Survey
from eaglekit.engines.model_refs import ModelRef, local
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.formats.card import Card, read_card
from eaglekit.io.formats.checkpoint import CARD_FILE, open_checkpoint
from eaglekit.io.manifest import list_again, replaceable_files
from eaglekit.io.privacy import in_hub_cache, is_local, last_part, public_name, public_settings
from eaglekit.measure.validation import Result
from eaglekit.options import BUILT_IN, is_hub_id
from eaglekit.recipe import Job
from eaglekit.report.formats.card import REPORT_FILES, new_card, with_our_section
from eaglekit.report.formats.render import render
from eaglekit.report.record import EngineVerdict, NextStep, Report, Sections
from eaglekit.report.sections.conversion import (
    conversion_summary,
    manifest_launch,
    scrubber_for,
    source_for_others,
    target_for_others,
    verdicts_for_others,
)
from eaglekit.report.sections.inputs import drafter_summary
from eaglekit.report.sections.validation import result_sections
from eaglekit.rules import rules


def _hub_id(name: str | None) -> str | None:
    """Without a revision or a subfolder."""
    if not name or (is_local(name) and not in_hub_cache(name)):
        return None
    repository = "/".join(public_name(name).partition("@")[0].split("/")[:2])
    return repository if is_hub_id(repository) else None


def base_model_of(job: Job) -> str | None:
    """Of a target in a folder, only the recipe or the drafter can tell."""
    known = job.publish.base_model or _hub_id(job.target)
    return known or _hub_id(named_target(job.draft or "", job.overrides.config))


def _as_downloaded(repository: str | None) -> ModelRef:
    """Every engine takes a folder, and some need one."""
    if not repository:
        return ModelRef(".")
    folder = repository.partition("/")[2]
    return ModelRef(f"./{folder}", download=shlex.join(["hf", "download", repository, "--local-dir", folder]))


def _verdicts(plan: Plan, job: Job, folder: Path) -> tuple[EngineVerdict, ...]:
    """Every release's on the written files, with a launch command for the engines that were chosen."""
    readings = map(Survey(open_checkpoint(folder), plan.drafter, plan.deployment).lenient, RELEASES)
    chosen = {reading.release.name for reading in plan.readings} or {each.name for each in RELEASES if is_newest(each)}
    verdicts = verdicts_for_others(plan, readings, _as_downloaded(job.publish.repository))
    return tuple(verdict if verdict.engine in chosen else replace(verdict, launch=None) for verdict in verdicts)


def _serving_notes(plan: Plan, job: Job) -> Iterator[str]:
    if not job.publish.repository:
        yield "Run these commands inside this folder."
    if plan.overlay:
        yield f"They need a changed copy of the target beside this folder, named {last_part(plan.overlay)}."
    if plan.deployment.chat_template:
        yield f"It was measured with a chat template of the publisher's own, which they call {ANY_TEMPLATE}."


def _without_traffic(result: Result) -> Sections:
    """Nothing that describes the user's prompts in their own words: no file's or category's name."""
    settings, acceptance = public_settings(result.settings), result.acceptance
    if settings.get("prompts") != BUILT_IN and acceptance:
        settings["prompts"] = "the publisher's own"
        requests = tuple(replace(request, category="") for request in acceptance.requests)
        acceptance = replace(acceptance, by_category={}, requests=requests)
    return Sections(settings=settings, acceptance=acceptance, trace=None)


def _without_field_names(finding: Finding) -> Finding:
    return replace(finding, message=rules()[finding.code].meaning) if finding.code is Code.FIELD_UNUSED else finding


def _public_report(result: Result, findings: Sequence[Finding], plan: Plan, job: Job, staged: StagedOutput) -> Report:
    """Without what is private, and without what differs from run to run."""
    import pydantic

    name = job.publish.repository or last_part(staged.drafter.destination)
    sections = result_sections(result) | _without_traffic(result)
    sections["drafter"] = drafter_summary(plan.trained, source_for_others(plan, job.draft or ""))
    sections["target"] = target_for_others(plan)
    sections["conversion"] = conversion_summary(plan, Path(name), written=True)
    sections["engines"] = _verdicts(plan, job, staged.drafter.path)
    sections["samples"] = result.samples if job.samples else None
    public = Report(
        command="run",
        name=name,
        findings=tuple(map(_without_field_names, findings)),
        notes=tuple(_serving_notes(plan, job)),
        **sections,
    )
    scrubber = scrubber_for(plan)
    if plan.overlay:
        scrubber.add(plan.overlay, last_part(plan.overlay))
    for stage in filter(None, (staged.drafter, staged.overlay)):
        scrubber.add(stage.path, last_part(stage.destination))
    values = scrubber.scrubbed(public.to_dict())
    del values["passed"]
    return pydantic.TypeAdapter(Report).validate_json(json.dumps(values))


def _users_card(destination: Path) -> Path | None:
    """One that they wrote or edited there. An unedited one follows the source's."""
    card = destination / CARD_FILE
    return card if os.path.lexists(card) and CARD_FILE not in replaceable_files(destination) else None


def _card_to_extend(staged: StagedOutput, users: Path | None, title: str) -> Card:
    if users and users.is_symlink():
        raise EaglekitError(Code.BAD_OUTPUT, f"{users} is a link.", "Put the file itself there.")
    copied = staged.drafter.path / CARD_FILE
    return read_card(users or copied) if users or copied.exists() else new_card(title)


def add_card_and_report(
    result: Result, findings: Sequence[Finding], plan: Plan, job: Job, staged: StagedOutput
) -> tuple[StagedOutput, list[Finding]]:
    """A card that cannot be extended is left as it is, with a warning."""
    folder, public = staged.drafter.path, _public_report(result, findings, plan, job, staged)
    for format, file in REPORT_FILES.items():
        (folder / file).write_bytes(render(public, format).encode())
    warnings, users = [], _users_card(staged.drafter.destination)
    try:
        card = _card_to_extend(staged, users, title=str(public.name).rpartition("/")[2])
        (folder / CARD_FILE).write_bytes(with_our_section(card, public, base_model=base_model_of(job)).encode())
    except EaglekitError as error:
        message = f"The model card has no section of eaglekit's: {error.finding.message}"
        warnings.append(Finding(Code.NOT_FOR_THE_HUB, message, "warning", fix=error.finding.fix))
    else:
        staged = replace(staged, extended=frozenset([CARD_FILE] if users else []))
        if not card.data.get("base_model"):
            message = "The model card names no base_model, since the target is a folder."
            warnings.append(
                Finding(Code.NOT_FOR_THE_HUB, message, "warning", fix="State publish.base_model in the recipe.")
            )
    list_again(folder, without=staged.extended, changes={"launch": manifest_launch(plan)})
    return staged, warnings


def upload_step(job: Job, output: Path) -> NextStep:
    repository = job.publish.repository or last_part(output)
    return NextStep("upload it", shlex.join(["hf", "upload", repository, local(os.path.relpath(output)).name, "."]))
