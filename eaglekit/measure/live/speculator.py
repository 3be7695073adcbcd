"""Speculative decoding as an engine does it: draft, verify in one target pass, accept, rewind."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from eaglekit.drafters.proposer import Nodes, Observed, Proposer, State
from eaglekit.engines.deployment import Deployment
from eaglekit.measure.live.cache import LiveCache, following_tokens, observe_prompts
from eaglekit.measure.tree import Drafts, grow_tree
from eaglekit.nn.buckets import filled_to_bucket
from eaglekit.nn.device import inference
from eaglekit.nn.kv_cache import KVCache, new_kv_cache
from eaglekit.nn.penalties import adjusted, edits_logits
from eaglekit.nn.sampling import (
    Sampler,
    Stream,
    accept_sampled,
    all_greedy,
    by_row,
    choose,
    distribution,
    draw,
    tempered,
    uniforms,
)
from eaglekit.progress import Advanced
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.generate.generator import STEPS_BETWEEN_SYNCS
from eaglekit.target.generate.prefill import prefill
from eaglekit.target.model import TargetModel


@dataclass(slots=True, kw_only=True)
class _Rows:
    """The requests still running; every field has one entry for each."""

    last: Tensor  # the index of its last token, which the target has chosen but not yet read
    token: Tensor  # that token
    produced: Tensor  # output tokens so far
    limit: Tensor  # the most that it may produce; it then stays where it is
    shift: Tensor  # see `Prefilled.shifts`
    outputs: Tensor  # these two are the drafter's state at slot `last - 1`
    hidden: Tensor
    random: Tensor  # [B, streams, output positions]

    def select(self, order: Tensor) -> "_Rows":
        return _Rows(**{column.name: getattr(self, column.name)[order] for column in fields(self)})

    def uniform(self, stream: Stream, depth: Tensor) -> Tensor:
        """The random numbers for the tokens that follow nodes at these depths, [B, N]."""
        return self.random[:, stream].gather(1, self.produced[:, None] + depth)


@dataclass(slots=True, kw_only=True)
class _Batch:
    rows: _Rows
    requests: list[Request]
    results: list["Speculated"]
    target_caches: KVCache
    draft_caches: KVCache
    bounds: list[int]  # for each row, a number above `last` that the host knows

    @property
    def samplers(self) -> list[Sampler]:
        return [request.sampler for request in self.requests]


@dataclass(frozen=True, slots=True)
class Verified:
    """Along each row's accepted path."""

    tokens: Tensor  # [B, depth + 1]: the accepted drafts, then the target's own token
    hidden_states: Tensor  # [B, depth + 1, layers, size]
    accepted: Tensor  # [B]
    drafted: Tensor  # [B]


@dataclass(slots=True)
class Speculated:
    tokens: list[int]
    accepted: list[int] = field(default_factory=list)  # in each round
    drafted: list[int] = field(default_factory=list)  # in each round, the drafts that were there and fit the grammar
    length: int | None = None  # of its answer, once that has ended


