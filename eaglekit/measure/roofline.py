"""The speed-up on a GPU server under load, from the models' sizes and the GPU's data sheet.

A pass takes the sum of its memory traffic, its arithmetic and its fixed costs. docs/speedup-model.md has the model and
its error, and `python -m benchmarks.speedup` fits its constants."""

import math
from dataclasses import dataclass
from functools import lru_cache

from eaglekit.drafters.spec.cost import PLAIN_BYTES, Attention, DraftCost, ModelCost
from eaglekit.measure.gpus import Hardware

# Set by hand: the shares of a data sheet's figures that kernels reach.
_BANDWIDTH_SHARE = 0.8
_DECODE_FLOPS_SHARE = 0.8
_PREFILL_FLOPS_SHARE = 0.6
_SMALL_EXPERT_BATCH = 64  # tokens for each expert; past it, kernels are taken to tile as for a dense matrix
_RANGE_GROWTH = 0.1  # the range widens as this power of the tokens in a pass
_FITTED_PARAMETERS = (0.9e9, 2e12)  # as far as the fit is trusted; it saw 4 to 235 billion


@dataclass(frozen=True, slots=True)
class Constants:
    layer_seconds: float  # a layer's launches and small kernels, whatever its size
    round_seconds: float  # accepting drafts, rewinding caches and the host's bookkeeping
    dense_tile: float  # tokens that cost as much as reading a matrix once more
    expert_tile: float  # the same, for an expert
    fresh_routing: float  # a further token of one request reaches as many new experts as this share of a new request
    spread: float  # the log of high / value, for a pass over one token


FITTED = Constants(
    layer_seconds=6.58e-05, round_seconds=0.00201, dense_tile=283, expert_tile=16.7, fresh_routing=0.283, spread=0.136
)


@dataclass(frozen=True, slots=True)
class Server:
    target: ModelCost
    hardware: Hardware
    prompt_tokens: float
    answer_tokens: float
    kv_bytes: float = PLAIN_BYTES  # for each cached value


@dataclass(frozen=True, slots=True)
class Round:
    steps: int  # the depth of a draft
    verified: float  # mean tokens that the target reads for each request: k + 1 for a chain
    length: float  # tokens gained
    width: int = 1  # a tree's top-k


@dataclass(frozen=True, slots=True)
class Speedup:
    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class _Times:
    """The seconds that the parts of one model's pass take on one server."""

    layers: int
    chosen_share: float
    dense: float  # to read them, and the LM head
    experts: float  # to read them all
    each_request: float  # to read its KV cache
    each_token: float  # its arithmetic, its recurrent states and its traffic between GPUs
    prefill: float  # of one prompt, for each token of its answer

    def of_pass(self, requests: int, tokens_each: float, constants: Constants) -> float:
        tokens = requests * tokens_each
        seconds = self.layers * constants.layer_seconds + requests * self.each_request + tokens * self.each_token
        seconds += self.dense * (1 + tokens / constants.dense_tile)
        if self.experts:
            choices = requests * (1 + (tokens_each - 1) * constants.fresh_routing)
            share_read = 1 - (1 - self.chosen_share) ** choices
            load = tokens * self.chosen_share
            rereads = min(load, _SMALL_EXPERT_BATCH) / constants.expert_tile + load / constants.dense_tile
            seconds += self.experts * (share_read + rereads)
        return float(seconds)


def _cache_bytes(server: Server, attention: Attention, tokens: float) -> float:
    """Of one layer and one request, on all the GPUs."""
    copies = max(1, server.hardware.tensor_parallel / attention.kv_heads)
    return tokens * attention.cached * server.kv_bytes * copies


def _bandwidth(hardware: Hardware) -> float:
    return hardware.tensor_parallel * hardware.sheet.terabytes_per_second * 1e12 * _BANDWIDTH_SHARE


def _exchange_seconds(hardware: Hardware, model: ModelCost) -> float:
    """For one token: two all-reduces in each layer, each of which sends its hidden state around a ring twice."""
    sent = 4 * model.layers * model.hidden_size * PLAIN_BYTES * (1 - 1 / hardware.tensor_parallel)
    return sent / (hardware.sheet.link_gigabytes_per_second * 1e9)


def _arithmetic_seconds(hardware: Hardware, model: ModelCost, *, context: float, head: float) -> float:
    """For one token, at the data sheet's rate."""
    in_layers = model.dense + model.experts * model.chosen_share
    if model.quantized_activations and hardware.sheet.has_fp8:
        in_layers /= 2
    in_attention = sum(layers * kind.products * min(context, kind.reach) for kind, layers in model.attention)
    return 2 * (in_layers + in_attention + head) / (hardware.tensor_parallel * hardware.sheet.teraflops * 1e12)


