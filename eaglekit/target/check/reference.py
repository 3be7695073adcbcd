"""transformers' own forward pass over one request: with its own attention, no fusion and no padding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaglekit.target.encode.encoder import Request
from eaglekit.target.model import TargetModel, own_cache

_MOST_PLACES = 256  # of an answer, at which the logits are kept
_MOST_SAMPLED_PLACES = 32  # filters sort the vocabulary for each
_LOGIT_BYTES = 24  # a few copies, in float32
_TOKEN_BYTES = 64  # in a layer, for each of the hidden size's channels
_SCORE_BYTES = 12  # for each head, query and key: the score, masked, and its softmax
_LEAST_TOKENS = 32  # of a chunk, and of an answer
_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id", "vision_start_token_id")


@dataclass(frozen=True, slots=True)
class Outputs:
    hidden_states: Tensor  # [layers, T, size], on the host
    logits: Tensor  # [places, vocabulary], on the host


def _jittered(size: float, seed: int, _: Any, args: Any, kwargs: Any) -> Any:
    """A hook before a layer. Each value grows or shrinks by about this share."""
    states = args[0] if args else kwargs["hidden_states"]
    generator = torch.Generator().manual_seed(seed)
    signs = torch.randn((*states.shape[:-1], 1), generator=generator, device="cpu").sign().to(states.device)
    shares = torch.randn(states.shape[-1], generator=generator, device="cpu").to(states.device)
    moved = (states * (1 + size * signs * shares)).to(states.dtype)
    return ((moved, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": moved})


@contextmanager
def _jitter(model: TargetModel, size: float) -> Iterator[None]:
    with ExitStack() as stack:
        for index, layer in enumerate(model.layers if size else ()):
            stack.enter_context(
                layer.module.register_forward_pre_hook(partial(_jittered, size, index), with_kwargs=True)
            )
        yield


def _before_media(model: TargetModel, output: Sequence[int]) -> Sequence[int]:
    """transformers takes an image's token in the answer for one more image, or blanks it. Engines embed it."""
    media = {getattr(model.model.config, name, None) for name in _MEDIA_TOKENS}
    return output[: next((index for index, token in enumerate(output) if token in media), None)]


class Reference:
    """The pass over a request and the `output` that follows it.

    What does not fit in memory at once is read in chunks, through transformers' own cache. If that cannot be done
    either, the end is left out."""

    def __init__(
        self, model: TargetModel, request: Request, output: Sequence[int], layer_ids: Sequence[int], *, among: int = 1
    ) -> None:
        """It shares the memory `among` so many that run at once."""
        self.model = model
        self.request = request
        self._layer_ids = layer_ids
        self._room = model.spare_bytes() // among
        tokens = (*request.tokens, *_before_media(model, output))
        self._chunk = self._most_at_once(len(tokens))
        self.tokens = tokens[: self._most_tokens(len(tokens))]
        self.is_cut = len(self.tokens) < len(tokens)
        self.places = self._places()
        self._outputs: Outputs | None = None

    def _bytes(self, keys: int, *, is_whole: bool) -> int:
        """For each token of a pass."""
        target = self.model.target
        is_linear = is_whole and self.model.attends_without_scores(keys)
        in_a_layer = max(_TOKEN_BYTES * target.hidden_size, int(self.model.footprint.per_token) * 4)  # in float32
        return in_a_layer + (0 if is_linear else _SCORE_BYTES * target.num_heads * keys)

    @property
    def _can_be_chunked(self) -> bool:
        """Some hybrids' caches take only one token at a time."""
        return self.model.has_static_cache and not self.request.images

    def _most_at_once(self, length: int) -> int:
        if not self._can_be_chunked or length * self._bytes(length, is_whole=True) <= self._room:
            return length
        return max(_LEAST_TOKENS, self._room // 2 // self._bytes(length, is_whole=False))

    def _most_tokens(self, length: int) -> int:
        """Whatever recording took is there to be taken again: a cache for an answer that was generated, and a whole
        pass wherever our attention is not used."""
        request = self.request
        if self._chunk < length:
            return max(_LEAST_TOKENS, self._room // 2 // self.model.kv_slot_bytes) if request.logged else length
        if self._can_be_chunked or (request.logged and not self.model.can_batch(request)):
            return length
        fitting = min(self._room // self._bytes(0, is_whole=True), length)
        if fitting * self._bytes(fitting, is_whole=True) > self._room:
            fitting = math.isqrt(self._room * fitting // self._bytes(fitting, is_whole=True))
        return max(fitting, len(request.tokens) + _LEAST_TOKENS)

    def _places(self) -> list[int]:
        """Some of those after which the target chose a token, evenly spaced."""
        request = self.request
        choosing = range(len(request.tokens) + len(request.logged) - 1, len(self.tokens))
        most = _MOST_PLACES if request.sampling.greedy else _MOST_SAMPLED_PLACES
        most = max(1, min(most, self._room // 2 // (_LOGIT_BYTES * self.model.target.vocab_size)))
        return list(choosing[:: math.ceil(len(choosing) / most) or 1])

    def read(self) -> Outputs:
        """Inside the model's `capturing` and `unmodified`. It may be paused."""
        model, hidden_states, logits = self.model, [], []
        cache: dict[str, Any] = {"use_cache": self._chunk < len(self.tokens)}
        model.forget_image_offset()
        for start in range(0, len(self.tokens), self._chunk):
            chunk = self.tokens[start : start + self._chunk]
            places = [place - start for place in self.places if start <= place < start + len(chunk)]
            kept = model.placement.integers(places or [0])
            inputs = model.model_inputs(self.request, chunk) | cache
            output, found = model.read_as_it_is({**inputs, "logits_to_keep": kept})
            if cache["use_cache"]:
                cache |= own_cache(output)
            own = output.logits[0] if output.logits.shape[1] == len(kept) else output.logits[0, kept]
            logits.append(own[: len(places)].float().cpu())
            hidden_states.append(model.stack(found, self._layer_ids)[1].cpu())
        return Outputs(torch.cat(hidden_states).transpose(0, 1), torch.cat(logits))

    def keep(self) -> None:
        """`read`, for `outputs` to give."""
        self._outputs = self.read()

    def outputs(self, *, jitter: float = 0.0) -> Outputs:
        """With `jitter`, every layer's input is moved by about that share, or by its opposite."""
        if self._outputs and not jitter:
            return self._outputs
        with self.model.unmodified(), _jitter(self.model, jitter), self.model.capturing(self._layer_ids):
            return self.read()
