"""The settings of torch under which every target and drafter runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Without cuDNN, which torch may prefer on an H100 though it plans each new shape at length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def inference() -> Iterator[None]:
    with torch.inference_mode(), sdpa_kernel(_ATTENTION_BACKENDS):
        yield
