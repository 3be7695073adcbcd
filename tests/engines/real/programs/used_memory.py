"""Import beside an engine, so that a weight which it never loads holds something, as in memory that has been used.

Fresh pages hold zeros, with which a missing bias or layer would do no harm.
"""

import functools

import torch

_empty = torch.empty


@functools.wraps(_empty)
def _used(*size, **options):
    tensor = _empty(*size, **options)
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        tensor.detach().fill_(0.5)
    return tensor


torch.empty = _used
