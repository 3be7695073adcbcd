"""Plain decoding, in one pass that both chooses the tokens and keeps the features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eaglekit.files.tensors import from_array
from eaglekit.files.torch import from_torch
from eaglekit.models.device import ByDevice
from eaglekit.runner.answers import Recording
from eaglekit.runner.prefill import Prefilled, prefill
from eaglekit.runner.requests import Encoder, Request
from eaglekit.runner.sampling import Stream, choose, uniforms
from eaglekit.runner.target_model import TargetModel, multimodal_positions

Advanced = Callable[[float], None]  # hears how many requests' worth of work is done

STEPS_BETWEEN_LOOKS = ByDevice(cpu=2, accelerator=16)  # looking at the tokens makes the host wait for the device
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # transformers has renamed it


@dataclass(frozen=True, slots=True)
class _Generated:
    """For one request, on the host. Each may run on past the answer's end."""

    tokens: list[int]
    probabilities: Tensor
    features: Tensor  # [prompt and output tokens, boundaries, size]
    positions: Tensor | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Generator:
    model: TargetModel
    encoder: Encoder
    boundaries: tuple[int, ...]
    lookahead: int  # the longest chain that is to be checked against the answers

    @property
    def steps(self) -> int:
        return self.encoder.settings.max_new_tokens + self.lookahead - 1

    def _is_finished(self, tokens: Sequence[int]) -> bool:
        length = self.encoder.answer_length(tokens)
        return length is not None and len(tokens) >= length + self.lookahead - 1

    def _recording(self, request: Request, generated: _Generated) -> Recording:
        length = self.encoder.answer_length(generated.tokens) or len(generated.tokens)
        kept = length + self.lookahead - 1
        slots = len(request.tokens) + length - 2
        return Recording(
            answer=self.encoder.answer(request, generated.tokens[:length]),
            tokens=from_array(np.array([*request.tokens, *generated.tokens[:kept]], np.int32)),
            features=from_torch(generated.features[:slots].transpose(0, 1)),
            probabilities=None if self.encoder.settings.greedy else from_torch(generated.probabilities[:kept]),
            positions=None if generated.positions is None else from_torch(generated.positions.int()),
        )

    def _decode(
        self, requests: Sequence[Request], start: Prefilled, advanced: Advanced
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each request and step: the token, its probability and its features. Finished rows drop out."""
        model, placement, settings = self.model, self.model.placement, self.encoder.settings
        lengths = [len(request.tokens) for request in requests]
        first_cells = placement.integers(lengths)
        keys = [request.key for request in requests]
        random = uniforms(settings, Stream.TARGET, keys, count=self.steps, device=placement.device)
        tokens = torch.zeros_like(random, dtype=torch.long)
        probabilities = torch.zeros_like(random)
        states = start.states
        features = states.new_empty(len(requests), self.steps, len(self.boundaries), states.shape[1])
        rows = list(range(len(requests)))  # those still running, in the order of the caches
        active = placement.integers(rows)

        for step in range(self.steps):
            chosen, probability = choose(model.logits(states), settings, random[active, step])
            tokens[active, step] = chosen
            probabilities[active, step] = probability
            if step % STEPS_BETWEEN_LOOKS.on(placement) == 0 or step + 1 == self.steps:
                model.check_finite(states)
                so_far = tokens[active, : step + 1].tolist()
                order = start.caches.keep({index for index, row in enumerate(so_far) if not self._is_finished(row)})
                advanced(len(requests) - len(order) * (1 - step / self.steps))
                if not order:
                    break
                rows = [rows[index] for index in order]
                active = placement.integers(rows)
                chosen = chosen[placement.integers(order)]
            cells = first_cells[active] + step
            segments = start.caches.causal(cells[:, None], [lengths[row] + step + 1 for row in rows])
            positions = cells + start.shifts[active]
            states, tapped = model.forward(chosen, positions, segments=segments, boundaries=self.boundaries)
            features[active, step] = tapped
        return tokens, probabilities, features

    def _batched(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        start = prefill(self.model, requests, boundaries=self.boundaries, room=self.steps)
        tokens, probabilities, features = self._decode(requests, start, advanced)
        start.caches.groups.clear()
        answers = tokens.tolist()
        probabilities = probabilities.cpu()
        features = features.cpu()
        prompt_features = torch.cat(start.features).cpu().split([len(request.tokens) for request in requests])
        recordings = []
        for row, request in enumerate(requests):
            generated = _Generated(
                tokens=answers[row],
                probabilities=probabilities[row],
                features=torch.cat([prompt_features[row], features[row]]),
                positions=start.positions[row],
            )
            recordings.append(self._recording(request, generated))
        return recordings

    def _alone(self, request: Request) -> Recording:
        """Through the model's own cache, for targets with recurrent state and others that ours cannot hold."""
        model, settings, device = self.model, self.encoder.settings, self.model.placement.device
        (random,) = uniforms(settings, Stream.TARGET, [request.key], count=self.steps, device=device)
        inputs = model.model_inputs(request)
        tokens: list[int] = []
        probabilities = []
        features = []
        with model.watching_inputs(stop=False) as first_inputs:
            while not self._is_finished(tokens):
                with model.tapping(self.boundaries) as found:
                    output = model.model(**inputs, use_cache=True, logits_to_keep=1)
                states, tapped = model.stack(found, self.boundaries)
                model.check_finite(states)
                token, probability = choose(output.logits[0, -1].to(device), settings, random[len(tokens)])
                tokens.append(int(token))
                probabilities.append(probability)
                features.append(tapped)
                cache = next(name for name in _CACHE_ARGUMENTS if name in output)
                inputs = {"input_ids": token.view(1, 1), cache: output[cache]}
        generated = _Generated(
            tokens=tokens,
            probabilities=torch.stack(probabilities).cpu(),
            features=torch.cat(features).cpu(),
            positions=multimodal_positions(first_inputs) if request.images else None,
        )
        return self._recording(request, generated)

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """The requests come shortest first."""
        together = [request for request in requests if self.model.can_batch(request)]
        recordings = self._batched(together, advanced) if together else []
        for request in requests:
            if not self.model.can_batch(request):
                recordings.append(self._alone(request))
                advanced(len(recordings))
        return recordings
