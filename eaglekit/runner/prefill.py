"""Run a batch's prompts through the target: unpadded, in bounded passes, and their shared beginning only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eaglekit.models.device import ByDevice, Placement
from eaglekit.runner.batching import group_sizes
from eaglekit.runner.caches import Cache, Caches, Segment, causal_segment
from eaglekit.runner.requests import Request
from eaglekit.runner.target_model import Prompt, TargetModel

_PASS_TOKENS = ByDevice(cpu=512, accelerator=8192)
_SEGMENT_TOKENS = 512  # keeps each mask linear in the context's length


@dataclass(slots=True)
class Prefilled:
    caches: Caches
    states: Tensor  # [B, size]: the final state at each prompt's last token
    features: list[Tensor]  # each [P, boundaries, size]
    positions: list[Tensor | None]  # multimodal ones, each [3, P]
    shifts: Tensor  # [B]: a later token's position less its index; images take fewer positions than tokens


@dataclass(slots=True)
class Pass:
    """Spans of several rows' tokens, to be run together."""

    spans: list[tuple[int, slice]] = field(default_factory=list)  # a row, and which of its tokens
    segments: list[Segment] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [span.stop - span.start for _, span in self.spans]

    def gather(self, by_row: Sequence[Tensor]) -> Tensor:
        return torch.cat([by_row[row][span] for row, span in self.spans])

    def split(self, results: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each span's row and its part of the results."""
        return zip((row for row, _ in self.spans), results.split(self.sizes), strict=True)

    def positions(self, multimodal: Sequence[Tensor | None], placement: Placement) -> Tensor:
        """[T], or [3, T] if any row has multimodal positions."""
        parts = []
        for row, span in self.spans:
            known = multimodal[row]
            parts.append(placement.arange(span.start, span.stop) if known is None else known[:, span])
        if any(part.dim() > 1 for part in parts):
            parts = [part.expand(3, -1) for part in parts]
        return torch.cat(parts, dim=-1)


def new_caches(lengths: Sequence[int], room: int, placement: Placement) -> Caches:
    """For rows of ascending length that may each grow by `room`."""
    groups = []
    end = 0
    for size in group_sizes([length + room // 2 for length in lengths], placement):
        end += size
        groups.append(Cache(size, lengths[end - 1] + room))
    return Caches(groups)


def plan_passes(caches: Caches, lengths: Sequence[int], placement: Placement, *, start: int = 0) -> Iterator[Pass]:
    """Cover each row's tokens from `start`."""
    current = Pass()
    for cache, rows in caches.spans():
        for row_in_cache, row in enumerate(range(rows.start, rows.stop)):
            only_this_row = slice(row_in_cache, row_in_cache + 1)
            for low in range(start, lengths[row], _SEGMENT_TOKENS):
                high = min(low + _SEGMENT_TOKENS, lengths[row])
                cells = placement.arange(low, high)[None]
                current.spans.append((row, slice(low, high)))
                current.segments.append(causal_segment(cache, cells, length=high, rows=only_this_row))
                if sum(current.sizes) >= _PASS_TOKENS.on(placement):
                    yield current
                    current = Pass()
    if current.spans:
        yield current


def _run(
    model: TargetModel, caches: Caches, prompts: Sequence[Prompt], *, boundaries: Sequence[int], start: int = 0
) -> tuple[Tensor, list[list[Tensor]]]:
    """Each prompt's last state, and its features in parts."""
    inputs = [prompt.tokens for prompt in prompts]
    if any(prompt.embeds is not None for prompt in prompts):
        inputs = [model.embed(prompt.tokens) if prompt.embeds is None else prompt.embeds for prompt in prompts]
    multimodal = [prompt.positions for prompt in prompts]
    last_states: dict[int, Tensor] = {}
    features: list[list[Tensor]] = [[] for _ in prompts]
    for each in plan_passes(caches, list(map(len, inputs)), model.placement, start=start):
        positions = each.positions(multimodal, model.placement)
        states, tapped = model.forward(each.gather(inputs), positions, segments=each.segments, boundaries=boundaries)
        for row, part in each.split(states):
            last_states[row] = part[-1].clone()
        for row, part in each.split(tapped):
            features[row].append(part)
    return torch.stack([last_states[row] for row in range(len(prompts))]), features


def _shared_length(requests: Sequence[Request]) -> int:
    """How many tokens all the prompts begin with. Each keeps at least its last token to itself."""
    if len(requests) == 1 or any(request.images for request in requests):
        return 0
    columns = zip(*(request.tokens[:-1] for request in requests), strict=False)
    for index, tokens in enumerate(columns):
        if len(set(tokens)) > 1:
            return index
    return len(requests[0].tokens) - 1


def _position_shift(positions: Tensor | None) -> int:
    return 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]


def prefill(model: TargetModel, requests: Sequence[Request], *, boundaries: Sequence[int], room: int) -> Prefilled:
    """The requests come shortest first."""
    prompts = [model.prompt(request) for request in requests]
    caches = new_caches([len(request.tokens) for request in requests], room, model.placement)
    shared_features: list[Tensor] = []
    if shared := _shared_length(requests):
        prefix = Cache(1, shared)
        _, (shared_features,) = _run(
            model, Caches([prefix]), [Prompt(prompts[0].tokens[:shared])], boundaries=boundaries
        )
        for cache in caches.groups:
            cache.start_with(prefix)
    states, own_features = _run(model, caches, prompts, boundaries=boundaries, start=shared)
    return Prefilled(
        caches=caches,
        states=states,
        features=[torch.cat([*shared_features, *parts]) for parts in own_features],
        positions=[prompt.positions for prompt in prompts],
        shifts=model.placement.integers([_position_shift(prompt.positions) for prompt in prompts]),
    )
