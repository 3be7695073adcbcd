"""Speculative decoding as an engine does it: draft, verify in one target pass, accept, rewind."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eaglekit.drafters.alternatives import Lookup
from eaglekit.drafters.proposer import Nodes, Observed, Proposer, State
from eaglekit.engines.alternatives import takes_earliest_match
from eaglekit.engines.deployment import Deployment
from eaglekit.measure.live.batch import Batch, Rows, Speculated
from eaglekit.measure.live.cache import LiveCache, following_tokens, observe_prompts
from eaglekit.measure.live.rereading import reread_chains, reread_prompts
from eaglekit.measure.lookup import NgramIndex
from eaglekit.measure.tree import Drafts, grow_tree
from eaglekit.nn.device import inference
from eaglekit.nn.kv_cache import KVCache, new_kv_cache
from eaglekit.nn.overhead import Overhead
from eaglekit.nn.penalties import adjusted, edits_logits
from eaglekit.nn.sampling import (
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
from eaglekit.target.generate.prefill import Prefilled, prefill
from eaglekit.target.model import TargetModel


@dataclass(frozen=True, slots=True)
class Proposal:
    drafts: Drafts
    depths: Tensor  # [B]: how deep each row's drafts go; any further ones are padding
    q: Tensor | None = None  # the drafter's distributions over the target's vocabulary, if the drafts were sampled


@dataclass(frozen=True, slots=True)
class Verified:
    """Along each row's accepted path."""

    tokens: Tensor  # [B, depth + 1]: the accepted drafts, then the target's own token
    hidden_states: Tensor  # [B, depth + 1, layers, size]
    accepted: Tensor  # [B]
    drafted: Tensor  # [B]


