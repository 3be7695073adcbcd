"""How many requests run at once: as many as free memory allows, and half as many whenever it runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from eaglekit.decode.device import Place, free_bytes, is_out_of_memory, release_memory
from eaglekit.findings import Code, EaglekitError

T = TypeVar("T")

# By `on_cpu`. Beyond these a batch gains no speed, and memory stays flat however many prompts there are.
_MOST_CELLS = {True: 24_576, False: 524_288}
_MOST_ROWS = {True: 128, False: 512}
_GROUP_SPREAD = {True: 1.3, False: 2.0}


def plan_batches(
    items: Sequence[T], cells: Callable[[T], int], cell_bytes: int, place: Place, most_rows: int | None
) -> Iterator[list[T]]:
    """Shortest first. `cells` gives the cache cells that an item needs."""
    budget = min(_MOST_CELLS[place.on_cpu], free_bytes(place.device) // 2 // cell_bytes)
    batch: list[T] = []
    used = 0
    for item in sorted(items, key=cells):
        if batch and (used + cells(item) > budget or len(batch) == (most_rows or _MOST_ROWS[place.on_cpu])):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += cells(item)
    if batch:
        yield batch


def group_sizes(lengths: Sequence[int], place: Place) -> list[int]:
    """Cut ascending lengths into runs that are close enough to share a cache."""
    sizes: list[int] = []
    first = 0
    for length in lengths:
        if length > first * _GROUP_SPREAD[place.on_cpu]:
            sizes.append(0)
            first = length
        sizes[-1] += 1
    return sizes


def halving(batches: Iterable[Sequence[T]], run: Callable[[Sequence[T]], None], place: Place) -> None:
    """Run each batch. After running out of memory, no later one is larger than the half that then fitted."""
    most: int | None = None
    for batch in batches:
        while batch:
            chosen = batch[:most]
            try:
                run(chosen)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(chosen) == 1:
                    fix = "Use shorter prompts, --dtype bfloat16, or --max-memory to offload the target."
                    raise EaglekitError(Code.RUN_FAILED, "Out of memory with a single request.", fix) from None
                most = len(chosen) // 2
            else:
                batch = batch[len(chosen) :]
                continue
            release_memory(place.device)  # outside the handler, whose traceback holds the tensors
