"""What a run needs of memory, against the limits that it was given."""

import sys
from dataclasses import dataclass, replace

import torch

from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.device import Placement, release_memory, used_bytes
from eaglekit.progress import shown_size

HOST = torch.device("cpu")

_SLACK_BYTES = 200 << 20  # the least working memory, cached kernels, and freed blocks that the allocator keeps
_IMPORT_BYTES = {"transformers.tokenization_utils_base": 130 << 20, "transformers.modeling_utils": 100 << 20}
_MARGIN = 1.01


def advised_bytes(needed: float) -> int:
    """The program's own size varies a little from run to run."""
    return round(needed * _MARGIN)


@dataclass(frozen=True, slots=True)
class Need:
    """Bytes, beside what the program takes itself."""

    on_device: float = 0
    on_host: float = 0  # if the device is another

    def __add__(self, other: "Need") -> "Need":
        return Need(self.on_device + other.on_device, self.on_host + other.on_host)

    def __or__(self, other: "Need") -> "Need":
        """For one after the other."""
        return Need(max(self.on_device, other.on_device), max(self.on_host, other.on_host))

    def by_device(self, placement: Placement) -> dict[torch.device, float]:
        return {HOST: self.on_host} | {placement.device: self.on_device}


def program_need(placement: Placement, *, with_transformers: bool) -> Need:
    """What the process takes now, and what it will grow by whatever the model."""
    imports = sum(size for module, size in _IMPORT_BYTES.items() if with_transformers and module not in sys.modules)
    on_host = used_bytes(HOST) + imports + _SLACK_BYTES
    return Need(on_host if placement.on_cpu else used_bytes(placement.device) + _SLACK_BYTES, on_host)


def require_memory(placement: Placement, least: Need) -> None:
    for device, count in least.by_device(placement).items():
        if count > placement.limits.get(device, count):
            name, enough = device.index if device.type == "cuda" else device.type, shown_size(advised_bytes(count))
            message = (
                f"--max-memory allows {shown_size(placement.limits[device])} on {device}, "
                f"but this run needs at least {enough} there."
            )
            lighter = "--dtype bfloat16 or " if placement.dtype is torch.float32 else ""
            fix = f"Give --max-memory {name}={enough.replace(' ', '')}, or use {lighter}shorter requests."
            raise EaglekitError(Code.MEMORY_LIMIT, message, fix)


def reserving(placement: Placement, need: Need) -> Placement:
    """For loading a model, whose weights then leave this much free. A model that was let go may not be gone yet."""
    reserved = int(need.on_device) + _SLACK_BYTES
    if placement.device in placement.limits or placement.free_on(placement.device) < 4 * reserved:
        release_memory(placement.device)
    return replace(placement, reserved=reserved)
