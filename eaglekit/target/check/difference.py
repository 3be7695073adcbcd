"""Whether hidden states and tokens differ from the reference's by more than rounding.

What is within a fixed tolerance passes at once. Beyond it, the reference is run again with each layer's input jittered
by a little more than rounding, one way and then the other. That shows what rounding can do to this model at this token:
deep layers magnify it, and a router near a tie takes another expert. Only what goes well beyond that is a difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from eaglekit.nn.penalties import adjusted
from eaglekit.nn.sampling import distribution, tempered
from eaglekit.target.check.reference import Reference

# Shares of a state's length, or of the logits' range.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_OWN_CACHE_TOLERANCE = 1e-3  # a recurrent layer's steps and its scan are two algorithms; Zamba2 clamps only in one
_JITTER = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
_MARGIN = 3  # over what the jitter does
# Where values are rounded coarsely, any one token may be far off by chance. Then runs of tokens are judged.
_RUN = 9
_MOST_UNLIKELY = 1 / 8  # of the tokens
_BLOCK = 1024  # states that are held in float32 at once


@dataclass(frozen=True, slots=True)
class Found:
    """What eaglekit computed for the reference's tokens."""

    hidden_states: Tensor  # [layers, T, size]
    tokens: Sequence[int] = ()  # from the prompt's first
    probabilities: Sequence[float] = ()  # of the answer's, if they were sampled here


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """[layers, T], as shares of the expected lengths."""
    errors = torch.empty(expected.shape[:2], device="cpu")
    for layer, start in product(range(len(expected)), range(0, expected.shape[1], _BLOCK)):
        block = layer, slice(start, start + _BLOCK)
        ours, theirs = found[block].float(), expected[block].float()
        errors[block] = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)
    return errors


def _precision(reference: Reference) -> torch.dtype:
    """A cache or activations in 8 bits turn the last bit of a sum into a whole step, so float32 gains nothing there."""
    model = reference.model
    is_rounded = model.cache_dtype or (model.target.quantization and model.target.quantization.rounds_activations)
    return torch.float16 if is_rounded and model.placement.dtype == torch.float32 else model.placement.dtype


def _tolerance(reference: Reference) -> float:
    least = 0 if reference.model.has_static_cache else _OWN_CACHE_TOLERANCE
    return max(_TOLERANCE[_precision(reference)], least)


def _is_coarse(reference: Reference) -> bool:
    return _precision(reference) != torch.float32


def _state_difference(reference: Reference, errors: Tensor, noise: Tensor) -> str | None:
    if not errors.numel():
        return None
    run = min(_RUN if _is_coarse(reference) else 1, errors.shape[1])
    typical = errors.unfold(1, run, 1).median(-1).values
    allowed = (_MARGIN * noise.unfold(1, run, 1).mean(-1)).clamp(min=_tolerance(reference))
    is_beyond = ~(typical <= allowed)
    if not is_beyond.any():
        return None
    first = int(is_beyond.any(0).nonzero()[0])
    return f"its hidden states are off by up to {float(typical[is_beyond].max()):.2%}, from token {first + 1}"


def _are_unlikely(reference: Reference, found: Found, logits: Tensor, slack: Tensor) -> Tensor:
    """For each place: whether no logits within `slack` of these would give its token, with its probability.

    Filters only raise a token's probability, by a step that a near-tie can change."""
    request, places = reference.request, reference.places[: len(logits)]
    sampling, start = request.sampling, len(request.tokens)
    tokens = torch.tensor([found.tokens[place + 1] for place in places], device="cpu")[:, None]
    logits = adjusted(logits, [request.sampler] * len(places), [found.tokens[start : place + 1] for place in places])
    penalty = sampling.repetition_penalty
    slack = 2 * max(penalty, 1 / penalty) * slack[:, None]
    favoured = logits.scatter_add(1, tokens, slack)
    if sampling.greedy:
        return ~(favoured.gather(1, tokens)[:, 0] >= favoured.amax(-1))
    most = distribution(favoured, sampling).gather(1, tokens)[:, 0]
    if not found.probabilities:
        return ~(most > 0)
    stated = torch.tensor([found.probabilities[place + 1 - start] for place in places], device="cpu")
    least = tempered(logits.scatter_add(1, tokens, -slack), sampling).gather(1, tokens)[:, 0]
    if sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p:
        most = (most > 0).float()
    return ~((least <= stated * 1.001) & (stated <= most * 1.001))


def _token_difference(reference: Reference, found: Found, logits: Tensor, noise: Tensor) -> str | None:
    if not len(logits):
        return None
    spread = (logits.amax(-1) - logits.mean(-1)).maximum(logits.amax(-1).abs())
    slack = _tolerance(reference) * spread / 2 + _MARGIN * noise
    unlikely = _are_unlikely(reference, found, logits, slack).nonzero()[:, 0]
    if len(unlikely) <= (max(1, _MOST_UNLIKELY * len(logits)) if _is_coarse(reference) else 0):
        return None
    first = reference.places[int(unlikely[0])] + 2 - len(reference.request.tokens)
    return f"{len(unlikely)} of {len(logits)} tokens are not what its logits give, from token {first} of the answer"


def difference(reference: Reference, found: Found) -> str | None:
    """In words. None if rounding explains all that there is."""
    expected = reference.outputs()
    length = min(found.hidden_states.shape[1], len(reference.tokens))
    states = expected.hidden_states[:, :length]
    logits = expected.logits[: sum(place + 1 < len(found.tokens) for place in reference.places)]
    errors = _errors(found.hidden_states[:, :length], states)
    state_noise, logit_noise = torch.zeros_like(errors), logits.new_zeros(len(logits))
    for sign in (0, 1, -1):
        if sign:
            moved = reference.outputs(jitter=sign * _JITTER[_precision(reference)])
            state_noise = state_noise.maximum(_errors(moved.hidden_states[:, :length], states))
            logit_noise = logit_noise.maximum((moved.logits[: len(logits)] - logits).nan_to_num().abs().amax(-1))
        said = _state_difference(reference, errors, state_noise)
        said = said or _token_difference(reference, found, logits, logit_noise)
        if not said:
            return None
    return said
