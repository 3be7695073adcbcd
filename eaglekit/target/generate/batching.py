"""How many requests run at once: as many as free memory allows, and half as many whenever it runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.buckets import key_length, round_down
from eaglekit.nn.device import ByDevice, Placement, is_out_of_memory, release_memory
from eaglekit.target.encode.encoder import Request

T = TypeVar("T")

# Beyond these a batch gains no speed, and memory stays flat however many prompts there are.
_MOST_KV_SLOTS = ByDevice(cpu=24_576, accelerator=524_288)
_MOST_ROWS = ByDevice(cpu=128, accelerator=512)
_MOST_QUEUED_BATCHES = 3  # batches' worth of requests that wait for the rows of a running one
_LEAST_SHARE_TO_ADMIT = 0.25  # of a batch; reading fewer prompts at a time would be slow


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchLimits:
    kv_slots: int
    rows: int
    logit_rows: int = 1 << 30  # the most tokens whose logits fit at once
    queued_batches: int = 0
    room: int  # the most KV slots that a request takes beyond its prompt
    placement: Placement

    def _kv_slots(self, request: Request) -> int:
        return len(request.tokens) + self.room

    def for_verifying(self, tokens: int) -> "BatchLimits":
        """Single batches, in which a pass scores so many tokens of each row."""
        return replace(self, rows=max(1, min(self.rows, self.logit_rows // tokens)), queued_batches=0)

    def num_to_admit(self, waiting: Sequence[Request], running: Sequence[Request] = ()) -> int:
        """How many of the first that wait should start now. They come shortest first, and after those that run."""
        used = sum(map(self._kv_slots, running))
        rows = len(running)
        for request in waiting[: self.rows - rows]:
            used += self._kv_slots(request)
            padded = (rows + 1) * key_length(self._kv_slots(request), self.placement)
            if rows and (used if self.placement.on_cpu else padded) > self.kv_slots:
                break
            rows += 1
        if rows == len(running) + len(waiting):
            return len(waiting)
        rows = round_down(rows, self.placement)
        count = rows - len(running)
        return count if count >= _LEAST_SHARE_TO_ADMIT * rows else 0

    def waves(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """A wave is one stretch of continuous batching. Its answers are stored together.

        The first is a single batch, so that little is lost if it runs out of memory."""
        waiting = sorted(requests, key=lambda request: len(request.tokens))
        batch_count = 1
        while waiting:
            wave: list[Request] = []
            for _ in range(batch_count):
                count = self.num_to_admit(waiting)
                wave += waiting[:count]
                del waiting[:count]
            yield wave
            batch_count = 1 + self.queued_batches


def batch_limits(
    placement: Placement, *, cache_bytes: int, hidden_state_bytes: int, room: int, most_rows: int | None
) -> BatchLimits:
    """The bytes are one token's. Its hidden states are held twice until its answer ends, and then once, on the host."""
    kv_slot_bytes = cache_bytes + 2 * hidden_state_bytes
    kv_slots = max(1, min(_MOST_KV_SLOTS.on(placement), placement.working_bytes(placement.device) // kv_slot_bytes))
    spare_bytes = placement.working_bytes(torch.device("cpu"))
    if placement.on_cpu:
        spare_bytes -= kv_slots * kv_slot_bytes
    return BatchLimits(
        kv_slots=kv_slots,
        rows=most_rows or _MOST_ROWS.on(placement),
        queued_batches=max(0, min(_MOST_QUEUED_BATCHES, spare_bytes // max(1, kv_slots * hidden_state_bytes))),
        room=room,
        placement=placement,
    )


def _fits(run: Callable[[Sequence[T]], None], batch: Sequence[T]) -> bool:
    """Returning lets go of the error, whose traceback holds the tensors."""
    try:
        run(batch)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def run_halving(batches: Iterable[Sequence[T]], run: Callable[[Sequence[T]], None], placement: Placement) -> None:
    """Run each batch. After running out of memory, no later one is larger than the half that then fitted."""
    most: int | None = None
    for batch in batches:
        while batch:
            chosen = batch[:most]
            if _fits(run, chosen):
                batch = batch[len(chosen) :]
            elif len(chosen) == 1:
                fix = "Use shorter prompts, --dtype bfloat16, or --max-memory to hold less of the target."
                raise EaglekitError(Code.RUN_FAILED, "Out of memory with a single request.", fix)
            else:
                most = len(chosen) // 2
                release_memory(placement.device)
