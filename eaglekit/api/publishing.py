"""What makes the output of `run` ready for the Hub: a model card and the report, with no local path in either."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eaglekit.conversion.plan import Plan
from eaglekit.conversion.staging import StagedOutput
from eaglekit.drafters.layouts.named_target import named_target
from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.judge import Survey
from eaglekit.engines.launch import ANY_TEMPLATE, Served, local
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.formats.card import Card, read_card
from eaglekit.io.formats.checkpoint import CARD_FILE, open_checkpoint
from eaglekit.io.manifest import list_again, replaceable_files
from eaglekit.io.privacy import in_hub_cache, is_local, last_part, public_name, public_settings
from eaglekit.options import BUILT_IN, is_hub_id
from eaglekit.recipe import Job
from eaglekit.report.formats.card import REPORT_FILES, new_card, with_our_section
from eaglekit.report.formats.render import render
from eaglekit.report.record import EngineVerdict, NextStep, Report
from eaglekit.report.sections.conversion import launch_for_others, scrubber_for, source_for_others, target_for_others
from eaglekit.report.sections.inputs import engine_verdicts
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


def _as_downloaded(repository: str | None) -> Served:
    """Every engine takes a folder, and some need one."""
    if not repository:
        return Served(".")
    folder = repository.partition("/")[2]
    return Served(f"./{folder}", download=shlex.join(["hf", "download", repository, "--local-dir", folder]))


def _verdicts(report: Report, plan: Plan, job: Job, folder: Path) -> tuple[EngineVerdict, ...]:
    """Every release's on the written files, with a launch command for the engines that were chosen."""
    launch = launch_for_others(plan, _as_downloaded(job.publish.repository))
    if report.settings.get("chat_template"):  # a trace may have been recorded with it
        launch = replace(launch, chat_template=ANY_TEMPLATE)
    readings = list(map(Survey(open_checkpoint(folder), plan.deployment, ()).lenient, RELEASES))
    chosen = {reading.release.name for reading in plan.readings} or {each.name for each in RELEASES if is_newest(each)}
    verdicts = engine_verdicts(readings, plan.deployment, launch)
    return tuple(verdict if verdict.engine in chosen else replace(verdict, launch=None) for verdict in verdicts)


def _serving_notes(report: Report, plan: Plan, job: Job) -> Iterator[str]:
    if not job.publish.repository:
        yield "Run these commands inside this folder."
    if plan.overlay:
        yield f"They need a changed copy of the target beside this folder, named {last_part(plan.overlay)}."
    if report.settings.get("chat_template"):
        yield f"It was measured with a chat template of the publisher's own, which they call {ANY_TEMPLATE}."


def _without_traffic(report: Report) -> Report:
    """Nothing that describes the user's prompts in their own words: no file's, category's or field's name."""
    settings, acceptance = public_settings(report.settings), report.acceptance
    if settings.get("prompts") != BUILT_IN and acceptance:
        settings["prompts"] = "the publisher's own"
        requests = tuple(replace(request, category="") for request in acceptance.requests)
        acceptance = replace(acceptance, by_category={}, requests=requests)
    findings = [
        replace(finding, message=rules()[finding.code].meaning) if finding.code is Code.FIELD_UNUSED else finding
        for finding in report.findings
    ]
    return replace(report, settings=settings, acceptance=acceptance, findings=tuple(findings))


def _public_report(report: Report, plan: Plan, job: Job, staged: StagedOutput) -> Report:
    """Without what is private, and without what differs from run to run."""
    import pydantic

    name = job.publish.repository or last_part(staged.drafter.destination)
    public = replace(
        _without_traffic(report),
        name=name,
        drafter=report.drafter and replace(report.drafter, name=source_for_others(plan, report.drafter.name)),
        target=target_for_others(plan),
        conversion=report.conversion and replace(report.conversion, output=name, written=True),
        engines=_verdicts(report, plan, job, staged.drafter.path),
        notes=tuple(_serving_notes(report, plan, job)),
        samples=report.samples if job.samples else None,
        trace=None,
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
    return card if os.path.lexists(card) and CARD_FILE not in replaceable_files(destination, overwrite=True) else None


def _card_to_extend(staged: StagedOutput, users: Path | None, title: str) -> Card:
    if users and users.is_symlink():
        raise EaglekitError(Code.BAD_OUTPUT, f"{users} is a link.", "Put the file itself there.")
    copied = staged.drafter.path / CARD_FILE
    return read_card(users or copied) if users or copied.exists() else new_card(title)


def add_card_and_report(
    report: Report, plan: Plan, job: Job, staged: StagedOutput
) -> tuple[StagedOutput, list[Finding]]:
    """A card that cannot be extended is left as it is, with a warning."""
    folder, public = staged.drafter.path, _public_report(report, plan, job, staged)
    for format, file in REPORT_FILES.items():
        (folder / file).write_bytes(render(public, format).encode())
    findings, users = [], _users_card(staged.drafter.destination)
    try:
        card = _card_to_extend(staged, users, title=str(public.name).rpartition("/")[2])
        (folder / CARD_FILE).write_bytes(with_our_section(card, public, base_model=base_model_of(job)).encode())
    except EaglekitError as error:
        message = f"The model card has no section of eaglekit's: {error.finding.message}"
        findings.append(Finding(Code.NOT_FOR_THE_HUB, message, "warning", fix=error.finding.fix))
    else:
        staged = replace(staged, extended=frozenset([CARD_FILE] if users else []))
        if not card.data.get("base_model"):
            message = "The model card names no base_model, since the target is a folder."
            findings.append(
                Finding(Code.NOT_FOR_THE_HUB, message, "warning", fix="State publish.base_model in the recipe.")
            )
    list_again(folder, without=staged.extended)
    return staged, findings


def upload_step(job: Job, output: Path) -> NextStep:
    repository = job.publish.repository or last_part(output)
    return NextStep("upload it", shlex.join(["hf", "upload", repository, local(os.path.relpath(output)).name, "."]))
