"""Plain decoding, in one pass that both chooses the tokens and keeps the features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eaglekit.decode.prefill import prefill
from eaglekit.decode.requests import Encoder, Request
from eaglekit.decode.sampling import Stream, choose, uniforms
from eaglekit.decode.target_model import TargetModel, multimodal_positions
from eaglekit.decode.trace import Recording
from eaglekit.files.tensors import from_array
from eaglekit.files.torch import from_torch
from eaglekit.findings import Code, EaglekitError

STEPS_BETWEEN_LOOKS = {True: 2, False: 16}  # by `on_cpu`: looking at the tokens makes the host wait for the device


@dataclass(frozen=True, slots=True)
class Generator:
    model: TargetModel
    encoder: Encoder
    boundaries: tuple[int, ...]
    lookahead: int

    @property
    def steps(self) -> int:
        return self.encoder.settings.max_new_tokens + self.lookahead - 1

    def _finished(self, tokens: Sequence[int]) -> bool:
        length = self.encoder.answer_length(tokens)
        return length is not None and len(tokens) >= length + self.lookahead - 1

    def _recording(
        self, request: Request, tokens: list[int], chances: Tensor, features: Tensor, positions: Tensor | None
    ) -> Recording:
        length = self.encoder.answer_length(tokens) or len(tokens)
        kept = length + self.lookahead - 1
        return Recording(
            self.encoder.answer(request, tokens[:length]),
            from_array(np.array([*request.tokens, *tokens[:kept]], np.int32)),
            from_torch(features[: len(request.tokens) + length - 2].transpose(0, 1)),
            None if self.encoder.settings.greedy else from_torch(chances[:kept]),
            None if positions is None else from_torch(positions.int()),
        )

    def _check_finite(self, states: Tensor) -> None:
        if not states.isfinite().all():
            message = f"The target computes NaN or infinite values in {self.model.place.dtype_name}."
            raise EaglekitError(Code.NOT_FINITE, message, "Check its weights, or use --dtype float32.")

    def _batched(self, requests: Sequence[Request], advanced: Callable[[float], None]) -> list[Recording]:
        model, place, settings = self.model, self.model.place, self.encoder.settings
        start = prefill(model, requests, self.boundaries, self.steps)
        caches, states, rows = start.caches, start.states, list(range(len(requests)))
        active, lengths = place.integers(rows), place.integers([len(request.tokens) for request in requests])
        random = uniforms(settings, Stream.TARGET, (request.key for request in requests), self.steps, place.device)
        tokens, chances = torch.zeros_like(random, dtype=torch.long), torch.zeros_like(random)
        features = states.new_empty(len(rows), self.steps, len(self.boundaries), states.shape[1])
        for step in range(self.steps):
            chosen, chance = choose(model.logits(states), settings, random[active, step])
            tokens[active, step], chances[active, step] = chosen, chance
            if step % STEPS_BETWEEN_LOOKS[place.on_cpu] == 0 or step + 1 == self.steps:
                self._check_finite(states)
                so_far = tokens[active, : step + 1].tolist()
                order = caches.keep({index for index, row in enumerate(so_far) if not self._finished(row)})
                advanced(len(requests) - len(order) * (1 - step / self.steps))
                if not order:
                    break
                rows, chosen = [rows[index] for index in order], chosen[place.integers(order)]
                active = place.integers(rows)
            cells = lengths[active] + step
            segments = caches.causal(cells[:, None], [len(requests[row].tokens) + step + 1 for row in rows])
            states, tapped = model.forward(model.embed(chosen), cells + start.shifts[active], segments, self.boundaries)
            features[active, step] = tapped
        caches.groups.clear()
        answers, chances, features = tokens.tolist(), chances.cpu(), features.cpu()
        prompts = torch.cat(start.features).cpu().split([len(request.tokens) for request in requests])
        return [
            self._recording(
                request, answers[row], chances[row], torch.cat([prompts[row], features[row]]), start.positions[row]
            )
            for row, request in enumerate(requests)
        ]

    def _alone(self, request: Request) -> Recording:
        """Through the model's own cache, for targets with recurrent state and others that ours cannot hold."""
        model, settings = self.model, self.encoder.settings
        random = uniforms(settings, Stream.TARGET, [request.key], self.steps, model.place.device)[0]
        inputs, tokens, chances, features = model.model_inputs(request), list[int](), [], []
        with model.watching_inputs(stop=False) as seen:
            while not self._finished(tokens):
                with model.tapping(self.boundaries) as found:
                    output = model.model(**inputs, use_cache=True, logits_to_keep=1)
                states, tapped = model.stack(found, self.boundaries)
                self._check_finite(states)
                token, chance = choose(output.logits[0, -1].to(model.place.device), settings, random[len(tokens)])
                tokens.append(int(token))
                chances.append(chance)
                features.append(tapped)
                # transformers has renamed this argument, and the output's field with it.
                cache = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
                inputs = {"input_ids": token.view(1, 1), cache: output[cache]}
        positions = multimodal_positions(seen) if request.images else None
        return self._recording(request, tokens, torch.stack(chances).cpu(), torch.cat(features).cpu(), positions)

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], advanced: Callable[[float], None]) -> list[Recording]:
        """`advanced` hears how many requests' worth of work is done. The requests come shortest first."""
        together = [request for request in requests if self.model.batches(request)]
        recordings = self._batched(together, advanced) if together else []
        for request in (request for request in requests if not self.model.batches(request)):
            recordings.append(self._alone(request))
            advanced(len(recordings))
        return recordings
