"""From a search's verdict to the outcome: a repair must also raise the acceptance length on the whole trace."""

from collections.abc import Callable
from dataclasses import dataclass

from eaglekit.findings import Code
from eaglekit.measure.diagnosis.evidence import (
    LOW_LENGTH,
    Cause,
    Evidence,
    Outcome,
    explain_evidence,
    likeliest_cause,
    too_few_prompts,
)
from eaglekit.measure.diagnosis.halves import Trial
from eaglekit.measure.diagnosis.hypotheses import Hypothesis
from eaglekit.measure.diagnosis.search import Search
from eaglekit.options import Overrides


@dataclass(frozen=True, slots=True, kw_only=True)
class Confirmed:
    search: Search
    best: Hypothesis
    before: Trial
    after: Trial
    likelihood_gain: float | None  # on the held-out prompts; None if nothing beats the start
    in_doubt: tuple[str, ...]  # the options in which a fault is neither shown nor ruled out
    is_withheld: bool  # some reading is far better, though it is not known which


def confirm(search: Search, start: Hypothesis, measure: Callable[[Hypothesis], Trial]) -> Confirmed:
    verdict = search.verdict()
    best, other, likelihood_gain = start, verdict.undecided, None
    before = after = measure(start)
    if verdict.repair != start:
        gained = search.compared(verdict.repair, start)
        repaired = measure(verdict.repair)
        if repaired.improves_on(before):
            best, after, likelihood_gain = verdict.repair, repaired, gained.held_out
        elif gained.may_matter and repaired.length >= LOW_LENGTH and search.halves.part_count == 1:
            other = verdict.repair
    in_doubt = () if other is None else tuple(name for name in {**best, **other} if other.get(name) != best.get(name))
    return Confirmed(
        search=search,
        best=best,
        before=before,
        after=after,
        likelihood_gain=likelihood_gain,
        in_doubt=in_doubt,
        is_withheld=other is not None and search.compared(other, best).is_shown,
    )


def outcome_of(found: Confirmed, evidence: Evidence) -> Outcome:
    """Without the repair. While a reading is in doubt, only what lies in the weights or the vocabulary is said."""
    cause, findings = likeliest_cause(evidence, found.after.length), [*explain_evidence(evidence, found.after.length)]
    is_misread = found.likelihood_gain is not None
    is_in_doubt = found.is_withheld or (bool(found.in_doubt) and cause not in (Cause.UNTRAINED, Cause.STALE_MAP))
    if is_in_doubt:
        doubt = too_few_prompts(" or ".join(found.in_doubt), found.search.halves.prompts, beside_a_repair=is_misread)
        cause, findings = None, [doubt, *(each for each in findings if each.code is Code.OUTSIDE_VOCABULARY)]
    return Outcome(
        cause=Cause.MISREAD if is_misread else cause,
        is_repair=False,
        overrides=Overrides(),
        before=found.before.acceptance,
        after=found.after.acceptance,
        held_out_before=found.before.held_out_length,
        held_out_after=found.after.held_out_length,
        likelihood_gain=found.likelihood_gain,
        hypotheses_tried=len(found.search.tried),
        evidence=evidence,
        findings=tuple(findings),
        is_undecided=is_in_doubt and not is_misread,
    )
