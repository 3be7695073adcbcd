"""Whether a launcher such as `torchrun` started this process as one of several. It needs no torch."""

import os


def worker_rank() -> int | None:
    """None for a process on its own. Clusters also set RANK and WORLD_SIZE for jobs that have nowhere to meet."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    can_meet = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    if can_meet and rank.isdecimal() and size.isdecimal() and int(size) > 1:
        return int(rank)
    return None
