"""Plain decoding, in one pass that both chooses the tokens and keeps the hidden states."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.formats.torch import from_torch
from eaglekit.io.tensors import Array, from_array
from eaglekit.nn.device import ByDevice, inference
from eaglekit.nn.overhead import Overhead
from eaglekit.nn.penalties import adjusted
from eaglekit.nn.sampling import Stream, choose
from eaglekit.progress import Advanced
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.generate.batching import BatchLimits
from eaglekit.target.generate.begun import Begun, as_asked, begun_of
from eaglekit.target.generate.prefill import shared_length
from eaglekit.target.generate.rows import CachedRows, OwnCacheRows, PagedRows, Rows
from eaglekit.target.model import TargetModel
from eaglekit.trace.records import Recording

STEPS_BETWEEN_SYNCS = ByDevice(cpu=2, accelerator=16)  # looking at the tokens makes the host wait for the device


@dataclass(slots=True, kw_only=True)
class _Answer:
    """One that is being generated."""

    request: Request
    random: Array  # for each token
    hidden_states: list[Tensor]  # in parts, each [tokens, layers, size]
    positions: Tensor | None
    wanted: int  # tokens; fewer once its answer has ended
    has_ended: bool = False
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        return max(0, self.wanted - len(self.tokens))

    def next_random(self, count: int) -> Array:
        """An idle row may be given any."""
        start = len(self.tokens) if self.left else 0
        return np.resize(self.random[start : start + count], count)


@dataclass(frozen=True, slots=True, kw_only=True)
class Generator:
    model: TargetModel
    encoder: Encoder
    layer_ids: tuple[int, ...]
    lookahead: int  # the longest chain that is to be checked against the answers
    steps: int  # the most tokens that are generated for any request; they run past its answer, for the last drafts
    limits: BatchLimits
    # After every step, it hears of all the answers that have ended, and of those under way.
    stepped: Callable[[Sequence[Recording], Iterable[tuple[Request, Begun]]], None] = lambda *_: None
    may_page: bool = True  # not where it is timed against speculative decoding, which has no paged cache
    overhead: Overhead = field(default_factory=Overhead)

    def _random(self, answers: Sequence[_Answer], count: int) -> Tensor:
        """[count, B]."""
        return self.model.placement.sent(torch.from_numpy(np.stack([each.next_random(count) for each in answers], 1)))

    def _note(self, answers: Sequence[_Answer], tokens: Tensor, probabilities: Tensor) -> None:
        """Both are [B, count]. Only this makes the host wait for the device."""
        for answer, own, own_probabilities in zip(answers, tokens.tolist(), probabilities.tolist(), strict=True):
            if not answer.left:
                continue
            checked = len(answer.tokens)
            answer.tokens += own
            answer.probabilities += own_probabilities
            if not answer.has_ended and (
                length := self.encoder.answer_length(answer.request, answer.tokens, checked=checked)
            ):
                answer.has_ended = True
                answer.wanted = length + self.lookahead - 1

    def _choose(self, logits: Tensor, answers: Sequence[_Answer], uniform: Tensor) -> tuple[Tensor, Tensor]:
        samplers = [answer.request.sampler for answer in answers]
        return choose(adjusted(logits, samplers, [answer.tokens for answer in answers]), samplers, uniform)

    def _admit(self, rows: Rows, requests: Sequence[Request]) -> list[_Answer]:
        """The target reads the prompts, and chooses the first token of each answer."""
        admitted = rows.admit(requests)
        self.model.check_finite(admitted.logits)
        answers = [
            _Answer(
                request=request,
                random=request.sampler.uniforms(Stream.TARGET, self.steps),
                hidden_states=[hidden_states],
                positions=positions,
                wanted=request.sampling.max_new_tokens + self.lookahead - 1,
                tokens=list(begun_of(request).tokens),
                probabilities=list(begun_of(request).probabilities),
            )
            for request, hidden_states, positions in zip(
                requests, admitted.hidden_states, admitted.positions, strict=True
            )
        ]
        tokens, probabilities = self._choose(admitted.logits, answers, self._random(answers, 1)[0])
        self._note(answers, tokens[:, None], probabilities[:, None])
        return answers

    def _advance(self, rows: Rows, answers: Sequence[_Answer]) -> None:
        """Several steps without a look at the tokens, unless a sampler needs them, and none past the caches' room."""
        placement = self.model.placement
        needs_history = any(answer.request.sampling.needs_history for answer in answers if answer.left)
        count = min(
            1 if needs_history else STEPS_BETWEEN_SYNCS.on(placement),
            self.steps - max(len(answer.tokens) for answer in answers if answer.left),
            max(answer.left for answer in answers),
        )
        began = time.perf_counter()
        running = [(answer, len(answer.tokens)) for answer in answers if answer.left]
        chosen = placement.integers([answer.tokens[-1] for answer in answers])
        by_step = []
        for uniform in self._random(answers, count):
            logits, captured = rows.step(chosen)
            chosen, probability = self._choose(logits, answers, uniform)
            by_step.append((chosen, probability, captured))
        self.model.check_finite(logits)
        tokens, probabilities, hidden_states = (torch.stack(column, dim=1) for column in zip(*by_step, strict=True))
        for answer, own in zip(answers, hidden_states, strict=True):
            if answer.left:
                answer.hidden_states.append(own)
        self._note(answers, tokens, probabilities)
        needed = max(answer.wanted - had for answer, had in running)
        self.overhead.add_since(began, share=max(0, 1 - needed / count))

    def _recording(self, answer: _Answer) -> Recording:
        request, length = as_asked(answer.request), answer.wanted - self.lookahead + 1
        slots = len(request.tokens) + length - 2
        hidden_states = torch.cat(answer.hidden_states)[:slots].transpose(0, 1).contiguous()
        answer.hidden_states.clear()
        probabilities = np.array(answer.probabilities[: answer.wanted], np.float32)
        return Recording(
            answer=self.encoder.answer(request, answer.tokens[:length], answer.tokens[length : answer.wanted]),
            tokens=from_array(np.array([*request.tokens, *answer.tokens[: answer.wanted]], np.int32)),
            hidden_states=from_torch(hidden_states.cpu()),
            probabilities=None if request.sampling.greedy else from_array(probabilities),
            positions=None if answer.positions is None else from_torch(answer.positions.int().cpu()),
        )

    def _run(self, rows: Rows, waiting: Sequence[Request], recordings: list[Recording], advanced: Advanced) -> None:
        """Rows whose answers have ended leave, and waiting requests take their place."""
        answers: list[_Answer] = []  # one for each row
        while waiting or any(answer.left for answer in answers):
            running = {row: answer.request for row, answer in enumerate(answers) if answer.left}
            count = rows.num_to_admit(waiting, list(running.values()))
            answers = [answers[row] for row in rows.keep(set(running), may_keep_idle=not count)]
            if count:
                answers += self._admit(rows, waiting[:count])
                waiting = waiting[count:]
            else:
                self._advance(rows, answers)
            began = time.perf_counter()
            recordings += [self._recording(answer) for answer in answers if answer.hidden_states and not answer.left]
            self.overhead.add_since(began)
            under_way = (each for each in answers if not each.has_ended)
            self.stepped(
                recordings, ((each.request, Begun(each.tokens[:], each.probabilities[:])) for each in under_way)
            )
            advanced(len(recordings) + sum(len(answer.tokens) / answer.wanted for answer in answers if answer.left))

    def _our_rows(self, requests: Sequence[Request]) -> Rows:
        if self.may_page and self.model.can_page(min(len(requests), self.limits.rows)):
            return PagedRows(self.model, self.layer_ids, self.limits, shared=shared_length(requests))
        return CachedRows(self.model, self.layer_ids, self.limits)

    @inference()
    def generate(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """The requests come shortest first. The recordings are in the same order."""
        recordings: list[Recording] = []
        on_ours = [request for request in requests if self.model.can_batch(request)]
        on_its_own = [request for request in requests if not self.model.can_batch(request)]
        self._run(self._our_rows(on_ours), on_ours, recordings, advanced)
        self._run(OwnCacheRows(self.model, self.layer_ids, self.limits), on_its_own, recordings, advanced)
        by_key = {recording.answer.key: recording for recording in recordings}
        return [by_key[request.key] for request in requests]
