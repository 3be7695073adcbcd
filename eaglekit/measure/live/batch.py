"""The requests of the live loop: what the device holds of each, and what the host knows of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from eaglekit.measure.lookup import NgramIndex
from eaglekit.nn.buckets import filled_to_bucket
from eaglekit.nn.device import Placement
from eaglekit.nn.kv_cache import KVCache
from eaglekit.nn.sampling import Sampler, Stream
from eaglekit.target.encode.encoder import Encoder, Request


@dataclass(slots=True, kw_only=True)
class Rows:
    """The requests still running; every field has one entry for each."""

    last: Tensor  # the index of its last token, which the target has chosen but not yet read
    token: Tensor  # that token
    produced: Tensor  # output tokens so far
    limit: Tensor  # the most that it may produce; it then stays where it is
    shift: Tensor  # see `Prefilled.shifts`
    outputs: Tensor  # these two are the drafter's state at slot `last - 1`
    hidden: Tensor
    random: Tensor  # [B, streams, output positions]

    def select(self, order: Tensor) -> "Rows":
        return Rows(**{column.name: getattr(self, column.name)[order] for column in fields(self)})

    def uniform(self, stream: Stream, depth: Tensor) -> Tensor:
        """The random numbers for the tokens that follow nodes at these depths, [B, N]."""
        return self.random[:, stream].gather(1, self.produced[:, None] + depth)


@dataclass(slots=True)
class Speculated:
    request: Request
    tokens: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # in each round
    drafted: list[int] = field(default_factory=list)  # in each round, the drafts that were there and fit the grammar
    length: int | None = None  # of its answer, once that has ended
    index: NgramIndex | None = None  # where a lookup drafts

    def extend(self, tokens: Sequence[int], encoder: Encoder) -> None:
        checked = len(self.tokens)
        self.tokens += tokens
        self.length = encoder.answer_length(self.request, self.tokens, checked=checked)


@dataclass(slots=True, kw_only=True)
class Batch:
    rows: Rows
    results: list[Speculated]  # one for each row
    target_caches: KVCache
    draft_caches: KVCache
    bounds: list[int] = field(default_factory=list)  # for each row, a number above `last` that the host knows

    @property
    def samplers(self) -> list[Sampler]:
        return [result.request.sampler for result in self.results]

    @property
    def most_tokens_left(self) -> int:
        return max(each.request.sampling.max_new_tokens - len(each.tokens) for each in self.results if not each.length)

    def note(self, log: Sequence[Tensor], encoder: Encoder) -> int:
        """Each round has a line for each row: the drafts checked and accepted, and the tokens. Reading them makes the
        host wait for the device. A row may have run on after its answer had ended. Gives the rounds that counted."""
        counted = 0
        for result, lines in zip(self.results, torch.stack(list(log), 1).tolist(), strict=True):
            for count, (drafted, accepted, *tokens) in enumerate(lines, 1):
                if not result.length:
                    counted = max(counted, count)
                    result.drafted.append(drafted)
                    result.accepted.append(accepted)
                    result.extend(tokens[: accepted + 1], encoder)
        return counted

    def drop_finished(self, placement: Placement) -> float:
        """Gives how many requests' worth of work may be left. An idle row stays where its answer ended."""
        running = {row: result for row, result in enumerate(self.results) if not result.length}
        kept = filled_to_bucket(set(running), len(self.results), placement)
        self.draft_caches.keep(kept)
        order = self.target_caches.keep(kept)
        self.rows = self.rows.select(placement.integers(order))
        self.results = [self.results[row] for row in order]
        self.bounds = [len(result.request.tokens) + len(result.tokens) for result in self.results]
        self.rows.last = placement.integers(self.bounds) - 1
        self.rows.limit = self.rows.limit * placement.integers([row in running for row in order])
        return sum(1 - len(each.tokens) / each.request.sampling.max_new_tokens for each in running.values())
