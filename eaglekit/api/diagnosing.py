"""The diagnose command."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from eaglekit.api.measurement import report_settings
from eaglekit.api.recording import every_boundary
from eaglekit.api.static import open_drafter
from eaglekit.api.summaries import Model, drafter_fingerprint, drafter_summary, target_summary, versions
from eaglekit.api.traces import Ask, measured_versions, open_inputs, prepare, recorded, replay_place
from eaglekit.api.unused import unused_in_measuring
from eaglekit.decode.counters import length_of
from eaglekit.decode.settings import needed_boundaries
from eaglekit.decode.workers import Workers
from eaglekit.diagnosis.diagnose import Outcome, diagnose_drafter
from eaglekit.files.atomic import write_file
from eaglekit.findings import Code, Finding
from eaglekit.outputs.access import Kind, Output, permit, reading, refuse_loss, writing
from eaglekit.progress import Progress, silent
from eaglekit.prompts.read import prompt_file
from eaglekit.recipe.file import changed_values, recipe_text
from eaglekit.recipe.options import Decoding, Overrides, Prompts, Runtime, Serving
from eaglekit.report.record import Diagnosis, Report
from eaglekit.rules.drafter import unmeasurable

_SEARCHABLE = (Code.TAPS_INVALID, Code.HEAD_MISSING)


def _diagnosis(outcome: Outcome, given: Overrides, recipe: Path | None) -> tuple[Diagnosis, list[Finding]]:
    stated = changed_values(given)
    repair = {name: value for name, value in changed_values(outcome.overrides).items() if stated.get(name) != value}
    before, after = length_of(outcome.before), length_of(outcome.after)
    findings = []
    if outcome.changes:
        changes = ", ".join(f"{name}: {value}" for name, value in repair.items())
        rise = f"from {before:.3f} to {after:.3f}" if before else f"to {after:.3f}"
        fix = f"Apply it with `eaglekit convert --recipe`, giving {recipe}." if recipe else ""
        findings.append(Finding(Code.BETTER_READING, f"Read with {changes}, acceptance length rises {rise}.", fix=fix))
    held_out = (outcome.held_out_before, outcome.held_out_after, outcome.likelihood_gain)
    return Diagnosis(
        repair, before, after, *held_out, outcome.readings_tried, outcome.evidence, str(recipe) if recipe else None
    ), findings


def diagnose(
    target: Model | None,
    draft: Model,
    *,
    trace: str | os.PathLike[str] | None = None,
    write_recipe: str | os.PathLike[str] | None = None,
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Replay other readings of the same weights, and report the one that repairs the drafter, or else what the
    evidence points to. `acceptance` is that of the drafter as its files stand."""
    recipe = Path(write_recipe) if write_recipe else None
    inputs = reading(models=(draft, target), files=(trace, prompt_file(prompts), overrides.config))
    permit(inputs + writing(recipe, Kind.REPAIR))
    ask = Ask(prompts, decoding, serving, runtime, progress)
    opened, given, doubts = open_inputs(target, trace, ask)
    trained, static = open_drafter(draft, overrides, opened, download=True)
    static += [*doubts, *unused_in_measuring(decoding)]
    report = Report(
        command="diagnose",
        name=str(draft),
        findings=tuple(static),
        drafter=drafter_summary(trained, draft),
        target=target_summary(opened, given and given.details.get("revision")),
        versions=versions(),
    )
    if any(finding.code not in _SEARCHABLE for finding in unmeasurable(static)):
        return report
    boundaries = every_boundary(opened) if trained.drafter.tap_count else needed_boundaries(trained.drafter, opened)
    max_k = decoding.lookahead()
    with (
        nullcontext((given, None)) if given else recorded(prepare(opened, ask), boundaries, max_k, Workers()) as (
            used,
            _,
        )
    ):
        place = replay_place(used, runtime)
        outcome = diagnose_drafter(trained, overrides, static, used, decoding, place, progress)
    diagnosis, findings = _diagnosis(outcome, overrides, recipe)
    if recipe:
        status = findings[0].message if findings else "No reading is clearly better than the drafter's own."
        text = recipe_text(
            recipe, os.fspath(draft), os.fspath(target) if target else None, outcome.overrides, serving, status
        )
        refuse_loss(Output(recipe, Kind.REPAIR))  # again: the search may have taken hours
        write_file(recipe, text.encode(errors="backslashreplace"))
    narrow = trained.drafter.tap_count and used.lacking(range(opened.layers + 1))
    return replace(
        report,
        findings=(*(f for f in static if f.code is not Code.VALUE_ASSUMED), *findings, *outcome.findings),
        acceptance=outcome.before,
        diagnosis=diagnosis,
        notes=("Only the trace's boundaries were searched; `record --taps all` keeps every one.",) if narrow else (),
        settings=report_settings(used.identity, decoding, place, overrides=changed_values(overrides)),
        fingerprints=used.identity.fingerprints() | {"drafter": drafter_fingerprint(trained)},
        versions=measured_versions(used.details),
    )
