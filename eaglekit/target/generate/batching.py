"""How many requests run at once: as many as free memory allows, and half as many whenever it runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.buckets import key_length, round_down
from eaglekit.nn.device import Placement, is_out_of_memory, release_memory
from eaglekit.nn.memory import HOST
from eaglekit.target.encode.encoder import Request
from eaglekit.target.memory import MOST_KV_SLOTS, MOST_QUEUED_BATCHES, MOST_ROWS, TargetMemory
from eaglekit.target.model import TargetModel

T = TypeVar("T")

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
        """A wave is one stretch of continuous batching. It is checked as a whole.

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


def batch_limits(model: TargetModel, *, layer_count: int, room: int, most_rows: int | None) -> BatchLimits:
    """Of the memory that is free, half is for the tokens and a quarter for the logits. The hidden states of an answer
    that has ended wait on the host."""
    placement, spare = model.placement, model.spare_bytes()
    sizes = TargetMemory(model.target, model.footprint, placement, layer_count)
    each = sizes.generating(model.kv_slot_bytes)
    kv_slots = min(MOST_KV_SLOTS.on(placement), each.most_within(spare))
    logit_rows = max(1, int(spare / 2 / sizes.row_bytes))
    on_host = spare - each.of(kv_slots) if placement.on_cpu else model.spare_bytes(HOST)
    return BatchLimits(
        kv_slots=kv_slots,
        rows=min(most_rows or MOST_ROWS.on(placement), logit_rows),
        logit_rows=logit_rows,
        queued_batches=max(0, min(MOST_QUEUED_BATCHES, int(on_host / max(1, kv_slots * sizes.hidden_state_bytes)))),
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
