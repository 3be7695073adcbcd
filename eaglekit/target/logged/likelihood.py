"""Recordings of logged answers, with how well each fits the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from eaglekit.io.formats.torch import from_torch
from eaglekit.io.tensors import from_array
from eaglekit.nn.penalties import adjusted
from eaglekit.nn.sampling import Stream, choose
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.trace.records import Likelihood, Recording

_SAMPLED = 16  # of each answer's tokens; the head would otherwise be a large share of the work
_ROWS_AT_ONCE = 256
_MOST_NLL = 100  # in place of infinity, for a token that the request rules out

Head = Callable[[Tensor], Tensor]  # the logits for final states


@dataclass(frozen=True, slots=True)
class Scored:
    """A logged request after the target has read it."""

    request: Request
    hidden_states: Tensor  # [layers, at least P + A - 2, size]
    states: Tensor  # the final states at `scored_positions`
    positions: Tensor | None = None


def scored_positions(request: Request) -> list[int]:
    """A few spread over the answer, each before a token that is judged. The last is that of the answer's last token."""
    first, count = len(request.tokens) - 1, len(request.logged)
    judged = max(1, count - bool(request.sampling.stop))  # a stop string may have cut the last token short
    sampled = min(judged, _SAMPLED)
    return [*(first + (2 * index + 1) * judged // (2 * sampled) for index in range(sampled)), first + count]


def _as_requested(request: Request, logits: Tensor) -> Tensor:
    """Those at the `scored_positions`, after the request's penalties, bias and grammar."""
    outputs = [request.logged[: at + 1 - len(request.tokens)] for at in scored_positions(request)]
    return adjusted(logits, [request.sampler] * len(outputs), outputs)


def _likelihood(request: Request, logits: Tensor) -> Likelihood:
    whole = (*request.tokens, *request.logged)
    tokens = torch.tensor([whole[at + 1] for at in scored_positions(request)[:-1]], device=logits.device)
    nll = -(logits.float() / max(1, request.sampling.temperature)).log_softmax(-1).clamp(min=-_MOST_NLL)
    own = nll.gather(1, tokens[:, None])[:, 0]
    excess = own - torch.special.entr((-nll).exp()).sum(-1)
    return Likelihood(
        tokens=len(tokens),
        likeliest=int((own <= nll.amin(-1)).sum()),
        surprise=float(own.sum()),
        excess=float(excess.sum()),
        excess_squares=float(excess.square().sum()),
        is_greedy=request.conversation.is_greedy,
    )


def logged_recording(
    encoder: Encoder, request: Request, *, hidden_states: Tensor, following: int, lookahead: int, fit: Likelihood | None
) -> Recording:
    """Past the answer, only the token that the target gives next and what the log holds beyond a cut are known."""
    known = [*request.logged, following]
    length = encoder.answer_length(request, request.logged) or len(request.logged)
    tokens = [*request.tokens, *known, *[following] * lookahead][: len(request.tokens) + length + lookahead - 1]
    answer = replace(encoder.answer(request, known[:length], known[length:]), known_tokens=len(known), fit=fit)
    slots = len(request.tokens) + length - 2
    return Recording(answer, from_array(np.array(tokens, np.int32)), from_torch(hidden_states[:, :slots]))


def logged_recordings(encoder: Encoder, scored: Sequence[Scored], head: Head, lookahead: int) -> list[Recording]:
    recordings = []
    at_once = _ROWS_AT_ONCE // (_SAMPLED + 1)
    for start in range(0, len(scored), at_once):
        chosen = scored[start : start + at_once]
        by_request = head(torch.cat([each.states for each in chosen])).split([len(each.states) for each in chosen])
        for each, plain in zip(chosen, by_request, strict=True):
            request, logits = each.request, _as_requested(each.request, plain)
            uniform = torch.from_numpy(request.sampler.uniforms(Stream.TARGET, 1))
            following, _ = choose(logits[-1:], [request.sampler], uniform.to(logits.device))
            fit = _likelihood(request, logits[:-1])
            recording = logged_recording(
                encoder,
                request,
                hidden_states=each.hidden_states,
                following=int(following),
                lookahead=lookahead,
                fit=fit,
            )
            positions = None if each.positions is None else from_torch(each.positions[:, : len(request.tokens)].int())
            recordings.append(replace(recording, positions=positions))
    return recordings