@lru_cache(maxsize=256)
def _times(server: Server, model: ModelCost) -> _Times:
    hardware, prompt = server.hardware, server.prompt_tokens
    bandwidth, exchange = _bandwidth(hardware), _exchange_seconds(hardware, model)
    context = prompt + server.answer_tokens / 2
    cache = sum(layers * _cache_bytes(server, kind, min(context, kind.reach)) for kind, layers in model.attention)
    decoding = _arithmetic_seconds(hardware, model, context=context, head=model.head) / _DECODE_FLOPS_SHARE
    prefilling = _arithmetic_seconds(hardware, model, context=prompt / 2, head=0) / _PREFILL_FLOPS_SHARE
    # Any draft may be the last one accepted, so a recurrent state is read and written for each token.
    states = 2 * model.state_bytes / bandwidth
    return _Times(
        layers=model.layers,
        chosen_share=model.chosen_share,
        dense=(model.dense * model.dense_bytes + model.head * PLAIN_BYTES) / bandwidth,
        experts=model.experts * model.expert_bytes / bandwidth,
        each_request=cache / bandwidth,
        each_token=decoding + states + exchange,
        prefill=(prefilling + exchange) * prompt / max(1, server.answer_tokens),
    )


@lru_cache(maxsize=256)
def _requests_held(server: Server) -> float:
    """Negative if the weights alone do not fit."""
    target, tokens = server.target, server.prompt_tokens + server.answer_tokens
    cache = sum(layers * _cache_bytes(server, kind, min(tokens, kind.kept)) for kind, layers in target.attention)
    return (server.hardware.usable_bytes - target.weight_bytes) / max(1, cache + target.state_bytes)


def most_requests(server: Server) -> int:
    """How many whole requests its memory holds beside the target's weights; at least 1."""
    return max(1, int(_requests_held(server)))


def _running(server: Server, concurrency: int) -> int:
    """Further requests wait. Where the weights do not fit, the server must hold them otherwise, and none waits."""
    return concurrency if _requests_held(server) < 0 else min(concurrency, most_requests(server))


def _drafting_seconds(
    server: Server, draft: DraftCost, times: _Times, round: Round, requests: int, constants: Constants
) -> float:
    """The first step also takes in the tokens of the round before, padded to a whole chain."""
    first = times.of_pass(requests, round.steps + 1, constants)
    if not draft.drafts_in_one_pass:
        return first + (round.steps - 1) * times.of_pass(requests, round.width, constants)
    if draft.serial_head:
        reading = draft.serial_head * PLAIN_BYTES / _bandwidth(server.hardware)
        return first + round.steps * (constants.layer_seconds + reading)
    return first


def plain_rate(server: Server, concurrency: int, *, constants: Constants = FITTED) -> float:
    """Tokens a second without a drafter, over all requests."""
    target, requests = _times(server, server.target), _running(server, concurrency)
    return requests / (target.of_pass(requests, 1, constants) + requests * target.prefill)


def speedup(
    server: Server, draft: DraftCost, round: Round, concurrency: int, *, constants: Constants = FITTED
) -> Speedup:
    """In tokens a second, with the prompts' time counted. The range holds about four measurements of five."""
    if not round.steps:
        return Speedup(1.0, 1.0, 1.0)
    target, requests = _times(server, server.target), _running(server, concurrency)
    prefill = requests * target.prefill
    plain = target.of_pass(requests, 1, constants) + prefill

    share_with_drafts = min(1, requests * (round.verified - 1) / round.steps)  # a lookup often finds none
    seconds = target.of_pass(requests, round.verified, constants) + share_with_drafts * constants.round_seconds
    if draft.model:
        drafter = _times(server, draft.model)
        seconds += _drafting_seconds(server, draft, drafter, round, requests, constants)
        prefill += requests * drafter.prefill
    value = min(plain / (seconds / round.length + prefill), round.length)  # which rounding could pass

    factor = math.exp(constants.spread * (requests * round.verified) ** _RANGE_GROWTH)
    return Speedup(value, value / factor, min(value * factor, round.length))


def draft_step_share(server: Server, draft: DraftCost, *, constants: Constants = FITTED) -> float:
    """One draft step as a share of one pass of the target, for one request."""
    if not draft.model:
        return 0.0
    return _times(server, draft.model).of_pass(1, 1, constants) / _times(server, server.target).of_pass(1, 1, constants)


def outside_fit(target: ModelCost) -> str | None:
    """Why no speed-up is claimed for this target, if its size is far from those measured."""
    fewest, most = _FITTED_PARAMETERS
    if fewest <= target.parameters <= most:
        return None
    return f"it has {target.parameters / 1e9:,.2f}B parameters, and the estimate was fitted to targets of 4B to 235B"
