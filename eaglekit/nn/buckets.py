"""Sizes rounded to a few values, so that a GPU meets each shape many times. A CPU gains nothing by padding."""

from eaglekit.nn.device import Placement

_LEAST_LENGTH = 128  # every longer bucket is then a multiple of 32, so that attention's kernels need not pad a mask


def _spacing(size: int) -> int:
    """There are four buckets from one power of two to the next: 64, 80, 96, 112, 128, 160 and so on."""
    return 1 << max(0, size.bit_length() - 3)


def round_up(size: int, placement: Placement) -> int:
    return size if placement.on_cpu else size + -size % _spacing(size)


def round_down(size: int, placement: Placement) -> int:
    return size if placement.on_cpu else size - size % _spacing(size)


def filled_to_bucket(running: set[int], row_count: int, placement: Placement) -> set[int]:
    """These rows, and as many of the others as round their count up. Those run on idly."""
    idle = [row for row in range(row_count) if row not in running]
    return running | set(idle[: round_up(len(running), placement) - len(running)])


def key_length(length: int, placement: Placement) -> int:
    """How many KV slots attention is given, if it needs these."""
    return length if placement.on_cpu else round_up(max(length, _LEAST_LENGTH), placement)


def query_length(length: int, placement: Placement) -> int:
    """How many of a prompt's tokens are run together, if these are left. It is a power of two."""
    return length if placement.on_cpu else 1 << (length - 1).bit_length()
