"""What a diagnosis found, and what the evidence points to when no reading of the weights helps. It needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from eaglekit.findings import Code, Finding, Severity, as_warning, listing
from eaglekit.measure.metrics import Acceptance
from eaglekit.options import Overrides

LOW_LENGTH = 1.15
_MUCH_OUTSIDE = 0.25  # of the target's tokens, outside the draft vocabulary
_LEAST_STATE_GAIN = 0.3  # nats for each token
_LEAST_SKILL = 0.03  # of first guesses


class Cause(StrEnum):
    MISREAD = "misread"
    STALE_MAP = "stale-map"
    UNTRAINED = "untrained"
    OTHER_TARGET = "other-target"
    UNFAMILIAR_TEXT = "unfamiliar-text"
    WEAK = "weak"


@dataclass(frozen=True, slots=True)
class Evidence:
    """The first four are shares of held-out tokens, for the first draft of each slot."""

    in_vocabulary: float
    confidence: float  # the drafter's mean probability for its own choice
    accuracy: float
    relabelled_accuracy: float  # had each row stood for the token that it most often preceded on the other prompts
    state_gain: float = 0.0  # nats for each token that it loses when the target's states are shuffled
    random_weights: tuple[str, ...] = ()  # of fc and the head, those that cannot be told from noise
    is_everyday_text: bool = False  # the prompts are the built-in ones
    everyday_length: float | None = None  # otherwise its acceptance length on some of those, if that was measured

    @property
    def stale_map(self) -> bool:
        """Even noise follows its input, so relabelling helps it; but noise is not sure of itself."""
        return self.confidence > 0.15 and self.relabelled_accuracy > max(3 * self.accuracy, 0.4 * self.confidence, 0.1)

    @property
    def uses_states(self) -> bool:
        return self.state_gain > _LEAST_STATE_GAIN

    @property
    def is_overconfident(self) -> bool:
        return self.accuracy < 0.5 * self.confidence * self.in_vocabulary

    @property
    def lacks_vocabulary(self) -> bool:
        return 1 - self.in_vocabulary > _MUCH_OUTSIDE


def _is_the_text(evidence: Evidence, length: float) -> bool:
    """A run on everyday text settles it. Without one, a drafter that has some skill gets the benefit of the doubt."""
    everyday = evidence.everyday_length
    if everyday is not None:
        return everyday >= LOW_LENGTH and everyday - 1 > 2 * (length - 1)
    if evidence.lacks_vocabulary:
        return evidence.uses_states or evidence.in_vocabulary < 0.5
    has_skill = evidence.uses_states and evidence.accuracy >= _LEAST_SKILL
    return has_skill and not evidence.is_everyday_text


def likeliest_cause(evidence: Evidence, length: float) -> Cause | None:
    is_low = length < LOW_LENGTH
    if is_low and evidence.random_weights and not evidence.uses_states:
        return Cause.UNTRAINED
    if evidence.stale_map:
        return Cause.STALE_MAP
    if not (is_low or evidence.is_overconfident):
        return None
    if _is_the_text(evidence, length):
        return Cause.UNFAMILIAR_TEXT
    if evidence.is_overconfident or not evidence.uses_states:
        return Cause.OTHER_TARGET
    return Cause.WEAK


def _guessing(evidence: Evidence) -> str:
    return f"It is {evidence.confidence:.0%} sure of its first guess, and right {evidence.accuracy:.0%} of the time."


def _stale_map(evidence: Evidence) -> Finding:
    message = (
        f"The evidence points to a stale map: the head's rows are right {evidence.accuracy:.0%} of the time under "
        f"d2t's ids, but {evidence.relabelled_accuracy:.0%} under ids learnt from other prompts."
    )
    return Finding(Code.MAP_STALE, message)


def _untrained(evidence: Evidence) -> Finding:
    message = f"The evidence points to untrained weights: {listing(evidence.random_weights)} cannot be told from noise."
    return Finding(Code.NEVER_TRAINED, f"{message} {_guessing(evidence)}")


def _other_target(evidence: Evidence, severity: Severity) -> Finding:
    effect = "mislead it" if evidence.uses_states else "tell it no more than shuffled ones do"
    message = f"The evidence points to another target: this one's states {effect}. {_guessing(evidence)}"
    if evidence.everyday_length is not None:
        message += f" On everyday prompts it reaches only {evidence.everyday_length:.2f} too."
    return Finding(Code.OTHER_TARGET, message, severity)


def _unfamiliar_text(evidence: Evidence, length: float, severity: Severity) -> Finding:
    message = "This text is unlike the drafter's training"
    if evidence.everyday_length is None:
        message += f", it seems: the target's states do help it, but it reaches only {length:.2f}."
    else:
        message += f": it reaches {length:.2f} here, but {evidence.everyday_length:.2f} on everyday prompts."
    return Finding(Code.UNFAMILIAR_TEXT, message, severity)


def _outside_vocabulary(evidence: Evidence, severity: Severity) -> Finding:
    outside = 1 - evidence.in_vocabulary
    message = f"This text is unlike the drafter's training: {outside:.0%} of the target's tokens cannot be drafted."
    return Finding(Code.OUTSIDE_VOCABULARY, message, severity)


def explain_evidence(evidence: Evidence, length: float) -> Iterator[Finding]:
    """The most likely cause comes first."""
    cause = likeliest_cause(evidence, length)
    severity: Severity = "error" if length < LOW_LENGTH else "warning"
    if cause is Cause.STALE_MAP:
        yield _stale_map(evidence)
    if cause is Cause.UNTRAINED:
        yield _untrained(evidence)
    if cause is Cause.OTHER_TARGET:
        yield _other_target(evidence, severity)
    if cause is Cause.UNFAMILIAR_TEXT and (evidence.everyday_length or not evidence.lacks_vocabulary):
        yield _unfamiliar_text(evidence, length, severity)
    if cause in (Cause.UNTRAINED, Cause.OTHER_TARGET):
        yield Finding(Code.NO_READING_HELPS, "No other reading of the weights helps.", severity)
    if cause is Cause.WEAK:
        message = f"The drafter does use this target's states, but gains little from them. {_guessing(evidence)}"
        yield Finding(Code.NO_READING_HELPS, message, fix="Train it further, on this very target.")
    if evidence.lacks_vocabulary:
        yield _outside_vocabulary(evidence, severity if cause in (Cause.UNFAMILIAR_TEXT, None) else "warning")


def too_few_prompts(changes: str, prompts: int, *, beside_a_repair: bool) -> Finding:
    """A repair stands whatever else may be wrong, so beside one it is a warning."""
    also = "also " if beside_a_repair else ""
    message = f"There are too few prompts: these {prompts} neither show nor rule out a fault {also}in {changes}."
    fix = f"Diagnose it again on {max(32, 4 * prompts)} prompts or more, or with longer answers."
    finding = Finding(Code.UNDECIDED, message, fix=fix, undecided=True)
    return as_warning(finding) if beside_a_repair else finding


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    cause: Cause | None
    is_repair: bool  # false for a drafter that is best left alone
    overrides: Overrides  # the user's, with the repair on top
    before: Acceptance | None  # None where the drafter cannot run as its files stand
    after: Acceptance | None
    held_out_before: float | None
    held_out_after: float | None
    likelihood_gain: float | None
    hypotheses_tried: int
    evidence: Evidence
    findings: tuple[Finding, ...]
    is_undecided: bool  # the prompts are too few to show or to rule out some reading
