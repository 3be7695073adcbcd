"""What the drafter's first guesses point to when no reading of it helps."""

from collections.abc import Iterator
from dataclasses import dataclass

from eaglekit.findings import Code, Finding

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


def explain_evidence(evidence: Evidence, length: float) -> Iterator[Finding]:
    low, outside = length < LOW_LENGTH, 1 - evidence.in_vocabulary
    guesses = (
        f"gives its first choice {evidence.confidence:.0%} on average and is right {evidence.accuracy:.0%} of the time"
    )
    if outside > 0.25:
        message = f"{outside:.0%} of the target's tokens lie outside the draft vocabulary."
        yield Finding(Code.OUTSIDE_VOCABULARY, message, "error" if low and outside > 0.5 else "warning")
    if evidence.stale_map:
        message = (
            f"The evidence points to a stale map: the head's rows are right {evidence.accuracy:.0%} of the time under "
            f"d2t's ids, but {evidence.relabelled_accuracy:.0%} under ids learnt from other prompts."
        )
        yield Finding(Code.MAP_STALE, message)
    elif low and outside <= 0.5 and evidence.confidence < 0.1:
        yield Finding(Code.NO_READING_HELPS, f"The evidence points to untrained weights: the drafter {guesses}.")
    elif (low and outside <= 0.5) or evidence.accuracy < 0.5 * evidence.confidence * evidence.in_vocabulary:
        message = f"The evidence points to another target, or to one untrained tensor: the drafter {guesses}."
        yield Finding(Code.NO_READING_HELPS, message, "error" if low else "warning")
