"""Plain decoding, in one pass that both chooses the tokens and keeps the features."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.formats.torch import from_torch
from eaglekit.io.tensors import Array, from_array
from eaglekit.nn.device import ByDevice, inference
from eaglekit.nn.sampling import Stream, choose
from eaglekit.progress import Advanced
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.generate.batching import BatchLimits
from eaglekit.target.generate.rows import CachedRows, OwnCacheRows, Rows
from eaglekit.target.model import TargetModel
from eaglekit.trace.records import Recording

STEPS_BETWEEN_LOOKS = ByDevice(cpu=2, accelerator=16)  # looking at the tokens makes the host wait for the device


def decoding_steps(encoder: Encoder, lookahead: int) -> int:
    """The most tokens that are generated for a request. They run past its answer, for the last round's drafts."""
    return encoder.settings.max_new_tokens + lookahead - 1


@dataclass(slots=True, kw_only=True)
class _Answer:
    """One that is being generated."""

    request: Request
    random: Array  # for each token
    features: list[Tensor]  # in parts, each [tokens, boundaries, size]
    positions: Tensor | None
    wanted: int  # tokens; fewer once a stop token has come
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
    boundaries: tuple[int, ...]
    lookahead: int  # the longest chain that is to be checked against the answers
    limits: BatchLimits

    def _random(self, answers: Sequence[_Answer], count: int) -> Tensor:
        """[count, B]."""
        return self.model.placement.sent(torch.from_numpy(np.stack([each.next_random(count) for each in answers], 1)))

    def _note(self, answers: Sequence[_Answer], tokens: Tensor, probabilities: Tensor) -> None:
        """Both are [B, count]. Only this makes the host wait for the device."""
        for answer, own, own_probabilities in zip(answers, tokens.tolist(), probabilities.tolist(), strict=True):
            if answer.left:
                answer.tokens += own
                answer.probabilities += own_probabilities
                if not self.encoder.stops.isdisjoint(own) and (length := self.encoder.answer_length(answer.tokens)):
                    answer.wanted = length + self.lookahead - 1

    def _join(self, rows: Rows, requests: Sequence[Request]) -> list[_Answer]:
        """The target reads the prompts, and chooses the first token of each answer."""
        steps = decoding_steps(self.encoder, self.lookahead)
        joined = rows.join(requests)
        self.model.check_finite(joined.logits)
        answers = [
            _Answer(
                request=request,
                random=request.sampler.uniforms(Stream.TARGET, steps),
                features=[features],
                positions=positions,
                wanted=steps,
            )
            for request, features, positions in zip(requests, joined.features, joined.positions, strict=True)
        ]
        samplers = [request.sampler for request in requests]
        tokens, probabilities = choose(joined.logits, samplers, self._random(answers, 1)[0])
        self._note(answers, tokens[:, None], probabilities[:, None])
        return answers

    def _advance(self, rows: Rows, answers: Sequence[_Answer]) -> None:
        """Several steps without a look at the tokens, but none past the most that any answer can take."""
        placement, steps = self.model.placement, decoding_steps(self.encoder, self.lookahead)
        count = min(
            STEPS_BETWEEN_LOOKS.on(placement),
            steps - max(len(answer.tokens) for answer in answers if answer.left),
            max(answer.left for answer in answers),
        )
        chosen = placement.integers([answer.tokens[-1] for answer in answers])
        samplers = [answer.request.sampler for answer in answers]
        by_step = []
        for uniform in self._random(answers, count):
            logits, tapped = rows.step(chosen)
            chosen, probability = choose(logits, samplers, uniform)
            by_step.append((chosen, probability, tapped))
        self.model.check_finite(logits)
        tokens, probabilities, features = (torch.stack(column, dim=1) for column in zip(*by_step, strict=True))
        for answer, own in zip(answers, features, strict=True):
            if answer.left:
                answer.features.append(own)
        self._note(answers, tokens, probabilities)

    def _recording(self, answer: _Answer) -> Recording:
        request, length = answer.request, answer.wanted - self.lookahead + 1
        slots = len(request.tokens) + length - 2
        features = torch.cat(answer.features)[:slots].transpose(0, 1).contiguous()
        answer.features.clear()
        probabilities = np.array(answer.probabilities[: answer.wanted], np.float32)
        return Recording(
            answer=self.encoder.answer(request, answer.tokens[:length]),
            tokens=from_array(np.array([*request.tokens, *answer.tokens[: answer.wanted]], np.int32)),
            features=from_torch(features.cpu()),
            probabilities=None if request.sampling.greedy else from_array(probabilities),
            positions=None if answer.positions is None else from_torch(answer.positions.int().cpu()),
        )

    def _run(self, rows: Rows, waiting: Sequence[Request], recordings: list[Recording], advanced: Advanced) -> None:
        """Rows whose answers have ended leave, and waiting requests take their place."""
        answers: list[_Answer] = []  # one for each row
        while waiting or any(answer.left for answer in answers):
            running = {row: answer.request for row, answer in enumerate(answers) if answer.left}
            count = rows.joining(waiting, list(running.values()))
            answers = [answers[row] for row in rows.keep(set(running), may_keep_idle=not count)]
            if count:
                answers += self._join(rows, waiting[:count])
                waiting = waiting[count:]
            else:
                self._advance(rows, answers)
            recordings += [self._recording(answer) for answer in answers if answer.features and not answer.left]
            advanced(len(recordings) + sum(len(answer.tokens) / answer.wanted for answer in answers if answer.left))

    @inference()
    def generate(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """The requests come shortest first. The recordings are in the same order."""
        recordings: list[Recording] = []
        on_ours = [request for request in requests if self.model.can_batch(request)]
        on_its_own = [request for request in requests if not self.model.can_batch(request)]
        self._run(CachedRows(self.model, self.boundaries, self.limits), on_ours, recordings, advanced)
        self._run(OwnCacheRows(self.model, self.boundaries, self.limits), on_its_own, recordings, advanced)
        by_key = {recording.answer.key: recording for recording in recordings}
        return [by_key[request.key] for request in requests]