@dataclass(slots=True, kw_only=True)
class Speculator:
    target: TargetModel
    proposer: Proposer | Lookup
    encoder: Encoder
    deployment: Deployment
    new_tokens: int  # the most of any request
    draft_seconds: float = 0.0  # these two are sums over the rounds that were timed
    verify_seconds: float = 0.0
    overhead: Overhead = field(default_factory=Overhead)

    @property
    def room(self) -> int:
        """The KV slots that a request may take beyond its prompt."""
        tree = self.deployment.tree
        nodes = max(tree.tokens, tree.steps * tree.top_k) if tree else self.deployment.k
        return self.new_tokens + self.deployment.k + nodes + 2

    @property
    def layer_ids(self) -> tuple[int, ...]:
        return () if isinstance(self.proposer, Lookup) else self.proposer.spec.layer_ids

    def _observe_prompts(self, requests: Sequence[Request], first: Tensor, start: Prefilled, caches: KVCache) -> State:
        if isinstance(self.proposer, Lookup):
            return State(first, first)
        prompts = [self.target.placement.integers(request.tokens) for request in requests]
        return observe_prompts(
            self.proposer,
            caches,
            tokens=prompts,
            following=list(map(following_tokens, prompts, first)),
            start=start,
            placement=self.target.placement,
            cache_dtype=self.deployment.draft_cache_dtype,
        )

    def _start(self, requests: Sequence[Request]) -> Batch:
        """The target reads the prompts and chooses each first token. Then the drafter observes them."""
        placement = self.target.placement
        lengths = [len(request.tokens) for request in requests]
        samplers = [request.sampler for request in requests]
        streams = [uniforms(samplers, stream, self.room, placement) for stream in Stream]
        read = prefill if self.target.has_static_cache else reread_prompts
        start = read(self.target, requests, layer_ids=self.layer_ids, room=self.room)
        logits = adjusted(self.target.logits(start.states), samplers, [()] * len(samplers))
        first, _ = choose(logits, samplers, streams[Stream.TARGET][:, 0])

        draft_caches = new_kv_cache(lengths, self.room, placement)
        state = self._observe_prompts(requests, first, start, draft_caches)
        rows = Rows(
            last=placement.integers(lengths),
            token=first,
            produced=torch.ones_like(first),
            limit=placement.integers([request.sampling.max_new_tokens for request in requests]),
            shift=start.shifts,
            outputs=state.outputs,
            hidden=state.hidden,
            random=torch.stack(streams, dim=1),
        )
        results = list(map(Speculated, requests))
        for result, token in zip(results, first.tolist(), strict=True):
            result.extend([token], self.encoder)
        return Batch(rows=rows, results=results, target_caches=start.caches, draft_caches=draft_caches)

    def _draft_cache(self, model: Proposer, batch: Batch) -> LiveCache:
        return LiveCache(
            model=model,
            caches=batch.draft_caches,
            cache_dtype=self.deployment.draft_cache_dtype,
            last=batch.rows.last,
            token=batch.rows.token,
            shift=batch.rows.shift,
            bounds=batch.bounds,
        )

    def _chain(self, tokens: Tensor) -> Drafts:
        depth = self.target.placement.arange(tokens.shape[1]).expand_as(tokens)
        return Drafts(tokens, parents=depth - 1, depth=depth)

    def _look_up(self, lookup: Lookup, batch: Batch) -> Proposal:
        k, chains, counts = self.deployment.k, [], []
        for result in batch.results:
            result.index = result.index or NgramIndex(lookup, takes_earliest=takes_earliest_match(self.deployment))
            tokens = [*result.request.tokens, *result.tokens]
            found = result.index.drafts(tokens, len(tokens), k)
            chains.append([tokens[-1], *found, *[0] * (k - len(found))])
            counts.append(len(found))
        integers = self.target.placement.integers
        return Proposal(self._chain(integers(chains)[:, : max(counts) + 1]), integers(counts))

    def _draft(self, batch: Batch) -> Proposal:
        model, rows, k = self.proposer, batch.rows, self.deployment.k
        if isinstance(model, Lookup):
            return self._look_up(model, batch)
        state, cache = State(rows.outputs, rows.hidden), self._draft_cache(model, batch)
        counts = torch.full_like(rows.last, k)
        if self.deployment.tree:
            return Proposal(grow_tree(model, self.deployment.tree, roots=rows.token, state=state, cache=cache), counts)

        tokens = [rows.token]
        distributions = []

        def choose_one(level: int, outputs: Tensor) -> Nodes:
            logits = model.logits(outputs)
            if self.deployment.sample_drafts and not all_greedy(batch.samplers):
                by_token = logits.new_zeros(len(logits), len(model.head_rows), dtype=torch.float32)
                distributions.append(by_token.index_add_(1, model.token_ids, by_row(tempered, logits, batch.samplers)))
                tokens.append(draw(by_token, rows.uniform(Stream.DRAFT, torch.full_like(counts[:, None], level))[:, 0]))
            else:
                tokens.append(model.likeliest(logits))
            return Nodes(tokens[-1][:, None])

        model.propose(state, k, choose_one, cache)
        q = torch.stack(distributions, dim=1) if distributions else None
        return Proposal(self._chain(torch.stack(tokens, dim=1)), counts, q)

    def _read_nodes(self, batch: Batch, drafts: Drafts) -> tuple[Tensor, Tensor]:
        """The target's final and hidden states at every node, from one pass."""
        if not self.target.has_static_cache:
            texts = [[*result.request.tokens, *result.tokens] for result in batch.results]
            return reread_chains(self.target, texts, drafts.tokens, self.layer_ids)
        rows, steps, caches = batch.rows, self.deployment.k, batch.target_caches
        indices = rows.last[:, None] + drafts.depth
        if self.deployment.tree:
            segments = caches.tree(rows.last, depth=drafts.depth, lineage=drafts.lineage(steps), bounds=batch.bounds)
        else:
            segments = caches.causal(indices, [bound + steps for bound in batch.bounds])
        tokens = drafts.tokens.flatten()
        positions = (indices + rows.shift[:, None]).flatten()
        return self.target.forward(tokens, positions, segments=segments, layer_ids=self.layer_ids)

    def _score(self, batch: Batch, drafts: Drafts) -> tuple[Tensor, Tensor]:
        states, hidden_states = self._read_nodes(batch, drafts)
        shape = drafts.tokens.shape
        return self.target.logits(states).unflatten(0, shape), hidden_states.unflatten(0, shape)

    def _as_requested(self, batch: Batch, drafts: Drafts, logits: Tensor) -> tuple[Tensor, Tensor]:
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

    def verify(self, batch: Batch, proposal: Proposal) -> Verified:
        rows, steps, drafts, q = batch.rows, self.deployment.k, proposal.drafts, proposal.q
        logits, hidden_states = self._score(batch, drafts)
        logits, valid = self._as_requested(batch, drafts, logits)
        drafted = valid.minimum(proposal.depths)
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

    def _advance(self, batch: Batch, verified: Verified) -> None:
        """The drafter observes the true hidden states in place of its guesses. A finished row stays where it is."""
        rows, tokens, accepted = batch.rows, verified.tokens, verified.accepted
        row_count, length = tokens.shape
        last_accepted = self.target.placement.arange(row_count) * length + accepted
        if not isinstance(self.proposer, Lookup):
            read = torch.cat([rows.token[:, None], tokens[:, :-1]], dim=1)
            hidden_states = verified.hidden_states.flatten(0, 1)
            observed = Observed(tokens=read.flatten(), following=tokens.flatten(), hidden_states=hidden_states)
            state = self.proposer.observe(observed, self._draft_cache(self.proposer, batch).rewind(length))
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

    def _round(self, batch: Batch, *, timed: bool) -> Tensor:
        """Gives a line for each row: the drafts checked and accepted, and the tokens."""
        began = self._clock(timed)
        proposal = self._draft(batch)
        drafted = self._clock(timed)
        verified = self.verify(batch, proposal)
        scored = self._clock(timed)
        lines = torch.cat([verified.drafted[:, None], verified.accepted[:, None], verified.tokens], dim=1)
        self._advance(batch, verified)
        self.verify_seconds += scored - drafted
        self.draft_seconds += (drafted - began) + (self._clock(timed) - scored)
        return lines

    def _run_rounds(self, batch: Batch, most: int) -> None:
        """Several without a look at the tokens, but none past the one in which every answer could reach its limit."""
        count = min(most, math.ceil(batch.most_tokens_left / (self.deployment.k + 1)))
        began = time.perf_counter()
        counted = batch.note([self._round(batch, timed=turn == 0) for turn in range(count)], self.encoder)
        self.overhead.add_since(began, share=1 - counted / count)

    @inference()
    def run(self, requests: Sequence[Request], advanced: Advanced) -> list[Speculated]:
        """The requests come shortest first."""
        batch = self._start(requests)
        results = batch.results
        needs_history = isinstance(self.proposer, Lookup) or any(request.sampling.needs_history for request in requests)
        needs_history |= not self.target.has_static_cache
        rounds_between_syncs = 1 if needs_history else STEPS_BETWEEN_SYNCS.on(self.target.placement) // 2
        while left := batch.drop_finished(self.target.placement):
            advanced(len(requests) - left)
            self._run_rounds(batch, rounds_between_syncs)
        advanced(len(requests))
        for result in results:
            result.tokens = result.tokens[: result.length]
        return results
