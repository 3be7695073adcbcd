"""The parts of a report that describe a diagnosis."""

from dataclasses import replace
from pathlib import Path

from eaglekit.diagnosis.evidence import Cause
from eaglekit.diagnosis.outcome import Outcome
from eaglekit.files.training_run import run_around
from eaglekit.findings import Code, Finding
from eaglekit.measure.counters import length_of
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import Options, Overrides
from eaglekit.report.next_steps import Given, new_folder, spelled
from eaglekit.report.record import Diagnosis, NextStep


def diagnosis_summary(outcome: Outcome, given: Overrides, recipe: Path | None) -> Diagnosis:
    stated = changed_values(given)
    return Diagnosis(
        overrides={
            name: value for name, value in changed_values(outcome.overrides).items() if stated.get(name) != value
        },
        acceptance_length_before=length_of(outcome.before),
        acceptance_length_after=length_of(outcome.after),
        held_out_before=outcome.held_out_before,
        held_out_after=outcome.held_out_after,
        likelihood_gain=outcome.likelihood_gain,
        readings_tried=outcome.hypotheses_tried,
        evidence=outcome.evidence,
        recipe=str(recipe) if recipe else None,
        cause=outcome.cause,
    )


def repair_finding(diagnosis: Diagnosis) -> Finding:
    before, after = diagnosis.acceptance_length_before, diagnosis.acceptance_length_after
    changes = ", ".join(f"{name}={spelled(value)}" for name, value in diagnosis.overrides.items())
    rise = f"from {before:.3f} to {after:.3f}" if before else f"to {after:.3f}"
    fix = f"Apply it with `eaglekit convert --recipe`, giving {diagnosis.recipe}." if diagnosis.recipe else ""
    return Finding(Code.BETTER_READING, f"Read with {changes}, acceptance length rises {rise}.", fix=fix)


def step_after(outcome: Outcome, given: Given, *, named_target: str | None) -> NextStep:
    """The repair, or the command that would confirm the cause."""
    repaired = replace(given, options=replace(given.options, overrides=outcome.overrides))
    if outcome.cause is Cause.MISREAD:
        return repaired.converting("write the repaired drafter", out=new_folder(given.draft, "repaired"))
    if outcome.cause is Cause.UNFAMILIAR_TEXT and not outcome.evidence.is_everyday_text:
        return NextStep("measure it on everyday prompts, to compare", given.command("validate"))
    if outcome.cause is Cause.OTHER_TARGET and named_target:
        return NextStep(
            "measure it on the target that it names", replace(given, target=named_target).command("validate")
        )
    if outcome.cause in (Cause.UNTRAINED, Cause.WEAK) and (run := run_around(given.draft)):
        return NextStep("compare it with the checkpoints beside it", replace(given, draft=run).command("validate"))
    if outcome.cause is None:
        return given.checking()
    inspecting = Given(given.draft, None, Options(overrides=given.options.overrides))
    return NextStep("hold what the files say against how it was trained", inspecting.command("inspect", "--verbose"))
