"""The target's own states for a few tokens, to hold a server's against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import EaglekitError
from eaglekit.nn.device import Placement, inference, memory_limits
from eaglekit.nn.prefixes import whole_span
from eaglekit.options import Options
from eaglekit.target.session import load_target, open_files
from eaglekit.trace.identity import Settings

_MOST_BYTES = 40 << 30  # of weights; reading more would take minutes
_MOST_HELD = 4 << 30


def _is_at_hand(target: Target) -> bool:
    source, files = target.source, target.weight_files()
    return bool(source and all(map(source.on_disk, files)) and sum(map(source.size, files)) <= _MOST_BYTES)


def own_states(target: Target, settings: Settings, options: Options, tokens: Sequence[int]) -> Tensor | None:
    """[boundaries, tokens, size]. None unless the weights are on this machine, and can be run here."""
    if not _is_at_hand(target):
        return None
    cpu = torch.device("cpu")  # the server has the GPUs
    placement = Placement(cpu, torch.float32, {cpu: _MOST_HELD} | memory_limits(options.runtime.max_memory))
    trusted, boundaries = options.runtime.trust_remote_code, range(target.num_layers + 1)
    try:
        files = open_files(target, settings, options, with_weights=True)
        model = load_target(target, files, placement, trusted=trusted, is_read_once=True)
    except EaglekitError:  # a server can run targets that transformers cannot
        return None
    with inference(), model.tapping(boundaries), model.attending(ours=model.rewinds):
        found = model.read_whole({"input_ids": placement.integers([tokens])}, [whole_span(len(tokens))])
    return torch.cat([found[boundary].float() for boundary in boundaries])
