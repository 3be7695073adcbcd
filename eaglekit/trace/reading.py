"""The recordings of a file. Each is made from its line of the index when it is asked for."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from eaglekit.io.fields import Fields
from eaglekit.io.tensors import FLOATS, Array, Tensor
from eaglekit.trace import int8
from eaglekit.trace.checksums import checksum, damaged_trace
from eaglekit.trace.container import Container
from eaglekit.trace.description import read_as, unpacked
from eaglekit.trace.index import LINE, VALUES, Label, Line, is_possible, slot_counts, starts, storage_order
from eaglekit.trace.records import Recording

MISFIT = "its tensors do not match its description"


class StoredRecordings(Sequence[Recording]):
    def __init__(self, file: Container, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are checked as they are read."""
        self._name = file.name
        self.vocab_size: int | None = None  # if it is known, every token is held against it
        self.table = self._formed(tensors, "index", ["U8"], None, LINE.itemsize).array().view(LINE)[:, 0]
        labels = unpacked(self._formed(tensors, "labels", ["U8"], None), file.name)
        self._labels = read_as(tuple[Label, ...], labels, file.name)
        if not len(self.table) or not is_possible(self.table, len(self._labels)):
            raise damaged_trace(file.name, "a request has an impossible number or length")
        self._lines = range(len(self.table))
        self._checksums = self._formed(tensors, "feature_checksums", ["U64"], len(self.table), None).array()
        self.hidden_size = Fields(file.description, file.name).required_size("hidden_size")

        counts = {name: self.table[name] for name in VALUES} | {"slots": slot_counts(self.table) - self.table["shared"]}
        totals = {name: int(each.sum(dtype=np.int64)) for name, each in counts.items()}
        order = storage_order(self.table)
        self._starts = {name: starts(each, order) for name, each in counts.items()}
        self._values = {name: self._formed(tensors, name, [dtype], totals[name]) for name, dtype in VALUES.items()}
        dtype = self._formed(file.tensors, "features.0", [*FLOATS, "U8"], None, None).dtype
        width = int8.slot_bytes(self.hidden_size) if dtype == "U8" else self.hidden_size
        self.layers = [
            self._formed(file.tensors, f"features.{row}", [dtype], totals["slots"], width)
            for row in range(self._checksums.shape[1])
        ]
        if not self.layers:
            raise damaged_trace(file.name, MISFIT)

    def _formed(self, tensors: Mapping[str, Tensor], name: str, dtypes: Sequence[str], *shape: int | None) -> Tensor:
        tensor = tensors.get(name)
        if tensor is None:
            raise damaged_trace(self._name, f"it lacks {name}")
        has_shape = len(shape) == len(tensor.shape) and all(
            wanted in (None, found) for wanted, found in zip(shape, tensor.shape, strict=True)
        )
        if tensor.dtype not in dtypes or not has_shape:
            raise damaged_trace(self._name, MISFIT)
        return tensor

    def _runs(self, line: int, slots: int) -> list[tuple[int, int]]:
        """Where its slots lie in each layer."""
        runs = []
        while slots:
            shared, start = int(self.table["shared"][line]), int(self._starts["slots"][line])
            if slots > shared:
                runs.append((start, start + slots - shared))
            line, slots = int(self.table["parent"][line]), shared
        return runs[::-1] or [(0, 0)]

    def _hidden_states(self, line: int, slots: int) -> Tensor:
        def layer(row: int) -> Array:
            pieces = [self.layers[row].read(*run) for run in self._runs(line, slots)]
            values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            if int(checksum(stored, [values]), 16) != self._checksums[line, row]:
                raise damaged_trace(self._name, f"features.{row} does not match its checksum")
            return values

        def read(start: int, stop: int) -> Array:
            return layer(start)[None] if stop == start + 1 else np.stack([layer(row) for row in range(start, stop)])

        first = self.layers[0]
        stored = Tensor(first.dtype, (len(self.layers), slots, first.shape[1]), read)
        return int8.decoded(stored, self.hidden_size) if first.dtype == "U8" else stored

    def _own_values(self, name: str, line: int, shape: tuple[int, ...]) -> Tensor:
        width = shape[1] if len(shape) > 1 else 1

        def read(start: int, stop: int) -> Array:
            first = int(self._starts[name][line])
            values = self._values[name].read(first + start * width, first + stop * width)
            if name == "tokens" and self.vocab_size and values.view(np.uint32).max(initial=0) >= self.vocab_size:
                raise damaged_trace(self._name, MISFIT)
            return values.reshape(-1, *shape[1:])

        return Tensor(VALUES[name], shape, read)

    def _recording(self, line: int) -> Recording:
        own = Line(*self.table[line].item())
        return Recording(
            answer=own.answer(self._labels[own.label]),
            tokens=self._own_values("tokens", line, (own.tokens,)),
            hidden_states=self._hidden_states(line, own.prompt_tokens + own.output_tokens - 2),
            probabilities=self._own_values("probabilities", line, (own.probabilities,)) if own.probabilities else None,
            positions=self._own_values("positions", line, (3, own.prompt_tokens)) if own.positions else None,
        )

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[Recording]:
        return map(self._recording, self._lines)

    def __getitem__(self, which: Any) -> Any:
        if not isinstance(which, slice):
            return self._recording(self._lines[which])
        chosen = copy.copy(self)
        chosen._lines = self._lines[which]
        return chosen
