"""Take many passes through a model together, one layer at a time, so that each layer's weights are loaded once.

Each pass is the model's own forward call, in a greenlet that pauses before every layer. Whatever a family hands from
layer to layer simply waits on that greenlet's stack.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from greenlet import getcurrent, greenlet

from eaglekit.files import libc
from eaglekit.runner.residency import Weights


def _pause_before(index: int) -> Callable[..., None]:
    def pause(*_: Any) -> None:
        getcurrent().parent.switch(index)

    return pause


def run_in_lockstep(
    passes: Sequence[Callable[[], None]], layers: Sequence[Weights], advanced: Callable[[float], None]
) -> None:
    """`advanced` hears the share of the work that is done."""
    runners = [greenlet(each) for each in passes]
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(layer.module.register_forward_pre_hook(_pause_before(index), prepend=True))
        for runner in runners:
            stack.callback(runner.throw)  # ends one that an error has left paused
        waiting = {runner: runner.switch() for runner in runners}  # for each, the layer that it wants next
        while waiting := {runner: index for runner, index in waiting.items() if not runner.dead}:
            current = min(waiting.values())
            with layers[current].loaded():
                for runner in [runner for runner, index in waiting.items() if index == current]:
                    waiting[runner] = runner.switch()
            libc.trim_heap()
            advanced((current + 1) / len(layers))
