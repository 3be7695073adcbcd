"""Hypotheses are picked on half of the prompts, and must also hold on the other half."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from eaglekit.drafters.proposer import Proposer
from eaglekit.drafters.spec.footprint import Footprint, while_diagnosed
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.tensors import map_blocks
from eaglekit.measure.diagnosis.evidence import LOW_LENGTH
from eaglekit.measure.diagnosis.scores import Slots
from eaglekit.measure.metrics import Acceptance, length_of, summarise
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches
from eaglekit.measure.replay.memory import within_memory
from eaglekit.measure.replay.replayer import Replayer
from eaglekit.measure.speedup import with_acceptance
from eaglekit.measure.tally import Measurement, repeated_conversations, request_digests
from eaglekit.nn.device import Placement
from eaglekit.progress import Progress
from eaglekit.recording.source import TraceSource
from eaglekit.trace.records import Recording, Trace

_LEAST_SLOTS = 32
_HEATS = (48, 256)  # slots
_PART = 1024  # slots of one half
_MOST_PARTS = 5
_MOST_OF_ONE = 128  # slots of an answer, where there are answers enough


@dataclass(frozen=True, slots=True)
class Trial:
    acceptance: Acceptance | None
    held_out_length: float

    @property
    def length(self) -> float:
        return length_of(self.acceptance) or 1.0

    def improves_on(self, before: "Trial") -> bool:
        """Some reading always suits a useless drafter a little better, but is no repair."""
        least_ratio = 1.005 if self.length >= LOW_LENGTH else 1.05
        return self.length > before.length * least_ratio


def _slot_count(recordings: Sequence[Recording]) -> int:
    return sum(recording.answer.output_tokens - 1 for recording in recordings)


def _shortened(recording: Recording, output_tokens: int) -> Recording:
    answer = replace(recording.answer, output_tokens=min(output_tokens, recording.answer.output_tokens))
    rows, _, hidden_size = recording.hidden_states.shape
    slots = answer.prompt_tokens + answer.output_tokens - 2
    hidden_states = map_blocks(
        recording.hidden_states, lambda block: block[:, :slots], shape=(rows, slots, hidden_size)
    )
    return replace(recording, answer=answer, hidden_states=hidden_states)


def _sampled(recordings: Sequence[Recording], count: int) -> list[Recording]:
    """About so many slots, from the first recordings; and from several answers however few."""
    each = max(min(count // 4, _MOST_OF_ONE), math.ceil(count / len(recordings)))
    chosen, left = [], count
    for recording in recordings:
        if left > 0:
            chosen.append(_shortened(recording, each + 1))
            left -= _slot_count(chosen[-1:])
    return chosen


def _parts(recordings: Sequence[Recording]) -> list[list[Recording]]:
    parts: list[list[Recording]] = []
    while recordings and len(parts) < _MOST_PARTS:
        parts.append(_sampled(recordings, _PART))
        recordings = recordings[len(parts[-1]) :]
    return parts


def expect_diagnosis(source: TraceSource, footprint: Footprint) -> None:
    """Before the source is opened. The target may run again beside the drafter, on everyday text."""
    source.budget.proposers, source.budget.is_beside_target = [while_diagnosed(footprint)], True


def diagnosing_placement(source: TraceSource, trace: Trace) -> Placement:
    """Raises if the limits on memory cannot be kept."""
    budget, placement = source.budget, source.replay_placement
    budget.require_for_replay(placement, trace.recordings)
    return budget.placed(budget.proposers[0], placement)


class Halves:
    """Samples of both, the shortest prompts first. A repeated prompt is left out: it would confirm what was picked on
    its twin."""

    def __init__(self, trace: Trace, placement: Placement, footprint: Footprint) -> None:
        repeats = repeated_conversations(request_digests(trace.recordings, trace.identity))
        distinct = sorted({recording.answer.conversation for recording in trace.recordings} - repeats.keys())
        by_length = sorted(trace.recordings, key=lambda recording: recording.answer.prompt_tokens)
        picking, held_out = (
            [each for each in by_length if each.answer.conversation in half and each.answer.output_tokens > 1]
            for half in (set(distinct[::2]), set(distinct[1::2]))
        )
        if min(_slot_count(picking), _slot_count(held_out)) < _LEAST_SLOTS:
            message = "There are too few prompts or tokens to pick a reading on some and confirm it on others."
            raise EaglekitError(Code.UNDECIDED, message, "Use at least 16 prompts of 64 new tokens.")

        # Every layer's hidden states are kept for the next hypothesis, if they fit beside the drafter to come.
        sampled = sum(each.slot_count for half in (picking, held_out) for part in _parts(half) for each in part)
        kept_bytes = 2 * sampled * len(trace.layer_ids) * trace.target.hidden_size * placement.dtype.itemsize
        keeps = kept_bytes <= placement.working_bytes(placement.device, besides=placement.reserved)
        weight_bytes = int(footprint.held * placement.dtype.itemsize)

        def slots(recordings: Sequence[Recording]) -> Slots:
            planned = plan_replay_batches(recordings, placement)
            batches = within_memory(planned, footprint, placement, besides=weight_bytes + keeps * kept_bytes)
            return tuple(ReplayBatch(batch, trace.layer_ids, placement, keeps=keeps) for batch in batches)

        self.prompts = len(distinct)
        self.picking, self.held_out = (list(map(slots, _parts(half))) for half in (picking, held_out))
        self.heats = [slots(_sampled(picking, size)) for size in _HEATS if 2 * size <= _slot_count(picking)]
        self.heats.append(self.picking[0])
        self._recordings, self._held_out_keys = trace.recordings, {each.answer.key for each in held_out}

    @property
    def part_count(self) -> int:
        return max(len(self.picking), len(self.held_out))

    def commonest_tokens(self, count: int) -> list[int]:
        """Of the sampled answers."""
        batches = (batch for part in (*self.picking, *self.held_out) for batch in part)
        outputs = Counter(token for batch in batches for each in batch.recordings for token in each.output_ids())
        return [token for token, _ in outputs.most_common(count)]

    def trial(self, replayer: Replayer, model: Proposer, progress: Progress) -> Trial:
        """On the whole trace, as `validate` measures."""
        deployment, tally = replayer.deployment, replayer.replay(model, self._recordings, progress)
        of_held_out = [rounds for rounds in tally.rounds(deployment.k) if rounds.answer.key in self._held_out_keys]
        acceptance = with_acceptance(Measurement(tally=tally), model.spec.cost, deployment).acceptance
        if acceptance and replayer.only_k and not model.spec.one_replay_gives_every_k:
            acceptance = replace(acceptance, by_k=(), best_k=None)
        return Trial(acceptance, length_of(summarise(of_held_out, deployment.k)) or 1.0)
