"""What the drafter's first guesses point to when no reading of it helps."""

from collections.abc import Iterator
from dataclasses import dataclass

from eaglekit.findings import Code, Finding, Severity

LOW_LENGTH = 1.15


@dataclass(frozen=True, slots=True)
class Evidence:
    """Shares of held-out tokens, for the first draft of each slot."""

    in_vocabulary: float
    confidence: float  # the drafter's mean probability for its own choice
    accuracy: float
    relabelled_accuracy: float  # had each row stood for the token that it most often preceded on the other prompts

    @property
    def stale_map(self) -> bool:
        """Even noise follows its input, so relabelling helps it; but noise is not sure of itself."""
        return self.confidence > 0.15 and self.relabelled_accuracy > max(3 * self.accuracy, 0.4 * self.confidence, 0.1)


def _stale_map(evidence: Evidence) -> Finding:
    message = (
        f"The evidence points to a stale map: the head's rows are right {evidence.accuracy:.0%} of the time under "
        f"d2t's ids, but {evidence.relabelled_accuracy:.0%} under ids learnt from other prompts."
    )
    return Finding(Code.MAP_STALE, message)


def _no_reading_helps(evidence: Evidence, cause: str, severity: Severity) -> Finding:
    message = (
        f"The evidence points to {cause}: the drafter gives its first choice {evidence.confidence:.0%} on average "
        f"and is right {evidence.accuracy:.0%} of the time."
    )
    return Finding(Code.NO_READING_HELPS, message, severity)


def explain_evidence(evidence: Evidence, acceptance_length: float) -> Iterator[Finding]:
    is_low = acceptance_length < LOW_LENGTH
    outside = 1 - evidence.in_vocabulary
    is_unfamiliar = outside > 0.25
    if is_unfamiliar:
        message = f"This text is unlike the drafter's training: {outside:.0%} of the target's tokens cannot be drafted."
        yield Finding(Code.OUTSIDE_VOCABULARY, message, "error" if is_low else "warning")

    # On unfamiliar text a sound drafter is unsure and often wrong, but unlike noise not always.
    is_unexplained = is_low and (not is_unfamiliar or (outside <= 0.5 and evidence.accuracy < 0.01))
    is_overconfident = not is_unfamiliar and evidence.accuracy < 0.5 * evidence.confidence * evidence.in_vocabulary
    if evidence.stale_map:
        yield _stale_map(evidence)
    elif is_unexplained and evidence.confidence < 0.1:
        yield _no_reading_helps(evidence, "untrained weights", "error")
    elif is_unexplained or is_overconfident:
        yield _no_reading_helps(
            evidence, "another target, or to one untrained tensor", "error" if is_low else "warning"
        )
