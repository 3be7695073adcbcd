"""What a recording will take, as it is told before the work. Reports import this, so it needs no torch."""

from dataclasses import dataclass

from eaglekit.progress import shown_size


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """Where answers are still to be generated, `tokens`, `trace_bytes` and `disk_bytes` are upper bounds: every answer
    is taken to reach its limit."""

    requests: int
    tokens: int  # of prompts and answers
    is_upper_bound: bool
    trace_bytes: int
    least_trace_bytes: int  # if every answer ended as soon as it may
    disk_bytes: int  # at the peak: the parts, the trace, and a target that is still to be downloaded to that disk
    free_disk_bytes: int
    device: str
    memory_bytes: int  # on that device, with the whole target there and full batches
    least_memory_bytes: int  # the lowest --max-memory that is taken

    def sentences(self) -> list[str]:
        size = shown_size(self.trace_bytes)
        size = f"at most {size}, if every answer reaches its limit" if self.is_upper_bound else f"about {size}"
        needed, free = shown_size(self.disk_bytes), shown_size(self.free_disk_bytes)
        disk = f"Recording takes at most {needed} of disk, with {free} free"
        if self.disk_bytes > self.free_disk_bytes:
            disk += ": it stops as soon as that proves too little"
        memory = f"about {shown_size(self.memory_bytes)} of memory on {self.device}"
        return [
            f"The trace of {self.requests:,} requests will take {size}.",
            f"{disk}.",
            f"It takes {memory} at full speed, and needs at least {shown_size(self.least_memory_bytes)}.",
        ]
