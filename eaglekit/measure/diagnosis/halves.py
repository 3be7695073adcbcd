"""A hypothesis is picked on half of the prompts, and must be confirmed on the other half."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from eaglekit.drafters.proposer import Proposer
from eaglekit.findings import Code, EaglekitError
from eaglekit.measure.diagnosis.evidence import LOW_LENGTH
from eaglekit.measure.diagnosis.likelihood import Slots, gain, log_likelihoods
from eaglekit.measure.metrics import Acceptance, length_of, summarise
from eaglekit.measure.replay.replayer import Replayer
from eaglekit.measure.speedup import with_acceptance
from eaglekit.measure.tally import Measurement, repeated_conversations, request_digests
from eaglekit.trace.records import Recording, RequestKey, Trace

MOST_SLOTS = 2560
_LEAST_SLOTS = 32
_LEAST_CONFIRMED_GAIN = 0.015  # nats for each token, and three standard errors, on the held-out prompts


@dataclass(frozen=True, slots=True)
class Trial:
    acceptance: Acceptance | None
    held_out_length: float

    @property
    def length(self) -> float:
        return length_of(self.acceptance) or 1.0

    def improves_on(self, before: "Trial") -> bool:
        """A hypothesis that only makes a broken drafter less sure of itself is likelier, but no repair."""
        least_ratio = 1.005 if self.length >= LOW_LENGTH else 1.05
        return self.length > before.length * least_ratio


def trial(
    replayer: Replayer, model: Proposer, recordings: Sequence[Recording], held_out: Collection[RequestKey]
) -> Trial:
    deployment, tally = replayer.deployment, replayer.replay(model, recordings)
    of_held_out = [rounds for rounds in tally.rounds(deployment.k) if rounds.answer.key in held_out]
    acceptance = with_acceptance(Measurement(tally=tally), model.spec.cost, deployment).acceptance
    return Trial(acceptance, length_of(summarise(of_held_out, deployment.k)) or 1.0)


def confirmed_gain(better: Proposer, worse: Proposer, held_out: Slots, steps: int) -> float | None:
    found = gain(log_likelihoods(better, held_out, steps), log_likelihoods(worse, held_out, steps))
    return found.mean if found.mean > max(_LEAST_CONFIRMED_GAIN, 3 * found.error) else None


def slot_count(recordings: Sequence[Recording]) -> int:
    return sum(recording.answer.output_tokens - 1 for recording in recordings)


def halves(trace: Trace) -> tuple[list[Recording], list[Recording]]:
    """A repeated prompt is left out: it would confirm what was picked on its twin."""
    repeats = repeated_conversations(request_digests(trace.recordings, trace.identity))
    distinct = sorted({recording.answer.conversation for recording in trace.recordings} - repeats.keys())
    picking, held_out = (
        [recording for recording in trace.recordings if recording.answer.conversation in half]
        for half in (set(distinct[::2]), set(distinct[1::2]))
    )
    if min(slot_count(picking), slot_count(held_out)) < _LEAST_SLOTS:
        message = "There are too few prompts or tokens to pick a reading on some and confirm it on others."
        raise EaglekitError(Code.UNDECIDED, message, "Use at least 16 prompts of 64 new tokens.")
    return picking, held_out
