"""Recordings as a few long tensors and an index. Only a few requests' hidden states are in memory at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import lru_cache

import numpy as np

from eaglekit.io.tensors import DTYPES, Array, Tensor, floats, from_array, raw_bytes
from eaglekit.io.text import Json
from eaglekit.trace import int8
from eaglekit.trace.beginnings import Beginnings, relative_error
from eaglekit.trace.checksums import checksum
from eaglekit.trace.description import packed
from eaglekit.trace.index import LINE, VALUES, Label, label_of, numbers_of, slot_counts, storage_order
from eaglekit.trace.records import Recording


def _agree(ours: Array, theirs: Array, *, size: int, tolerance: float) -> bool:
    """Of [layers, slots, size], as stored."""
    if raw_bytes(ours).tobytes() == raw_bytes(theirs).tobytes():
        return True
    values = (lambda layer: int8.decode(layer, size)) if ours.dtype == np.uint8 else floats
    errors = (relative_error(values(one), values(other)) for one, other in zip(ours, theirs, strict=True))
    return tolerance > 0 and all(error <= tolerance for error in errors)


def _share_beginnings(
    recordings: Sequence[Recording], tokens: Sequence[bytes], index: Array, tolerance: float
) -> Array:
    """Fills in the index. Gives the checksum of each request's hidden states at each layer, as they will be read.

    Equal tokens are not enough: images stand behind some, and a rotation can depend on the request's length."""
    checksums = np.empty((len(recordings), recordings[0].hidden_states.rows), np.uint64)
    beginnings, last = Beginnings(), np.empty(0)
    keys = [
        b"" if each.answer.images else own[: 4 * each.slot_count] for each, own in zip(recordings, tokens, strict=True)
    ]
    for line in sorted(range(len(keys)), key=keys.__getitem__):
        hidden_states = recordings[line].hidden_states
        stored = int8.stored_form(hidden_states)
        own, shared = stored.array(), beginnings.common(keys[line])
        if shared and _agree(own[:, :shared], last[:, :shared], size=hidden_states.shape[2], tolerance=tolerance):
            own = np.concatenate([last[:, :shared], own[:, shared:]], axis=1)
        else:
            shared = 0
        index["shared"][line], index["parent"][line] = shared, beginnings.add(line, keys[line], shared)
        checksums[line] = [int(checksum(stored, [layer]), 16) for layer in own]
        last = own
    return checksums


def _layer(recordings: Sequence[Recording], index: Array, row: int) -> Tensor:
    """[slots, size]: of each request, those that it does not share. It is read from front to back."""
    ends = np.cumsum(slot_counts(index) - index["shared"])
    form = int8.stored_form(recordings[0].hidden_states)

    @lru_cache(maxsize=1)
    def own_slots(line: int) -> Array:
        own: Array = int8.stored_form(recordings[line].hidden_states).read(row, row + 1)[0, index["shared"][line] :]
        return own

    def read(start: int, stop: int) -> Array:
        first, last = np.searchsorted(ends, [start, stop - 1], side="right")
        pieces = []
        for line in range(first, last + 1):
            own = own_slots(line)
            low = ends[line] - len(own)
            pieces.append(own[max(0, start - low) : stop - low])
        if stop == ends[-1]:
            own_slots.cache_clear()
        return np.concatenate(pieces)

    return Tensor(form.dtype, (int(ends[-1]), form.shape[2]), read)


def request_tensors(
    recordings: Iterable[Recording], tolerance: float
) -> tuple[Json, dict[str, Tensor], dict[str, Tensor]]:
    """Their description, their tensors, and the hidden states by layer. A shared beginning is stored once if its hidden
    states are within this relative error."""
    ordered = sorted(recordings, key=lambda recording: recording.answer.key)
    values = {
        name: [tensor.array().tobytes() if (tensor := getattr(each, name)) else b"" for each in ordered]
        for name in VALUES
    }
    labels: dict[Label, int] = {}
    index = np.empty(len(ordered), LINE)
    for line, recording in enumerate(ordered):
        label = labels.setdefault(label_of(recording.answer), len(labels))
        index[line] = (*numbers_of(recording.answer, label), *(len(values[name][line]) // 4 for name in VALUES), 0, 0)
    checksums = _share_beginnings(ordered, values["tokens"], index, tolerance)
    order = storage_order(index)
    tensors = {
        "index": from_array(index.view(np.uint8).reshape(len(index), -1)),
        "labels": packed(list(map(asdict, labels))),
        "feature_checksums": from_array(checksums),
    }
    for name, dtype in VALUES.items():
        tensors[name] = from_array(np.frombuffer(b"".join(values[name][line] for line in order), DTYPES[dtype]))
    by_length, lines = [ordered[line] for line in order], index[order]
    layers, _, size = ordered[0].hidden_states.shape
    return {"hidden_size": size}, tensors, {f"features.{row}": _layer(by_length, lines, row) for row in range(layers)}
