"""Run a batch's prompts through the target: unpadded, in bounded passes, and their shared beginning only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.decode.attention import Cache, Caches, Segment, causal_segment
from eaglekit.decode.batching import group_sizes
from eaglekit.decode.device import Place
from eaglekit.decode.requests import Request
from eaglekit.decode.target_model import TargetModel

_PASS_TOKENS = {True: 512, False: 8192}  # by `on_cpu`
_SEGMENT_TOKENS = 512  # keeps each mask linear in the context's length

Piece = tuple[int, slice]  # a row, and a span of its tokens


@dataclass(slots=True)
class Prefilled:
    caches: Caches
    states: Tensor  # [B, width]: the final state at each prompt's last token
    features: list[Tensor]  # each [P, boundaries, width]
    positions: list[Tensor | None]  # multimodal ones, each [3, P]
    shifts: Tensor  # [B]: a later token's position less its index; images take fewer positions than tokens


def new_caches(lengths: Sequence[int], room: int, place: Place) -> Caches:
    """For rows of ascending length that may each grow by `room`."""
    groups, end = [], 0
    for size in group_sizes([length + room // 2 for length in lengths], place):
        end += size
        groups.append(Cache(size, lengths[end - 1] + room))
    return Caches(groups)


def passes(
    caches: Caches, start: int, lengths: Sequence[int], place: Place
) -> Iterator[tuple[list[Piece], list[Segment]]]:
    """Cover each row's tokens from `start`."""
    pieces: list[Piece] = []
    segments: list[Segment] = []
    for cache, rows in caches.spans():
        for row in range(rows.start, rows.stop):
            for low in range(start, lengths[row], _SEGMENT_TOKENS):
                high, local = min(low + _SEGMENT_TOKENS, lengths[row]), row - rows.start
                pieces.append((row, slice(low, high)))
                segments.append(causal_segment(cache, slice(local, local + 1), place.arange(low, high)[None], high))
                if sum(span.stop - span.start for _, span in pieces) >= _PASS_TOKENS[place.on_cpu]:
                    yield pieces, segments
                    pieces, segments = [], []
    if pieces:
        yield pieces, segments


def flat_positions(pieces: Sequence[Piece], positions: Sequence[Tensor | None], place: Place) -> Tensor:
    parts = [place.arange(s.start, s.stop) if (known := positions[row]) is None else known[:, s] for row, s in pieces]
    return torch.cat(parts if all(part.dim() == 1 for part in parts) else [p.expand(3, -1) for p in parts], dim=-1)


def _run(
    model: TargetModel,
    caches: Caches,
    start: int,
    prompts: Sequence[tuple[Tensor, Tensor | None]],
    boundaries: Sequence[int],
) -> tuple[list[Tensor], list[list[Tensor]]]:
    place, positions = model.place, [positions for _, positions in prompts]
    last: dict[int, Tensor] = {}
    features: list[list[Tensor]] = [[] for _ in prompts]
    for pieces, segments in passes(caches, start, [len(embeds) for embeds, _ in prompts], place):
        embeds = torch.cat([prompts[row][0][span] for row, span in pieces])
        states, tapped = model.forward(embeds, flat_positions(pieces, positions, place), segments, boundaries)
        sizes = [span.stop - span.start for _, span in pieces]
        for (row, _), state, part in zip(pieces, states.split(sizes), tapped.split(sizes), strict=True):
            last[row] = state[-1].clone()
            features[row].append(part)
    return [last[row] for row in range(len(prompts))], features


def prefill(model: TargetModel, requests: Sequence[Request], boundaries: Sequence[int], room: int) -> Prefilled:
    """The requests come shortest first."""
    place, lengths = model.place, [len(request.tokens) for request in requests]
    prompts, caches = [model.prompt(request) for request in requests], new_caches(lengths, room, place)
    shared, opening = 0, []
    if len(requests) > 1 and not any(request.images for request in requests):
        columns = enumerate(zip(*(request.tokens[:-1] for request in requests), strict=False))
        shared = next((index for index, tokens in columns if len(set(tokens)) > 1), lengths[0] - 1)
    if shared:
        prefix = Cache(1, shared)
        opening = _run(model, Caches([prefix]), 0, [(prompts[0][0][:shared], None)], boundaries)[1][0]
        for cache in caches.groups:
            cache.start_with(prefix)
    states, features = _run(model, caches, shared, prompts, boundaries)
    positions = [positions for _, positions in prompts]
    shifts = [0 if known is None else int(known.max()) + 1 - known.shape[1] for known in positions]
    joined = [torch.cat([*opening, *parts]) for parts in features]
    return Prefilled(caches, torch.stack(states), joined, positions, place.integers(shifts))