@dataclass(slots=True, kw_only=True)
class Speculator:
    target: TargetModel
    proposer: Proposer
    encoder: Encoder
    deployment: Deployment
    new_tokens: int  # the most of any request
    draft_seconds: float = 0.0  # these two are sums over the rounds that were timed
    verify_seconds: float = 0.0

    @property
    def room(self) -> int:
        """The KV slots that a request may take beyond its prompt."""
        tree = self.deployment.tree
        nodes = max(tree.tokens, tree.steps * tree.top_k) if tree else self.deployment.k
        return self.new_tokens + self.deployment.k + nodes + 2

    def _start(self, requests: Sequence[Request]) -> _Batch:
        """The target reads the prompts and chooses each first token. Then the drafter observes them."""
        placement = self.target.placement
        lengths = [len(request.tokens) for request in requests]
        samplers = [request.sampler for request in requests]
        streams = [uniforms(samplers, stream, self.room, placement) for stream in Stream]
        start = prefill(self.target, requests, layer_ids=self.proposer.spec.layer_ids, room=self.room)
        logits = adjusted(self.target.logits(start.states), samplers, [()] * len(samplers))
        first, _ = choose(logits, samplers, streams[Stream.TARGET][:, 0])

        draft_caches = new_kv_cache(lengths, self.room, placement)
        prompts = [placement.integers(request.tokens) for request in requests]
        following = list(map(following_tokens, prompts, first))
        state = observe_prompts(
            self.proposer,
            draft_caches,
            tokens=prompts,
            following=following,
            start=start,
            placement=placement,
            cache_dtype=self.deployment.draft_cache_dtype,
        )
        rows = _Rows(
            last=placement.integers(lengths),
            token=first,
            produced=torch.ones_like(first),
            limit=placement.integers([request.sampling.max_new_tokens for request in requests]),
            shift=start.shifts,
            outputs=state.outputs,
            hidden=state.hidden,
            random=torch.stack(streams, dim=1),
        )
        results = [Speculated([token]) for token in first.tolist()]
        for request, result in zip(requests, results, strict=True):
            result.length = self.encoder.answer_length(request, result.tokens)
        return _Batch(
            rows=rows,
            requests=list(requests),
            results=results,
            target_caches=start.caches,
            draft_caches=draft_caches,
            bounds=[length + 1 for length in lengths],
        )

    def _draft_cache(self, batch: _Batch) -> LiveCache:
        return LiveCache(
            model=self.proposer,
            caches=batch.draft_caches,
            cache_dtype=self.deployment.draft_cache_dtype,
            last=batch.rows.last,
            token=batch.rows.token,
            shift=batch.rows.shift,
            bounds=batch.bounds,
        )

    def _draft_distribution(self, logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
        """Over the target's vocabulary."""
        by_head_row = by_row(tempered, logits, samplers)
        by_token = by_head_row.new_zeros(len(logits), len(self.proposer.head_rows))
        return by_token.index_add_(1, self.proposer.token_ids, by_head_row)

    def _draft(self, batch: _Batch) -> tuple[Drafts, Tensor | None]:
        """The drafts and, if they were sampled, their distributions."""
        rows, k = batch.rows, self.deployment.k
        state = State(rows.outputs, rows.hidden)
        cache = self._draft_cache(batch)
        if self.deployment.tree:
            return grow_tree(self.proposer, self.deployment.tree, roots=rows.token, state=state, cache=cache), None

        depth = self.target.placement.arange(k + 1).expand(len(rows.last), -1)
        tokens = [rows.token]
        distributions = []

        def choose_one(level: int, outputs: Tensor) -> Nodes:
            logits = self.proposer.logits(outputs)
            if self.deployment.sample_drafts and not all_greedy(batch.samplers):
                distributions.append(self._draft_distribution(logits, batch.samplers))
                tokens.append(draw(distributions[-1], rows.uniform(Stream.DRAFT, depth)[:, level]))
            else:
                tokens.append(self.proposer.likeliest(logits))
            return Nodes(tokens[-1][:, None])

        self.proposer.propose(state, k, choose_one, cache)
        chain = Drafts(torch.stack(tokens, dim=1), parents=depth - 1, depth=depth)
        return chain, torch.stack(distributions, dim=1) if distributions else None

    def _score(self, batch: _Batch, drafts: Drafts) -> tuple[Tensor, Tensor]:
        """The target's logits and hidden states at every node, from one pass."""
        rows, steps, caches = batch.rows, self.deployment.k, batch.target_caches
        indices = rows.last[:, None] + drafts.depth
        if self.deployment.tree:
            segments = caches.tree(rows.last, depth=drafts.depth, lineage=drafts.lineage(steps), bounds=batch.bounds)
        else:
            segments = caches.causal(indices, [bound + steps for bound in batch.bounds])
        tokens = drafts.tokens.flatten()
        positions = (indices + rows.shift[:, None]).flatten()
        states, hidden_states = self.target.forward(
            tokens, positions, segments=segments, layer_ids=self.proposer.spec.layer_ids
        )
        shape = drafts.tokens.shape
        return self.target.logits(states).unflatten(0, shape), hidden_states.unflatten(0, shape)

    def _as_requested(self, batch: _Batch, drafts: Drafts, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits at every node, after penalties on the path to it; and the deepest draft that the grammar takes."""
        deepest = torch.full_like(batch.rows.last, self.deployment.k)
        if not edits_logits(batch.samplers):
            return logits, deepest
        outputs, valid = [], []
        tokens_by_row, parents_by_row = torch.stack([drafts.tokens, drafts.parents]).tolist()
        for sampler, result, tokens, parents in zip(
            batch.samplers, batch.results, tokens_by_row, parents_by_row, strict=True
        ):
            paths = [result.tokens]
            for token, parent in zip(tokens[1:], parents[1:], strict=True):
                paths.append([*paths[parent], token])
            outputs += paths
            length = max(map(sampler.grammar.valid_length if sampler.grammar else len, paths))
            valid.append(max(0, length - len(result.tokens)))
        samplers = [sampler for sampler in batch.samplers for _ in range(logits.shape[1])]
        return adjusted(logits.flatten(0, 1), samplers, outputs).view_as(logits), self.target.placement.integers(valid)

    def verify(self, batch: _Batch, drafts: Drafts, q: Tensor | None) -> Verified:
        rows, steps = batch.rows, self.deployment.k
        logits, hidden_states = self._score(batch, drafts)
        logits, drafted = self._as_requested(batch, drafts, logits)
        drawing = rows.uniform(Stream.TARGET, drafts.depth)
        if q is not None:
            tokens, accepted = accept_sampled(
                drafts.tokens[:, 1:],
                p=by_row(distribution, logits, batch.samplers),
                q=q,
                accepting=rows.uniform(Stream.ACCEPT, drafts.depth[:, :-1]),
                drawing=drawing,
            )
            return Verified(tokens, hidden_states, accepted.minimum(drafted), drafted)
        # Accepting an argmax draft x with probability p(x) is the same as sampling from p and seeing whether it is x.
        chosen, _ = choose(logits, batch.samplers, drawing)
        path, accepted = drafts.follow(steps, lambda _, node: chosen.gather(1, node))
        if self.deployment.tree:
            base = rows.last[:, None]
            batch.target_caches.move(base + path, base + self.target.placement.arange(steps + 1))
        each_row = self.target.placement.arange(len(path))[:, None]
        return Verified(chosen.gather(1, path), hidden_states[each_row, path], accepted.minimum(drafted), drafted)

    def _advance(self, batch: _Batch, verified: Verified) -> None:
        """The drafter observes the true hidden states in place of its guesses. A finished row stays where it is."""
        rows, tokens, accepted = batch.rows, verified.tokens, verified.accepted
        row_count, length = tokens.shape
        step = self._draft_cache(batch).rewind(length)
        read = torch.cat([rows.token[:, None], tokens[:, :-1]], dim=1)
        observed = Observed(
            tokens=read.flatten(), following=tokens.flatten(), hidden_states=verified.hidden_states.flatten(0, 1)
        )
        state = self.proposer.observe(observed, step)
        last_accepted = self.target.placement.arange(row_count) * length + accepted
        rows.outputs = state.outputs[last_accepted]
        rows.hidden = state.hidden[last_accepted]
        rows.token = tokens.flatten()[last_accepted]

        moved = torch.where(rows.produced >= rows.limit, 0, accepted + 1)
        rows.last = rows.last + moved
        rows.produced = rows.produced + moved
        batch.bounds = [bound + length for bound in batch.bounds]

    def _clock(self, timed: bool) -> float:
        if not timed:
            return 0.0
        self.target.placement.wait()
        return time.perf_counter()

    def _round(self, batch: _Batch, *, timed: bool) -> Tensor:
        """Gives a line for each row: the drafts checked and accepted, and the tokens."""
        began = self._clock(timed)
        drafts, q = self._draft(batch)
        drafted = self._clock(timed)
        verified = self.verify(batch, drafts, q)
        scored = self._clock(timed)
        lines = torch.cat([verified.drafted[:, None], verified.accepted[:, None], verified.tokens], dim=1)
        self._advance(batch, verified)
        self.verify_seconds += scored - drafted
        self.draft_seconds += (drafted - began) + (self._clock(timed) - scored)
        return lines

    def _note(self, batch: _Batch, log: Sequence[Tensor]) -> None:
        """Only this makes the host wait for the device. A row may have run on after its answer had ended."""
        for request, result, lines in zip(
            batch.requests, batch.results, torch.stack(list(log), 1).tolist(), strict=True
        ):
            for drafted, accepted, *tokens in lines:
                if result.length:
                    break
                checked = len(result.tokens)
                result.tokens += tokens[: accepted + 1]
                result.accepted.append(accepted)
                result.drafted.append(drafted)
                result.length = self.encoder.answer_length(request, result.tokens, checked=checked)

    def _drop_finished(self, batch: _Batch) -> float:
        """Gives how many requests' worth of work may be left. An idle row stays where its answer ended."""
        placement = self.target.placement
        running = {row for row, result in enumerate(batch.results) if not result.length}
        left = sum(1 - len(batch.results[row].tokens) / batch.requests[row].sampling.max_new_tokens for row in running)
        kept = filled_to_bucket(running, len(batch.results), placement)
        batch.draft_caches.keep(kept)
        order = batch.target_caches.keep(kept)
        batch.rows = batch.rows.select(placement.integers(order))
        batch.requests = [batch.requests[row] for row in order]
        batch.results = [batch.results[row] for row in order]
        ends = [
            len(request.tokens) + len(result.tokens)
            for request, result in zip(batch.requests, batch.results, strict=True)
        ]
        batch.bounds = ends
        batch.rows.last = placement.integers(ends) - 1
        batch.rows.limit = batch.rows.limit * placement.integers([row in running for row in order])
        return float(left)

    @inference()
    def run(self, requests: Sequence[Request], advanced: Advanced) -> list[Speculated]:
        """The requests come shortest first."""
        batch = self._start(requests)
        results = batch.results
        needs_history = any(request.sampling.needs_history for request in requests)
        rounds_between_syncs = 1 if needs_history else STEPS_BETWEEN_SYNCS.on(self.target.placement) // 2
        while left := self._drop_finished(batch):
            advanced(len(requests) - left)
            self._note(batch, [self._round(batch, timed=turn == 0) for turn in range(rounds_between_syncs)])
        advanced(len(requests))
        for result in results:
            result.tokens = result.tokens[: result.length]
        return results
