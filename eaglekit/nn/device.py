"""The device and dtype to compute with, and the memory that is free there."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import cgroup, libc
from eaglekit.options import Runtime, parse_size, require

T = TypeVar("T")

_LEAST_WORKING_BYTES = 64 << 20

# Without cuDNN, which torch may prefer on an H100 though it plans each new shape at length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    limits: Mapping[torch.device, int] = field(default_factory=dict)  # the most bytes that the process may take
    may_spread: bool = True  # even to ask what is free on another GPU opens a context there
    reserved: int = 0  # bytes on its device that weights must leave free for the rest of the run

    def _devices(self) -> list[torch.device]:
        """Its own, and after it the other GPUs that the target may spread over. Workers on one machine share none."""
        if self.device.type != "cuda" or not self.may_spread:
            return [self.device]
        named = [device for device in self.limits if device.type == "cuda"]
        gpus = named or [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        workers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        others = [gpu for gpu in gpus if gpu != self.device and (gpu.index - self.device.index) % workers == 0]
        return [self.device, *others]

    def free_on(self, device: torch.device) -> int:
        free = free_bytes(device)
        return max(0, min(free, self.limits[device] - used_bytes(device))) if device in self.limits else free

    def working_bytes(self, device: torch.device, *, besides: int = 0) -> int:
        """For a batch: half of what is free. It is never so little as to bring the work to a crawl."""
        return max((self.free_on(device) - besides) // 2, min(_LEAST_WORKING_BYTES, free_bytes(device) // 2))

    def free(self) -> dict[torch.device, int]:
        """The bytes that may still be taken, on each device that the target may use."""
        return {device: self.free_on(device) for device in self._devices()}

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def sent(self, values: torch.Tensor) -> torch.Tensor:
        """From the host to the device, without making the host wait for a CUDA one."""
        if self.device.type != "cuda":
            return values.to(self.device)
        with torch.cuda.device(self.device):  # or pinning would open a context on the first GPU
            return values.pin_memory().to(self.device, non_blocking=True)

    def integers(self, values: object) -> torch.Tensor:
        return self.sent(torch.as_tensor(values, dtype=torch.long, device="cpu"))

    def arange(self, *bounds: int) -> torch.Tensor:
        return torch.arange(*bounds, device=self.device)

    def wait(self) -> None:
        if not self.on_cpu:
            torch.accelerator.synchronize(self.device)


@dataclass(frozen=True, slots=True, kw_only=True)
class ByDevice(Generic[T]):
    """A size that is tuned for each kind of device."""

    cpu: T
    accelerator: T

    def on(self, placement: Placement) -> T:
        return self.cpu if placement.on_cpu else self.accelerator


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = _best_device()
    kind, _, number = name.partition(":")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if not (number or "0").isdecimal() or int(number or 0) >= counts.get(kind, 0):
        present = ", ".join(kind for kind, count in counts.items() if count)
        raise EaglekitError(Code.BAD_OPTION, f"The device {name!r} is not available.", f"Here there is: {present}.")
    if kind == "cuda" and not number:
        return torch.device(kind, int(os.environ.get("LOCAL_RANK", "0")) % counts[kind])
    return torch.device(kind if kind == "cpu" else name)


def _host_memory() -> tuple[int, int]:
    """Total and free bytes, within a container's limit."""
    memory = psutil.virtual_memory()
    return cgroup.within_limits(memory.total, memory.available)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _host_memory()[1] // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def used_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        libc.trim_heap()
        return psutil.Process().memory_info().rss
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else torch.mps.current_allocated_memory()


def memory_limits(stated: Mapping[str, str]) -> dict[torch.device, int]:
    """A GPU goes by its number."""
    limits = {}
    for name, size in stated.items():
        number = name.removeprefix("cuda:")
        require(name in ("cpu", "mps", "disk") or number.isdecimal(), f"--max-memory has no device {name!r}.")
        if name != "disk":
            limits[torch.device("cuda", int(number)) if number.isdecimal() else torch.device(name)] = parse_size(size)
    return limits


def _among_limited(device: torch.device, limits: Mapping[torch.device, int]) -> torch.device:
    """Limits on some GPUs leave the others out."""
    if device.type != "cuda":
        return device
    named = [choose_device(str(each)) for each in limits if each.type == "cuda"]
    return device if not named or device in named else named[device.index % len(named)]


def device_for(runtime: Runtime) -> torch.device:
    """Where the target begins, and where the drafter runs."""
    return _among_limited(choose_device(runtime.device), memory_limits(runtime.max_memory))


def place(runtime: Runtime, dtype: torch.dtype, parameters: int = 0) -> Placement:
    """Other GPUs are touched only for a target of so many `parameters` that it may not fit. A device that is given by
    its number is the only one, unless the limits name others."""
    limits = memory_limits(runtime.max_memory)
    alone = Placement(device_for(runtime), dtype, limits, may_spread=False)
    is_only_one = ":" in runtime.device and all(device.type != "cuda" for device in limits)
    if alone.device.type != "cuda" or is_only_one:
        return alone
    return replace(alone, may_spread=parameters * dtype.itemsize > alone.free_on(alone.device) / 2)


def _has_native_bfloat16(device: torch.device) -> bool:
    """Cards before Ampere only emulate it, slowly."""
    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def choose_dtype(name: str, device: torch.device, resident_parameters: int = 0) -> torch.dtype:
    """On a CPU, float32 unless the parameters that must stay in memory would not fit: many only emulate bfloat16."""
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    if device.type == "cpu":
        total_bytes, _ = _host_memory()
        return torch.float32 if 4 * resident_parameters < 0.6 * total_bytes else torch.bfloat16
    return torch.bfloat16 if _has_native_bfloat16(device) else torch.float16


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(mark in str(error) for mark in ("out of memory", "allocate memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


@contextmanager
def inference() -> Iterator[None]:
    with torch.inference_mode(), sdpa_kernel(_ATTENTION_BACKENDS):
        yield
