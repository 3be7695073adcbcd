"""How many requests run at once: as many as free memory allows, and half as many whenever it runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from eaglekit.findings import Code, EaglekitError
from eaglekit.models.device import ByDevice, Placement, is_out_of_memory, release_memory

T = TypeVar("T")

# Beyond these a batch gains no speed, and memory stays flat however many prompts there are.
_MOST_CELLS = ByDevice(cpu=24_576, accelerator=524_288)
_MOST_ROWS = ByDevice(cpu=128, accelerator=512)
_GROUP_SPREAD = ByDevice(cpu=1.3, accelerator=2.0)  # the longest row of a cache over its shortest


def plan_batches(
    items: Sequence[T], cells: Callable[[T], int], *, cell_bytes: int, placement: Placement, most_rows: int | None
) -> Iterator[list[T]]:
    """Shortest first. `cells` gives the cache cells that an item needs."""
    most_cells = min(_MOST_CELLS.on(placement), placement.working_bytes(placement.device) // cell_bytes)
    most_rows = most_rows or _MOST_ROWS.on(placement)
    batch: list[T] = []
    used = 0
    for item in sorted(items, key=cells):
        if batch and (used + cells(item) > most_cells or len(batch) == most_rows):
            yield batch
            batch = []
            used = 0
        batch.append(item)
        used += cells(item)
    if batch:
        yield batch


def group_sizes(lengths: Sequence[int], placement: Placement) -> list[int]:
    """Cut ascending lengths into runs that are close enough to share a cache."""
    sizes: list[int] = []
    shortest = 0
    for length in lengths:
        if length > shortest * _GROUP_SPREAD.on(placement):
            sizes.append(0)
            shortest = length
        sizes[-1] += 1
    return sizes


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
