"""A replay's batches, cut down to the memory that is free beside the drafter."""

from collections.abc import Iterable, Iterator, Sequence

from eaglekit.drafters.spec.footprint import Footprint
from eaglekit.nn.device import Placement
from eaglekit.trace.records import Recording


def spare_bytes(footprint: Footprint, placement: Placement, besides: int = 0) -> int:
    """Once it is loaded."""
    streaming = footprint.streaming_bytes(placement.dtype.itemsize) if footprint.optional else 0
    return placement.working_bytes(
        placement.device, besides=besides + int(streaming + footprint.mapped_bytes * placement.on_cpu)
    )


def within_memory(
    batches: Iterable[Sequence[Recording]], footprint: Footprint, placement: Placement, *, besides: int = 0
) -> Iterator[Sequence[Recording]]:
    room = spare_bytes(footprint, placement, besides)
    for batch in batches:
        start = tokens = outputs = 0
        for end, recording in enumerate(batch):
            own = footprint.outputs(recording.answer.output_tokens)
            tokens, outputs = tokens + recording.slot_count, outputs + own
            if (
                end > start
                and footprint.drafting_bytes(placement.dtype.itemsize, tokens=tokens, outputs=outputs) > room
            ):
                yield batch[start:end]
                start, tokens, outputs = end, recording.slot_count, own
        yield batch[start:]
