"""The hidden states of answers that are already written: one parallel pass over each, and no cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.io import libc
from eaglekit.nn.device import inference
from eaglekit.nn.memory import HOST
from eaglekit.nn.prefixes import whole_span
from eaglekit.progress import Advanced
from eaglekit.target.check.reference import Reference
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.load.residency import Weights
from eaglekit.target.logged.likelihood import Scored, logged_recordings, scored_positions
from eaglekit.target.logged.passes import WholePass, text_passes
from eaglekit.target.memory import TargetMemory
from eaglekit.target.model import TargetModel, multimodal_positions
from eaglekit.trace.records import Recording


def _pause_before(index: int) -> Callable[..., None]:
    def pause(*_: Any) -> None:
        getcurrent().parent.switch(index)

    return pause


@dataclass(frozen=True, slots=True)
class _Pass:
    run: Callable[[], None]
    mode: Callable[[], AbstractContextManager[None]]  # how the model must be set while it runs


def _run_in_lockstep(passes: Sequence[_Pass], layers: Sequence[Weights], advanced: Callable[[float], None]) -> None:
    """`advanced` hears the share of the work that is done."""
    runners = {greenlet(each.run): each.mode for each in passes}

    def resume(runner: greenlet) -> Any:
        with runners[runner]():
            return runner.switch()

    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(layer.module.register_forward_pre_hook(_pause_before(index), prepend=True))
        for runner in runners:
            stack.callback(runner.throw)  # ends one that an error has left paused
        waiting = {runner: resume(runner) for runner in runners}  # for each, the layer that it wants next
        while waiting := {runner: index for runner, index in waiting.items() if not runner.dead}:
            current = min(waiting.values())
            with layers[current].loaded():
                for runner in [runner for runner, index in waiting.items() if index == current]:
                    waiting[runner] = resume(runner)
            libc.trim_heap()
            advanced((current + 1) / len(layers))


def _tokens(request: Request) -> tuple[int, ...]:
    return request.tokens + request.logged


def _length(request: Request) -> int:
    return len(request.tokens) + len(request.logged)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoggedReader:
    model: TargetModel
    encoder: Encoder
    layer_ids: tuple[int, ...]
    lookahead: int

    def _sweep_tokens(self) -> int:
        model = self.model
        sizes = TargetMemory(model.target, model.footprint, model.placement, len(self.layer_ids))
        return sizes.sweep_tokens(model.spare_bytes(), model.spare_bytes(HOST), is_held=model.is_held)

    def sweeps(self, requests: Sequence[Request], most_rows: int | None) -> Iterator[list[Request]]:
        """A sweep goes through the layers together, and is stored together. Requests that begin alike stay so."""
        most_tokens = self._sweep_tokens()
        sweep: list[Request] = []
        tokens = 0
        for request in sorted(requests, key=_tokens):
            if sweep and (tokens + _length(request) > most_tokens or len(sweep) == most_rows):
                yield sweep
                sweep, tokens = [], 0
            sweep.append(request)
            tokens += _length(request)
        if sweep:
            yield sweep

    def _image_pass(self, request: Request, member: int) -> WholePass:
        """The language model gets what the outer model would hand it."""
        with self.model.watching_inputs(stop=True) as seen:
            self.model.model(**self.model.model_inputs(request, _tokens(request)), use_cache=False)
        return WholePass([member], seen, [whole_span(_length(request))])

    def _read_pass(self, given: WholePass, requests: Sequence[Request], scored: list[Scored]) -> None:
        found = {
            layer_id: states.flatten(0, 1)
            for layer_id, states in self.model.read_whole(given.inputs, given.spans).items()
        }
        self.model.check_finite(found[FINAL])
        hidden_states = torch.stack([found[layer_id].cpu() for layer_id in self.layer_ids]).to(
            self.model.placement.dtype
        )
        for request, span in zip(map(requests.__getitem__, given.members), given.spans, strict=True):
            each = Scored(
                request=request,
                hidden_states=hidden_states[:, span.places],
                states=found[FINAL][span.places[scored_positions(request)]],
                positions=multimodal_positions(given.inputs) if request.images else None,
            )
            scored.append(each)

    def _passes(self, requests: Sequence[Request], scored: list[Scored], *, ours: bool) -> list[_Pass]:
        """`ours` says whether our attention can take them."""
        model, requests = self.model, sorted(requests, key=lambda request: bool(request.images))
        passes = [self._image_pass(request, member) for member, request in enumerate(requests) if request.images]
        passes += text_passes([_tokens(each) for each in requests if not each.images], model, shares=ours)
        mode = partial(model.attending, ours=ours)
        return [_Pass(partial(self._read_pass, each, requests, scored), mode) for each in passes]

    @inference()
    def read(self, requests: Sequence[Request], advanced: Advanced, references: Sequence[Reference]) -> list[Recording]:
        """Where layers are not held, the references go through them too, so that none is loaded again."""
        model, passes = self.model, []
        scored: list[Scored] = []
        for ours, alike in groupby(sorted(requests, key=model.can_batch), key=model.can_batch):
            passes += self._passes(list(alike), scored, ours=ours)
        with model.capturing(self.layer_ids):
            if model.is_held:
                for each in passes:
                    with each.mode():
                        each.run()
                    advanced(len(scored))
            else:
                passes += [_Pass(reference.keep, model.unmodified) for reference in references]
                _run_in_lockstep(passes, model.layers, lambda share: advanced(share * len(requests)))
        return logged_recordings(self.encoder, scored, model.own_logits, self.lookahead)
