"""The features of answers that are already written: one parallel pass over each, and no cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from eaglekit.models.device import ByDevice
from eaglekit.runner.answers import Recording
from eaglekit.runner.fit import Scored, logged_recordings, scored_positions
from eaglekit.runner.generate import Advanced
from eaglekit.runner.lockstep import run_in_lockstep
from eaglekit.runner.requests import Encoder, Request
from eaglekit.runner.target_model import TargetModel, multimodal_positions
from eaglekit.spec.method import FINAL

_PASS_TOKENS = ByDevice(cpu=768, accelerator=16384)
_MOST_PADDING = 1.1
# A sweep is the requests that go through the layers together, and are stored together.
_SWEEP_TOKENS_IF_HELD = ByDevice(cpu=24_576, accelerator=262_144)
_STATES_IN_FLIGHT = 4  # for each token of a paused pass: its embedding, the residual stream and what rotates it


def _length(request: Request) -> int:
    return len(request.tokens) + len(request.logged)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoggedReader:
    model: TargetModel
    encoder: Encoder
    boundaries: tuple[int, ...]
    lookahead: int

    def _sweep_tokens(self) -> int:
        """A target that is not held is read once for each sweep, so those are as long as memory allows."""
        model, placement = self.model, self.model.placement
        state_bytes = model.target.hidden_size * placement.dtype.itemsize
        host_bytes = (len(self.boundaries) + _STATES_IN_FLIGHT * placement.on_cpu) * state_bytes
        for_weights = 0 if model.is_held else 3 * max(layer.bytes for layer in model.layers) // 2
        on_device = placement.working_bytes(placement.device, besides=for_weights)
        on_the_host = placement.working_bytes(torch.device("cpu"), besides=for_weights * placement.on_cpu)
        most = min(on_device // (_STATES_IN_FLIGHT * state_bytes), on_the_host // host_bytes)
        return min(most, _SWEEP_TOKENS_IF_HELD.on(placement)) if model.is_held else most

    def sweeps(self, requests: Sequence[Request], most_rows: int | None) -> Iterator[list[Request]]:
        """Shortest first."""
        most_tokens = self._sweep_tokens()
        sweep: list[Request] = []
        tokens = 0
        for request in sorted(requests, key=_length):
            if sweep and (tokens + _length(request) > most_tokens or len(sweep) == most_rows):
                yield sweep
                sweep, tokens = [], 0
            sweep.append(request)
            tokens += _length(request)
        if sweep:
            yield sweep

    def _passes(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Rows are padded at the end, which changes nothing before it in any causal model, hybrid or not."""
        rows: list[Request] = []
        for request in requests:
            is_full = (len(rows) + 1) * _length(request) > _PASS_TOKENS.on(self.model.placement)
            if rows and (
                is_full or request.images or rows[0].images or _length(request) > _MOST_PADDING * _length(rows[0])
            ):
                yield rows
                rows = []
            rows.append(request)
        yield rows

    def _inputs(self, rows: Sequence[Request]) -> dict[str, Any]:
        """For the language model. With images, they are what the outer model would hand it."""
        model = self.model
        width = max(map(_length, rows))
        padded = [[*row.tokens, *row.logged, *row.logged[-1:] * (width - _length(row))] for row in rows]
        tokens = model.placement.integers(padded)
        if not rows[0].images:
            return {"input_ids": tokens}
        inputs = model.model_inputs(rows[0])
        for name, value in inputs.items():
            if value.shape == (1, len(rows[0].tokens)) and not name.startswith(("pixel", "image")):
                inputs[name] = torch.nn.functional.pad(value, (0, len(rows[0].logged)), value=name == "attention_mask")
        with model.watching_inputs(stop=True) as seen:
            model.model(**inputs | {"input_ids": tokens}, use_cache=False)
        return seen

    def _read_pass(self, rows: Sequence[Request], inputs: dict[str, Any], scored: list[Scored]) -> None:
        found = self.model.read_whole(inputs)
        self.model.check_finite(found[FINAL])
        for row, request in enumerate(rows):
            states = [found[boundary][row, : _length(request)].cpu() for boundary in self.boundaries]
            each = Scored(
                request=request,
                features=torch.stack(states).to(self.model.placement.dtype),
                states=found[FINAL][row, scored_positions(request)],
                positions=multimodal_positions(inputs) if request.images else None,
            )
            scored.append(each)

    def _read_together(self, requests: Sequence[Request], advanced: Advanced, *, ours: bool) -> list[Scored]:
        model = self.model
        scored: list[Scored] = []
        passes = [partial(self._read_pass, rows, self._inputs(rows), scored) for rows in self._passes(requests)]
        with model.tapping(self.boundaries), model.attending(ours=ours):
            if model.is_held:
                for each in passes:
                    each()
                    advanced(len(scored))
            else:
                run_in_lockstep(passes, model.layers, lambda share: advanced(share * len(requests)))
        return scored

    @torch.inference_mode()
    def read(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        """The requests come shortest first."""
        scored = []
        for ours, alike in groupby(sorted(requests, key=self.model.can_batch), key=self.model.can_batch):
            scored += self._read_together(list(alike), advanced, ours=ours)
        return logged_recordings(self.encoder, scored, self.model.logits, self.lookahead)
