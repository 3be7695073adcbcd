"""Recordings on the device, in batches. Slot t of a request pairs its hidden states at t with its token t + 1."""

import copy
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.formats.torch import to_torch
from eaglekit.io.tensors import Array, from_array
from eaglekit.nn.buckets import key_length
from eaglekit.nn.device import ByDevice, Placement
from eaglekit.trace.records import Recording

_SLOTS_AT_ONCE = ByDevice(cpu=2048, accelerator=32768)
_SLOTS_ROUND_BY_ROUND = ByDevice(cpu=16384, accelerator=131072)  # a pass then has one slot of each request


def plan_replay_batches(
    recordings: Sequence[Recording], placement: Placement, most_rows: int | None = None, *, round_by_round: bool = False
) -> Iterator[list[Recording]]:
    """By length, so that little is padded. An answer of one token has no round, and is left out."""
    with_rounds = [recording for recording in recordings if recording.answer.output_tokens > 1]
    most_slots = (_SLOTS_ROUND_BY_ROUND if round_by_round else _SLOTS_AT_ONCE).on(placement)
    batch: list[Recording] = []
    for recording in sorted(with_rounds, key=lambda recording: recording.slot_count):
        padded_slots = (len(batch) + 1) * recording.slot_count
        if batch and (padded_slots > most_slots or len(batch) == most_rows):
            yield batch
            batch = []
        batch.append(recording)
    if batch:
        yield batch


def _multimodal_positions(recording: Recording) -> Array:
    """[3, slots]. Past the prompt, text counts on from the largest."""
    prompt = recording.positions.array() if recording.positions else np.zeros((3, 1), np.int32)
    later = prompt.max() + 1 + np.arange(max(0, recording.slot_count - prompt.shape[1]))
    return np.concatenate([prompt, np.tile(later, (3, 1))], axis=1)[:, : recording.slot_count]


class ReplayBatch:
    """The slots of several recordings, one request after another. It serves any number of drafters.

    Unless it `keeps` the hidden states, it reads them for each."""

    def __init__(
        self, recordings: Sequence[Recording], layer_ids: Sequence[int], placement: Placement, *, keeps: bool = True
    ) -> None:
        self.recordings = recordings
        self.placement = placement
        self._layer_ids = list(layer_ids)
        self._hidden_states: dict[int, Tensor] = {}
        self._keeps = keeps
        self._order: Tensor | None = None  # of the slots whose hidden states it gives

        lengths = [recording.slot_count for recording in recordings]
        tokens = [recording.tokens.array() for recording in recordings]
        request = np.repeat(np.arange(len(lengths)), lengths)
        index = np.concatenate([np.arange(length) for length in lengths])
        prompt_length = np.array([recording.answer.prompt_tokens for recording in recordings])[request]
        first_token = np.cumsum([0, *map(len, tokens)])[request]

        self.longest = key_length(max(lengths), placement)
        self._tokens = placement.integers(np.concatenate(tokens))
        # For each slot:
        self.request = placement.integers(request)
        self.index = placement.integers(index)  # its t
        self.token_index = placement.integers(first_token + index)  # of its token t, among all the requests' tokens
        self.output_index = placement.integers(index + 2 - prompt_length)  # of the output token that it predicts
        # The slots from which a round can start.
        self.round_slots = placement.integers(np.flatnonzero(index >= prompt_length - 1))

    def tokens(self) -> Tensor:
        return self._tokens[self.token_index]

    def following_tokens(self) -> Tensor:
        return self._tokens[self.token_index + 1]

    def true_tokens(self, slots: Tensor, level: int) -> Tensor:
        """What these slots should draft at this level. Level -1 is the token that the target chose last."""
        return self._tokens[self.token_index[slots] + 2 + level]

    def hidden_states(self, layer_id: int) -> Tensor:
        """The host only reads and checks each request's, several at a time. They are joined and cast on the device."""
        if layer_id not in self._hidden_states:
            row = self._layer_ids.index(layer_id)
            with ThreadPoolExecutor(torch.get_num_threads()) as readers:
                arrays = readers.map(lambda recording: recording.hidden_states.read(row, row + 1)[0], self.recordings)
                parts = [self.placement.sent(to_torch(from_array(array))) for array in arrays]
            self._hidden_states[layer_id] = torch.cat(parts).to(self.placement.dtype)
        states = self._hidden_states[layer_id] if self._keeps else self._hidden_states.pop(layer_id)
        return states if self._order is None else states[self._order]

    def with_shuffled_hidden_states(self) -> "ReplayBatch":
        """Each slot gets those of another."""
        shuffled = copy.copy(self)
        shuffled._order = self.placement.integers(np.random.default_rng(0).permutation(len(self.index)))
        return shuffled

    def positions(self, *, multimodal: bool) -> Tensor:
        if not multimodal or not any(recording.positions for recording in self.recordings):
            return self.index
        return self.placement.integers(np.concatenate(list(map(_multimodal_positions, self.recordings)), axis=1))

    def by_request(self, values: Tensor) -> Iterator[tuple[Recording, list[Any]]]:
        """Split one value for each of `round_slots`."""
        parts = values.cpu().split([recording.answer.output_tokens - 1 for recording in self.recordings])
        for recording, part in zip(self.recordings, parts, strict=True):
            yield recording, part.tolist()


def within_known(recording: Recording, runs: list[int]) -> list[int]:
    """A draft past what is known of a logged answer, or past the end of a grammar, counts as rejected."""
    known = recording.answer.acceptable_tokens
    return runs if known is None else [min(run, known - 1 - slot) for slot, run in enumerate(runs)]
