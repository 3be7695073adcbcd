"""Speculative decoding as an engine does it: draft, verify in one target pass, accept, rewind."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from eaglekit.decode.attention import Caches, Segment, attend
from eaglekit.decode.draft_model import Attend, DraftModel
from eaglekit.decode.generate import STEPS_BETWEEN_LOOKS
from eaglekit.decode.prefill import Prefilled, flat_positions, new_caches, passes, prefill
from eaglekit.decode.requests import Encoder, Request
from eaglekit.decode.sampling import Stream, choose, distribution, draw, tempered, uniforms
from eaglekit.decode.settings import needed_boundaries
from eaglekit.decode.target_model import TargetModel
from eaglekit.decode.tree import Drafts, grow_tree
from eaglekit.recipe.options import Decoding


@dataclass(slots=True)
class _Rows:
    """The requests still running; every field has one entry for each."""

    request: Tensor  # its place in the batch
    last: Tensor  # the index of its last token, which the target has chosen but not yet read
    token: Tensor  # that token
    produced: Tensor  # output tokens so far
    done: Tensor
    shift: Tensor  # see `Prefilled.shifts`
    output: Tensor  # the drafter's output at slot `last - 1`
    state: Tensor  # and the state that it feeds back
    random: Tensor  # [B, streams, output positions]

    def select(self, order: Tensor) -> "_Rows":
        return _Rows(*(getattr(self, column.name)[order] for column in fields(self)))

    def uniform(self, stream: Stream, depth: Tensor) -> Tensor:
        """The random numbers for the tokens that follow nodes at these depths, [B, N]."""
        return self.random[:, stream].gather(1, self.produced[:, None] + depth)


@dataclass(frozen=True, slots=True)
class Speculated:
    tokens: list[int]
    accepted: tuple[int, ...]


def accept_sampled(drafts: Tensor, p: Tensor, q: Tensor, accepting: Tensor, drawing: Tensor) -> tuple[Tensor, Tensor]:
    """Rejection sampling of drafts [B, k] from q [B, k, V] against p [B, k + 1, V]. Gives the tokens that follow the
    root and each draft, valid up to the first rejection, and the count accepted."""
    chance, proposed = (each.gather(2, drafts[..., None])[..., 0] for each in (p[:, :-1], q))
    kept = accepting * proposed <= chance
    leftover = torch.cat([(p[:, :-1] - q).clamp(min=0), p[:, -1:]], dim=1)
    redrawn = draw(leftover, drawing)
    return torch.cat([torch.where(kept, drafts, redrawn[:, :-1]), redrawn[:, -1:]], dim=1), kept.cumprod(1).sum(1)


@dataclass(slots=True)
class Speculator:
    target: TargetModel
    draft: DraftModel
    encoder: Encoder
    decoding: Decoding
    draft_seconds: float = 0.0  # these two are sums over the rounds that were timed
    verify_seconds: float = 0.0
    _target_caches: Caches = field(init=False)
    _draft_caches: Caches = field(init=False)
    _bounds: list[int] = field(init=False)  # for each row, a number above `last` that the host knows

    @property
    def room(self) -> int:
        tree = self.decoding.tree
        nodes = max(tree.tokens, tree.steps * tree.top_k) if tree else self.decoding.k
        return self.encoder.settings.max_new_tokens + self.decoding.depth + nodes + 2

    @property
    def _boundaries(self) -> tuple[int, ...]:
        return needed_boundaries(self.draft.drafter, self.target.target)

    def _attention(self, segments: Sequence[Segment]) -> Attend:
        return lambda layer, q, k, v: attend(segments, layer, self.draft.drafter.attention[layer], q, k, v)

    def _project(self, features: Tensor) -> Tensor:
        return self.draft.project(features[:, : len(self.draft.drafter.boundaries)])

    def _draft_step(
        self, rows: _Rows, tokens: Tensor, states: Tensor, order: Tensor, segments: list[Segment]
    ) -> tuple[Tensor, Tensor]:
        positions = order + rows.shift[:, None] if self.draft.drafter.rope.sections else order
        return self.draft.step(
            self.draft.embed(tokens.flatten()), states, positions.flatten(), self._attention(segments)
        )

    def _prefill_drafter(self, requests: Sequence[Request], start: Prefilled, first: Tensor) -> tuple[Tensor, Tensor]:
        """Slot t pairs the feature at t with token t + 1; the last slot takes the token just chosen."""
        draft, place, lengths = self.draft, self.draft.place, [len(request.tokens) for request in requests]
        self._draft_caches = new_caches(lengths, self.room, place)
        embeds = []
        for row, request in enumerate(requests):
            following = place.integers(request.tokens[1:])
            shifted = draft.embed(torch.cat([following, first[row, None]]))
            if draft.image_token is not None:
                pictured = (following == draft.image_token)[:, None]
                shifted[:-1] = torch.where(pictured, start.features[row][1:, -1], shifted[:-1])
            embeds.append(shifted)
        known = start.positions if draft.drafter.rope.sections else [None] * len(requests)
        ends: dict[int, Tensor] = {}
        for pieces, segments in passes(self._draft_caches, 0, lengths, place):
            inputs, features = (
                torch.cat([source[row][span] for row, span in pieces]) for source in (embeds, start.features)
            )
            positions = flat_positions(pieces, known, place)
            results = torch.stack(
                draft.step(inputs, self._project(features), positions, self._attention(segments)), dim=1
            )
            for (row, _), part in zip(pieces, results.split([s.stop - s.start for _, s in pieces]), strict=True):
                ends[row] = part[-1].clone()
        last = torch.stack([ends[row] for row in range(len(requests))])
        return last[:, 0], last[:, 1]

    def _start(self, requests: Sequence[Request]) -> _Rows:
        place, settings = self.target.place, self.encoder.settings
        start = prefill(self.target, requests, self._boundaries, self.room)
        keys = [request.key for request in requests]
        random = torch.stack([uniforms(settings, stream, keys, self.room, place.device) for stream in Stream], dim=1)
        first, _ = choose(self.target.logits(start.states), settings, random[:, Stream.TARGET, 0])
        self._target_caches, self._bounds = start.caches, [len(request.tokens) + 1 for request in requests]
        last, produced = place.integers(self._bounds) - 1, torch.ones_like(first)
        done = self._stops(first) | (produced >= settings.max_new_tokens)
        output, state = self._prefill_drafter(requests, start, first)
        return _Rows(place.arange(len(requests)), last, first, produced, done, start.shifts, output, state, random)

    def _stops(self, tokens: Tensor) -> Tensor:
        stopped = torch.zeros_like(tokens, dtype=torch.bool)
        for stop in self.encoder.stops:
            stopped |= tokens == stop
        return stopped

    def _draft_chain(self, rows: _Rows) -> tuple[Drafts, Tensor | None]:
        """The drafts and, if they were sampled, their distributions over the target's vocabulary."""
        draft, settings, k = self.draft, self.encoder.settings, self.decoding.k
        depth = draft.place.arange(k + 1).expand(len(rows.last), -1)
        output, state, tokens, proposals = rows.output, rows.state, [rows.token], []
        for step in range(k):
            if step:
                cells = rows.last[:, None] - 1 + step
                segments = self._draft_caches.causal(cells, [bound + step for bound in self._bounds])
                output, state = self._draft_step(rows, tokens[-1], state, cells, segments)
            if self.decoding.sample_drafts and not settings.greedy:
                q = tempered(draft.logits(output), settings)
                proposals.append(q.new_zeros(len(q), len(draft.rows)).index_add_(1, draft.ids, q))
                tokens.append(draw(proposals[-1], rows.uniform(Stream.DRAFT, depth)[:, step]))
            else:
                tokens.append(draft.ids[draft.logits(output).max(-1).indices])
        return Drafts(torch.stack(tokens, 1), depth - 1, depth), torch.stack(proposals, 1) if proposals else None

    def _propose(self, rows: _Rows) -> tuple[Drafts, Tensor | None]:
        def expand(level: int, tokens: Tensor, states: Tensor, lineage: Tensor) -> tuple[Tensor, Tensor]:
            depth = (self.draft.place.arange(lineage.shape[2]) // tokens.shape[1]).expand(len(tokens), -1)
            segments = self._draft_caches.tree(rows.last, depth, lineage, self._bounds)
            order = (rows.last[:, None] - 1 + level).expand_as(tokens)
            return self._draft_step(rows, tokens, states.flatten(0, 1), order, segments)

        if self.decoding.tree:
            return grow_tree(self.draft, self.decoding.tree, rows.token, rows.output, rows.state, expand), None
        return self._draft_chain(rows)

    def _verify(self, rows: _Rows, drafts: Drafts, q: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Along the accepted path: the tokens chosen, [B, depth + 1], the features, and the count accepted."""
        target, settings, steps, shape = self.target, self.encoder.settings, self.decoding.depth, drafts.tokens.shape
        order = rows.last[:, None] + drafts.depth
        if self.decoding.tree:
            segments = self._target_caches.tree(rows.last, drafts.depth, drafts.lineage(steps), self._bounds)
        else:
            segments = self._target_caches.causal(order, [bound + steps for bound in self._bounds])
        positions = (order + rows.shift[:, None]).flatten()
        states, features = target.forward(target.embed(drafts.tokens.flatten()), positions, segments, self._boundaries)
        logits, features = target.logits(states).unflatten(0, shape), features.unflatten(0, shape)
        drawing = rows.uniform(Stream.TARGET, drafts.depth)
        if q is not None:
            accepting = rows.uniform(Stream.ACCEPT, drafts.depth[:, :-1])
            tokens, accepted = accept_sampled(
                drafts.tokens[:, 1:], distribution(logits, settings), q, accepting, drawing
            )
            return tokens, features, accepted
        # Accepting an argmax draft x with probability p(x) is the same as sampling from p and seeing whether it is x.
        chosen, _ = choose(logits, settings, drawing)
        path, accepted = drafts.follow(steps, lambda _, node: chosen.gather(1, node))
        if self.decoding.tree:
            self._target_caches.move(rows.last[:, None] + path, rows.last[:, None] + target.place.arange(steps + 1))
        return chosen.gather(1, path), features[target.place.arange(shape[0])[:, None], path], accepted

    def _advance(self, rows: _Rows, tokens: Tensor, features: Tensor, accepted: Tensor) -> None:
        """Write true features over the drafter's guesses, and move on. A finished row stays where it is."""
        steps, each = self.draft.place.arange(tokens.shape[1]), self.draft.place.arange(len(tokens))
        cells = rows.last[:, None] + steps
        self._bounds = [bound + len(steps) for bound in self._bounds]
        segments = self._draft_caches.causal(cells, self._bounds)
        results = self._draft_step(rows, tokens, self._project(features.flatten(0, 1)), cells, segments)
        rows.output, rows.state = (result.unflatten(0, tokens.shape)[each, accepted] for result in results)
        moved = torch.where(rows.done, 0, accepted + 1)
        rows.token, rows.last, rows.produced = tokens[each, accepted], rows.last + moved, rows.produced + moved
        stopped = (self._stops(tokens) & (steps <= accepted[:, None])).any(1)
        rows.done = rows.done | stopped | (rows.produced >= self.encoder.settings.max_new_tokens)

    def _clock(self, timed: bool) -> float:
        if timed:
            self.target.place.wait()
        return time.perf_counter() if timed else 0.0

    def _round(self, rows: _Rows, *, timed: bool) -> Tensor:
        """For each row: its request, the count accepted (-1 once finished), and the tokens."""
        began = self._clock(timed)
        drafts, q = self._propose(rows)
        drafted = self._clock(timed)
        tokens, features, accepted = self._verify(rows, drafts, q)
        verified = self._clock(timed)
        entry = torch.cat([rows.request[:, None], accepted.masked_fill(rows.done, -1)[:, None], tokens], dim=1)
        self._advance(rows, tokens, features, accepted)
        self.verify_seconds += verified - drafted
        self.draft_seconds += drafted - began + self._clock(timed) - verified
        return entry

    @torch.inference_mode()
    def run(self, requests: Sequence[Request], advanced: Callable[[float], None]) -> list[Speculated]:
        """The requests come shortest first."""
        rows, place, limit = self._start(requests), self.target.place, self.encoder.settings.max_new_tokens
        outputs, rounds, log = [[token] for token in rows.token.tolist()], [list[int]() for _ in requests], []
        while True:
            done, last, produced = torch.stack([rows.done.long(), rows.last, rows.produced]).tolist()
            running = {row for row, finished in enumerate(done) if not finished}
            advanced(len(requests) - sum(1 - produced[row] / limit for row in running))
            if not running:
                break
            self._draft_caches.keep(running)
            order = self._target_caches.keep(running)
            rows, self._bounds = rows.select(place.integers(order)), [last[row] + 1 for row in order]
            log += [self._round(rows, timed=not turn) for turn in range(STEPS_BETWEEN_LOOKS[place.on_cpu] // 2)]
        self._target_caches = self._draft_caches = Caches([])
        for request, accepted, *tokens in torch.cat(log).tolist() if log else ():
            outputs[request] += tokens[: accepted + 1]
            rounds[request] += [accepted] * (accepted >= 0)
        answers = (output[: self.encoder.answer_length(output)] for output in outputs)
        return [Speculated(answer, tuple(accepted)) for answer, accepted in zip(answers, rounds, strict=True)]
