"""The parts of a report that describe a diagnosis."""

from pathlib import Path

from eaglekit.diagnosis.outcome import Outcome
from eaglekit.findings import Code, Finding
from eaglekit.measure.counters import length_of
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import Overrides
from eaglekit.report.record import Diagnosis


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
    )


def repair_finding(diagnosis: Diagnosis) -> Finding:
    before, after = diagnosis.acceptance_length_before, diagnosis.acceptance_length_after
    changes = ", ".join(f"{name}: {value}" for name, value in diagnosis.overrides.items())
    rise = f"from {before:.3f} to {after:.3f}" if before else f"to {after:.3f}"
    fix = f"Apply it with `eaglekit convert --recipe`, giving {diagnosis.recipe}." if diagnosis.recipe else ""
    return Finding(Code.BETTER_READING, f"Read with {changes}, acceptance length rises {rise}.", fix=fix)
