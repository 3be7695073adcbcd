"""The parts of a report that describe a diagnosis."""

from dataclasses import replace
from pathlib import Path

from eaglekit.findings import Code, Finding
from eaglekit.io.formats.training_run import run_around
from eaglekit.measure.diagnosis.evidence import Cause, Outcome
from eaglekit.measure.metrics import length_of
from eaglekit.options import Options, Overrides, changed_values
from eaglekit.report.next_steps import Invocation, new_folder, spelled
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


def step_after(outcome: Outcome, given: Invocation, *, named_target: str | None) -> NextStep:
    """The repair, or the command that would confirm the cause."""
    repaired = replace(given, options=replace(given.options, overrides=outcome.overrides))
    if outcome.cause is Cause.MISREAD:
        return repaired.converting("write the repaired drafter", out=new_folder(given.draft, "repaired"))
    given = replace(given, options=replace(given.options, as_trained=True))  # the cause is not an engine
    if outcome.cause is Cause.UNFAMILIAR_TEXT and not outcome.evidence.is_everyday_text:
        prompts = replace(given.options.prompts, file=None, answers=None, all_turns=False, system=None)
        everyday = replace(given, options=replace(given.options, prompts=prompts), trace=None)
        return everyday.measuring("measure it on everyday prompts, to compare")
    if outcome.cause is Cause.OTHER_TARGET and named_target:
        runtime = replace(given.options.runtime, trust_remote_code=False)  # that was granted to another target
        named = replace(given, target=named_target, options=replace(given.options, runtime=runtime), trace=None)
        return named.measuring("measure it on the target that it names")
    if outcome.cause in (Cause.UNTRAINED, Cause.WEAK) and (run := run_around(given.draft)):
        return replace(given, draft=run).measuring("compare it with the checkpoints beside it")
    if outcome.cause is None:
        return given.checking()
    inspecting = Invocation(given.draft, None, Options(overrides=given.options.overrides))
    return inspecting.step("hold what the files say against how it was trained", "inspect", "--verbose")
