"""Replay only the rounds that decoding reaches. For a block drafter each one costs a pass over a whole block."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from eaglekit.files.dtypes import Array
from eaglekit.measure.replay_batch import ReplayBatch, within_known

_UNKNOWN = -1


def reached_runs(batch: ReplayBatch, ks: Sequence[int], runs_of: Callable[[Tensor], Tensor]) -> Tensor:
    """A run for each of the batch's `round_slots`, which is 0 where no chain of any of these lengths comes.

    `runs_of` gives those of some rounds, by their ascending places among the `round_slots`."""
    counts = [recording.answer.output_tokens - 1 for recording in batch.recordings]
    most_known = np.concatenate(
        [within_known(recording, [max(ks)] * count) for recording, count in zip(batch.recordings, counts, strict=True)]
    )
    # Each request walks its rounds once for each k.
    ends = np.tile(np.cumsum(counts), len(ks))
    places = ends - np.tile(counts, len(ks))
    lengths = np.repeat(ks, len(counts))
    runs: Array = np.full(sum(counts), _UNKNOWN)
    while len(places):
        wanted = np.unique(places[runs[places] == _UNKNOWN])
        if len(wanted):
            runs[wanted] = np.minimum(runs_of(batch.placement.integers(wanted)).tolist(), most_known[wanted])
        places = places + np.minimum(runs[places], lengths) + 1
        places, ends, lengths = (column[places < ends] for column in (places, ends, lengths))
    return batch.placement.integers(runs.clip(min=0))
