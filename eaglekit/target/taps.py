"""Where in a target's language model the engines take each hidden state, and hooks that collect them there."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from eaglekit.drafters.spec.drafter import FINAL, stream_ids
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError


class Captured(dict[int, Tensor]):
    """One pass's states by layer id, each [B, T, size]."""

    visits = 0  # to layers so far, where some run several times


FOUND: ContextVar[Captured] = ContextVar("found")  # passes that are paused each have their own


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def _keep(layer_id: int, state: Tensor) -> None:
    """Of several residual streams, [B, T, streams, size], engines take the mean."""
    FOUND.get()[layer_id] = state.mean(2) if state.dim() == 4 else state


def _keep_input(layer_id: int, _: Any, args: Any, kwargs: Any) -> None:
    _keep(layer_id, args[0] if args else kwargs["hidden_states"])


def _keep_output(layer_id: int, _: Any, __: Any, output: Any) -> None:
    _keep(layer_id, _first(output))


def _keep_streams(ids: Sequence[int], _: Any, __: Any, output: Any) -> None:
    FOUND.get().update(zip(ids, _first(output).unbind(2), strict=True))


def _keep_visit(layer_ids: Sequence[int], *called: Any) -> None:
    """In a model that loops over its layers, vLLM's ids count the visits."""
    found = FOUND.get()
    if found.visits in layer_ids:
        _keep_input(found.visits, *called)
    found.visits += 1


def _hook(text: Any, final_norm: Any, layer_id: int) -> Any:
    """Qwen4 has several streams too. SGLang takes the mix of them that a layer's attention reads."""
    before, after = partial(_keep_input, layer_id), partial(_keep_output, layer_id)
    if FINAL < layer_id < len(text.layers):
        layer = text.layers[layer_id]
        if hasattr(layer, "attn_hyper_connection"):
            return layer.attn_hyper_connection.register_forward_hook(after)
        return layer.register_forward_pre_hook(before, with_kwargs=True)
    if layer_id != FINAL and hasattr(text.config, "hc_mult"):  # the final norm gets another mix than the mean
        return text.layers[-1].register_forward_hook(after)
    if layer_id != FINAL and final_norm is not None:
        return final_norm.register_forward_pre_hook(before, with_kwargs=True)
    return text.register_forward_hook(after)


@contextmanager
def capturing(text: Any, final_norm: Any, target: Target, layer_ids: Sequence[int]) -> Iterator[Captured]:
    """Collects the states, [B, T, size], at these layers of the next pass, and the final one."""
    if hasattr(text, "altup_projections") and max(layer_ids, default=FINAL) > FINAL:
        message = f"A {target.family} target has no one state at a layer, and no engine takes any from it."
        raise EaglekitError(Code.UNSUPPORTED, message, "Give --draft, with a drafter that reads only the final state.")
    found, streams = Captured(), stream_ids(target)
    is_looped = getattr(text.config, "loop_num_passes", 1) > 1
    with ExitStack() as stack:
        stack.callback(FOUND.reset, FOUND.set(found))
        for layer in text.layers if is_looped else ():
            stack.enter_context(layer.register_forward_pre_hook(partial(_keep_visit, layer_ids), with_kwargs=True))
        for layer_id in {FINAL} if is_looped else {FINAL, *layer_ids} - set(streams):
            stack.enter_context(_hook(text, final_norm, layer_id))
        if streams:
            stack.enter_context(text.layers[-1].register_forward_hook(partial(_keep_streams, streams)))
        yield found
