"""Any transformers decoder, run on our caches. Its layers are its own, with our attention and some parts fused."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.drafters.spec.footprint import model_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.device import Placement
from eaglekit.nn.grouped_heads import RepeatingKVHeads
from eaglekit.nn.kv_cache import Segment
from eaglekit.nn.paged_cache import gains_from_pages
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.nn.prefixes import Span
from eaglekit.target import taps
from eaglekit.target.attention import ATTENTION, WHOLE_PASS, own_temperature, patch_attention
from eaglekit.target.cache_rounding import round_cache, round_own_attention
from eaglekit.target.encode.encoder import Request
from eaglekit.target.errors import own_pass
from eaglekit.target.fusion import fuse_attentions, fuse_mlps, fuse_norms, unfused
from eaglekit.target.load.residency import place_weights

_STATIC_CACHE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_FINAL_NORMS = ("norm", "final_layernorm", "norm_f", "final_norm", "final_layer_norm", "embedding_norm", "ln_f")
_LOGIT_FACTORS = ("logit_scale", "output_multiplier", "lm_head_multiplier")
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # transformers has renamed it


class _Stopped(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Tensor  # [P]
    embeds: Tensor | None = None  # [P, size], if there are images to merge in
    positions: Tensor | None = None  # [3, P], if they are multimodal


def language_model(model: Any, target: Target) -> Any:
    """The module that holds the embedding and the layers, however deep it lies in a multimodal model."""
    for module in model.modules():
        layers = getattr(module, "layers", None) or getattr(module, "h", None)
        hidden_size = getattr(getattr(module, "config", None), "hidden_size", None)
        has_layers = isinstance(layers, nn.ModuleList) and len(layers) == target.num_layers
        has_embedding = any(isinstance(each, nn.Embedding) for each in module.modules())
        if has_layers and has_embedding and hidden_size == target.hidden_size:
            vars(module)["layers"] = layers  # GPT-2's descendants call them `h`
            return module
    message = f"No decoder layers were found in this {target.family} target."
    raise EaglekitError(Code.UNSUPPORTED, message, "Use a target whose language model runs one list of layers.")


def final_norm(model: Any, target: Target) -> Any:
    text = language_model(model, target)
    return next((getattr(text, name) for name in _FINAL_NORMS if hasattr(text, name)), None)


def scaled_logits(logits: Tensor, config: Any) -> Tensor:
    """What a family does to the head's output. `config` is the language model's."""
    scale = math.prod(getattr(config, name, None) or 1 for name in _LOGIT_FACTORS)
    scaling = getattr(config, "logits_scaling", None) or 1
    scale *= scaling if config.model_type == "hyperclovax" else 1 / scaling
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def _lm_head(model: Any) -> Any:
    """Some multimodal models leave it to one inside them."""
    heads = (each.get_output_embeddings() for each in model.modules() if hasattr(each, "get_output_embeddings"))
    return next(head for head in heads if head is not None)


def own_cache(output: Any) -> dict[str, Any]:
    """That in a model's output, as its argument for the next pass."""
    name = next((name for name in _CACHE_ARGUMENTS if name in output), None)
    if name is None:
        message = "transformers' model of this target returns no cache to decode with."
        raise EaglekitError(Code.UNSUPPORTED, message, "Upgrade transformers.")
    return {name: output[name]}


