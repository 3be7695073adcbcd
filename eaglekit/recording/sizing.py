"""Before a recording or a stage of one: what it will take of disk and memory, and whether there is that much."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from eaglekit.drafters.spec.footprint import head_reading_bytes, model_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.nn import memory
from eaglekit.nn.device import Placement, memory_limits
from eaglekit.nn.memory import Need
from eaglekit.options import Options
from eaglekit.prompts.conversation import Conversation
from eaglekit.recording.budget import Budget
from eaglekit.recording.disk import Destination, DiskNeed, Place, is_same_disk
from eaglekit.recording.forecast import Forecast
from eaglekit.recording.workers import Workers
from eaglekit.recording.workload import Length, expected_lengths, recorded_length
from eaglekit.target.encode.encoder import Encoder
from eaglekit.target.memory import TargetMemory
from eaglekit.trace.records import Recording
from eaglekit.trace.size import trace_bytes

_SERVED_COPIES = 4  # of one request's hidden states


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizer:
    target: Target
    options: Options
    placement: Placement  # for a server, the host
    dtype: str  # of the hidden states
    encoder: Callable[[], Encoder]  # called only if there is something left to record
    budget: Budget
    is_served: bool = False

    def lengths(self, conversations: Sequence[Conversation], done: Sequence[Recording] = ()) -> list[Length]:
        known = {recording.answer.key: recorded_length(recording) for recording in done}
        for conversation in conversations:
            if any((conversation.index, turn) not in known for turn in range(len(conversation.asked))):
                for length in expected_lengths(conversation, self.encoder()):
                    known.setdefault(length.key, length)
        return list(known.values())

    def _table_bytes(self) -> int:
        """Of a target that is only a config and a tokenizer, as its config has them."""
        target = self.target
        if tables := {target.vocab_weight("embedding"), target.vocab_weight("head")} - {None}:
            return sum(table.nbytes for table in tables if table)
        itemsize = 4 if target.dtype == "float32" else 2
        return (1 if target.ties_embeddings else 2) * target.vocab_size * target.hidden_size * itemsize

    def _download_bytes(self, path: Path) -> int:
        source = self.target.source
        if self.is_served or not source or not is_same_disk(source.fetch("config.json"), path):
            return 0
        return sum(source.size(file) for file in self.target.weight_files() if not source.on_disk(file))

    def disk(
        self,
        lengths: Sequence[Length],
        done: Sequence[Recording],
        *,
        layer_count: int,
        path: Path,
        place: Place,
        workers: Workers,
        reclaimed_bytes: int = 0,
    ) -> DiskNeed:
        """The first worker takes the others' shares to be like its own."""
        features = self.options.runtime.features
        size_of = partial(
            trace_bytes, self.target, layer_count=layer_count, dtype=self.dtype, features=features, with_tables=False
        )
        destination = Destination(
            path=path,
            place=place,
            table_bytes=self._table_bytes() if place == "file" else 0,
            download_bytes=self._download_bytes(path),
            parts_share=not self.is_served,
            shares_to_collect=1 if place != "file" else 0 if workers.rank else workers.size,
            reclaimed_bytes=reclaimed_bytes,
        )
        return DiskNeed(lengths, {recording.answer.key for recording in done}, size_of, destination)

    def _of_target(self, lengths: Sequence[int], layer_count: int) -> tuple[Need, Need]:
        """The least, and at full speed."""
        target, is_logged = self.target, self.options.prompts.is_logged
        if self.is_served:
            states = max(lengths) * layer_count * target.hidden_size * self.placement.dtype.itemsize
            need = Need(head_reading_bytes(target) + _SERVED_COPIES * states)
            return need, need
        sizes = TargetMemory(target, model_footprint(target), self.placement, layer_count)
        at_full_speed = sizes.at_full_speed(lengths, self.options.runtime.batch_size, is_logged=is_logged)
        return sizes.least(max(lengths), is_logged=is_logged), at_full_speed

    @property
    def _replay_dtype(self) -> torch.dtype:
        is_widened = self.placement.on_cpu and self.options.runtime.dtype == "auto"
        return torch.float32 if is_widened else self.placement.dtype

    def memory(self, lengths: Sequence[Length], layer_count: int) -> tuple[Need, Need]:
        """The least for the whole run, and at full speed. The budget learns of these requests."""
        budget, room = self.budget, max(each.most - each.prompt for each in lengths)
        # Every row of a cache has room for the longest answer.
        tokens = [each.most if self.options.prompts.is_logged else each.prompt + room for each in lengths]
        budget.target, at_full_speed = self._of_target(tokens, layer_count)
        budget.expect(tokens, room)
        program = budget.program(self.placement)
        least, ample = (budget.with_proposers(each, self._replay_dtype) for each in (budget.target, at_full_speed))
        return program + least, program + ample

    def for_target(self) -> Placement:
        """Its weights leave room for the longest request, and for a proposer that is loaded while they are held."""
        budget = self.budget
        is_shared = budget.is_beside_target or self.options.gates.may_stop
        need = budget.with_proposers(budget.target, self._replay_dtype) if is_shared else budget.target
        return memory.reserving(self.placement, need)

    def has_room_beside(self, loaded: Placement) -> bool:
        """Whether a target that was placed for an earlier stage leaves enough for this one."""
        wanted = self.for_target()
        return wanted.reserved <= max(loaded.reserved, wanted.free_on(wanted.device))

    def forecast(self, lengths: Sequence[Length], disk: DiskNeed, least: Need, ample: Need) -> Forecast:
        return Forecast(
            requests=len(lengths),
            tokens=sum(each.most for each in lengths),
            is_upper_bound=any(each.least < each.most for each in lengths),
            trace_bytes=disk.most_trace_bytes,
            least_trace_bytes=disk.least_trace_bytes,
            disk_bytes=disk.most_bytes,
            free_disk_bytes=disk.free_bytes,
            device=str(self.placement.device),
            memory_bytes=memory.advised_bytes(ample.on_device),
            least_memory_bytes=memory.advised_bytes(least.on_device),
        )

    def require_memory(self, lengths: Sequence[Length], layer_count: int) -> tuple[Need, Need]:
        least, ample = self.memory(lengths, layer_count)
        memory.require_memory(self.placement, least)
        return least, ample


def served_sizer(target: Target, options: Options, dtype: str, encoder: Callable[[], Encoder], budget: Budget) -> Sizer:
    host = Placement(memory.HOST, torch.float32, memory_limits(options.runtime.max_memory))
    return Sizer(
        target=target, options=options, placement=host, dtype=dtype, encoder=encoder, budget=budget, is_served=True
    )