class _OnlyStates(dict[str, Tensor]):
    """In place of a language model's output."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)

    def __getitem__(self, key: Any) -> Tensor:
        return super().__getitem__(key or "last_hidden_state")


class TargetModel:
    """A target that `is_read_once` serves one pass over logged answers, and generates nothing. One that `is_plain`
    is left as transformers has it, and takes one request at a time."""

    def __init__(
        self,
        model: Any,
        target: Target,
        placement: Placement,
        *,
        is_read_once: bool = False,
        is_plain: bool = False,
        cache_dtype: str | None = None,
    ) -> None:
        self.model = model
        self.target = target
        self.placement = placement
        self.footprint = model_footprint(target)
        self.is_plain = is_plain
        self.cache_dtype = cache_dtype
        self._text = language_model(model, target)
        self._config = self._text.config
        self._final_norm = final_norm(model, target)
        self._head = _lm_head(model)
        self._segments: list[Segment] = []
        self._attentions: list[Any] = [getattr(layer, "self_attn", None) for layer in self._text.layers]
        kinds = set(getattr(self._config, "layer_types", None) or ())
        self.has_static_cache = bool(
            not is_plain
            and kinds <= _STATIC_CACHE_LAYERS
            and all(module and not isinstance(module, nn.ModuleList) for module in self._attentions)  # LongCat has two
            and not any(getattr(module, "indexer", None) for module in self._attentions)  # sparse attention
            and getattr(self._text, "_supports_attention_backend", False)
            and not getattr(model, "_is_stateful", False)
        )
        if getattr(self._config, "attn_logit_softcapping", None):  # which sdpa would leave out
            self._config._attn_implementation = "eager"
        if target.family == "cohere2_vision" and "logit_scale" not in inspect.getsource(type(model)):
            # transformers forgets its language model's scale, which vLLM applies
            model.register_forward_hook(
                lambda _, __, output: replace(output, logits=scaled_logits(output.logits, self._config))
            )
        if cache_dtype:
            round_cache(self._text, target, cache_dtype)
            round_own_attention(self._text, target, cache_dtype)
        if self.has_static_cache:
            patch_attention(self._attentions, self._config, self._segments)
        if not (is_read_once or is_plain):
            self._fuse()
        embeddings = [module for module in self._text.modules() if isinstance(module, nn.Embedding)]
        self.layers = place_weights(
            model,
            self._text.layers,
            vocab_modules=[self._head, *embeddings],
            free=placement.free(),
            reserved=placement.reserved,
            is_read_once=is_read_once,
        )

    @property
    def is_held(self) -> bool:
        """Whether every layer's weights stay in memory, ready for use."""
        return all(layer.is_loaded for layer in self.layers)

    @property
    def patterns(self) -> tuple[AttentionPattern, ...]:
        """Each layer's, for a drafter's cache. Empty unless all attend plainly: with no latents, sinks or cap."""
        is_plain = self.has_static_cache and not getattr(self._config, "attn_logit_softcapping", None)
        if not is_plain or any(hasattr(each, "sinks") or hasattr(each, "kv_b_proj") for each in self._attentions):
            return ()
        return tuple(attention.eaglekit_layer.pattern for attention in self._attentions)

    def can_page(self, rows: int) -> bool:
        """Whether so many rows decode faster on a paged cache, in which every token sees all before it."""
        group = self.target.num_heads // self.target.num_kv_heads
        sees_all = set(self.patterns) == {AttentionPattern()}
        return sees_all and gains_from_pages(self.placement, group=group, rows=rows)

    @property
    def attends_by_blocks(self) -> bool:
        """Whether some layer chooses or compresses its keys in blocks that count from the start of a row."""
        indexers = (getattr(attention, "indexer", None) for attention in self._attentions)
        compresses = any(getattr(attention, "compressor", None) for attention in self._attentions)
        return compresses or any(hasattr(indexer, "block_size") for indexer in indexers)

    def attends_without_scores(self, length: int) -> bool:
        """Whether transformers' own attention over a whole sequence builds neither a mask nor all its scores."""
        has_kernel = self.placement.on_cpu or self.placement.dtype != torch.float32
        reaches = (min(each.window or length, each.chunk or length) for each in self.patterns)
        return has_kernel and self._config._attn_implementation.endswith("sdpa") and min(reaches, default=0) >= length

    def spare_bytes(self, device: torch.device | None = None) -> int:
        """For work on a device, beside the weights that are read as they run."""
        device = device or self.placement.device
        for_weights = 0
        if device == self.placement.device:
            streaming = self.footprint.streaming_bytes(self.placement.dtype.itemsize)
            for_weights = int(self.footprint.loading_bytes if self.is_held else streaming)
        return self.placement.working_bytes(device, besides=for_weights)

    @property
    def _runs_images_itself(self) -> bool:
        """Some families let an image's tokens see each other, or add its features to several layers, which only
        their own forward pass does."""
        return self.target.multimodal and self.target.model_type.startswith(("gemma", "qwen3_vl"))

    def _fuse(self) -> None:
        fuse_norms(self._text.layers)
        fuse_mlps(self._text.layers)
        if self.has_static_cache and not self._runs_images_itself:
            with self.attending(ours=True):
                fuse_attentions(self._text)

    def _kv_slot_size(self, attention: Any) -> int:
        """Families may differ from their config, and from layer to layer."""
        if self.has_static_cache and attention.eaglekit_layer.latent:
            return int(attention.eaglekit_layer.latent.kv_slot_size)
        if hasattr(attention, "qk_head_dim"):
            return int(self.target.num_heads * (attention.qk_head_dim + attention.v_head_dim))
        if hasattr(attention, "num_key_value_groups") and hasattr(attention, "head_dim"):
            return int(2 * self.target.num_heads // attention.num_key_value_groups * attention.head_dim)
        return 2 * self.target.kv_size

    @property
    def kv_slot_bytes(self) -> int:
        """Of the KV cache, for one token."""
        return sum(map(self._kv_slot_size, self._attentions)) * self.placement.dtype.itemsize

    def capturing(self, layer_ids: Sequence[int]) -> AbstractContextManager[taps.Captured]:
        return taps.capturing(self._text, self._final_norm, self.target, layer_ids)

    def bounding_own_attention(self) -> AbstractContextManager[object]:
        """For passes over whole sequences. It slows the launch of every kernel, which a step would feel."""
        return RepeatingKVHeads() if self.placement.device.type == "cuda" else nullcontext()

    @contextmanager
    def attending(self, *, ours: bool, segments: Sequence[Segment] = ()) -> Iterator[None]:
        """With our attention over these caches, or with none over whole sequences; or else with the model's own."""
        own_attention = self._config._attn_implementation
        self._config._attn_implementation = ATTENTION if ours else own_attention
        self._segments[:] = segments
        try:
            with nullcontext() if ours else self.bounding_own_attention():
                yield
        finally:
            self._config._attn_implementation = own_attention
            self._segments.clear()

    @contextmanager
    def unmodified(self) -> Iterator[None]:
        """As transformers has it, but for the rounding of its cache."""
        patched = self._attentions if self.has_static_cache else ()
        with unfused(self._text.layers), own_temperature(patched), self.bounding_own_attention():
            yield

    def _read(self, module: Any, inputs: Mapping[str, Any], spans: Sequence[Span]) -> tuple[Any, dict[int, Tensor]]:
        found = taps.Captured()

        def run() -> Any:
            taps.FOUND.set(found)
            WHOLE_PASS.set([(self.placement.integers(span.places), span.own) for span in spans])
            return module(**inputs)

        return copy_context().run(run), found

    def read_whole(self, inputs: Mapping[str, Any], spans: Sequence[Span]) -> dict[int, Tensor]:
        """One pass of the language model, inside `capturing` and `attending`. Gives what that collects. Only our
        attention takes the `spans` of a shared row."""
        return self._read(self._text, {**inputs, "use_cache": False}, spans)[1]

    def read_as_it_is(self, inputs: Mapping[str, Any]) -> tuple[Any, dict[int, Tensor]]:
        """One pass of the whole model, inside `capturing`. Gives its output too."""
        with own_pass(self.target.family):
            return self._read(self.model, inputs, ())

    def check_finite(self, states: Tensor) -> None:
        if not states.sum(dtype=torch.float32).isfinite():
            message = f"The target computes NaN or infinite values in {self.placement.dtype_name}."
            raise EaglekitError(Code.NOT_FINITE, message, "Check its weights, or use --dtype float32.")

    def stack(self, found: dict[int, Tensor], layer_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The final states, [T, size], and the hidden states, [T, layers, size]. One row follows another."""
        states = {
            layer_id: state.flatten(0, 1).to(self.placement.device, self.placement.dtype)
            for layer_id, state in found.items()
        }
        final = states[FINAL]
        if not layer_ids:
            return final, final.new_empty(len(final), 0, final.shape[1])
        return final, torch.stack([states[layer_id] for layer_id in layer_ids], dim=1)

    def embed(self, tokens: Tensor) -> Tensor:
        embeds: Tensor = self.model.get_input_embeddings()(tokens)
        return embeds.to(self.placement.device)

    def forward(
        self, inputs: Tensor, positions: Tensor, *, segments: Sequence[Segment], layer_ids: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """One pass over T flat tokens at `positions`, [T] or [3, T]. Gives what `stack` does.

        `inputs` holds their ids, or for images their embeddings. Gemma 4 needs the ids, to look up more tables."""
        name = "inputs_embeds" if inputs.is_floating_point() else "input_ids"
        with self.attending(ours=True, segments=segments), self.capturing(layer_ids) as found:
            self._text(**{name: inputs[None]}, position_ids=positions.unsqueeze(-2), use_cache=False)
        return self.stack(found, layer_ids)

    def own_logits(self, states: Tensor) -> Tensor:
        """By the model's own forward, which is handed these final states, [T, size]."""
        wrapper = vars(self._text).get("forward")
        self._text.forward = lambda *_, **__: _OnlyStates(last_hidden_state=states[None])
        try:
            with own_pass(self.target.family):
                output = self.model(input_ids=self.placement.integers([[0] * len(states)]), use_cache=False)
        finally:
            del self._text.forward
            vars(self._text).update({"forward": wrapper} if wrapper else {})
        logits: Tensor = output.logits[0].to(self.placement.device)
        return logits

    def logits(self, states: Tensor) -> Tensor:
        """For each step, where the model's own would cost more kernels."""
        if not self.has_static_cache:
            return self.own_logits(states)
        return scaled_logits(self._head(states).to(self.placement.device), self._config)

    def model_inputs(self, request: Request, tokens: Sequence[int] | None = None) -> dict[str, Any]:
        """For its prompt, or for these tokens. With images, they are the prompt and some text after it."""
        ids = self.placement.integers([request.tokens if tokens is None else tokens])
        inputs = dict(request.inputs()) if request.inputs else {}
        for name, value in inputs.items():
            is_by_token = isinstance(value, Tensor) and value.shape == (1, len(request.tokens))
            if is_by_token and not name.startswith(("pixel", "image")):
                inputs[name] = nn.functional.pad(
                    value, (0, ids.shape[1] - value.shape[1]), value=name == "attention_mask"
                )
        inputs["input_ids"] = ids
        return {
            name: value.to(self.placement.device, self.placement.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    def forget_image_offset(self) -> None:
        """Qwen-VL remembers how far the last request's images shifted its positions."""
        for module in self.model.modules():
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None

    @contextmanager
    def watching_inputs(self, *, stop: bool) -> Iterator[dict[str, Any]]:
        """Collects what the outer model hands its language model on the first pass."""
        seen: dict[str, Any] = {}

        def keep(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
            if not seen:
                seen.update(kwargs)
            if stop:
                raise _Stopped

        self.forget_image_offset()
        with self._text.register_forward_pre_hook(keep, with_kwargs=True), suppress(_Stopped):
            yield seen

    def prompt(self, request: Request) -> Prompt:
        tokens = self.placement.integers(request.tokens)
        if not request.inputs:
            return Prompt(tokens)
        with self.watching_inputs(stop=True) as seen:
            self.model(**self.model_inputs(request), use_cache=False)
        return Prompt(tokens, seen["inputs_embeds"][0].to(self.placement.device), multimodal_positions(seen))

    def can_batch(self, request: Request) -> bool:
        """Whether our caches can run this request."""
        return self.has_static_cache and not (request.images and self._runs_images_itself)


def multimodal_positions(inputs: dict[str, Any]) -> Tensor | None:
    positions = inputs.get("position_ids")
    return positions[-3:, 0] if isinstance(positions, Tensor) and positions.dim() == 3 else None
