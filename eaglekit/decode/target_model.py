"""Any transformers decoder, run on our caches: its layers are its own, and only its attention call is replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.decode.attention import Segment, attend
from eaglekit.decode.device import Place
from eaglekit.decode.linear import Linear
from eaglekit.decode.requests import Request
from eaglekit.drafter import FINAL, Attention
from eaglekit.findings import Code, EaglekitError
from eaglekit.target import Target

_ATTENTION = "eaglekit"
_REWINDABLE = {"full_attention", "sliding_attention", "chunked_attention"}
_FINAL_NORMS = ("norm", "final_layernorm", "norm_f", "final_norm", "final_layer_norm", "embedding_norm")


class _Captured(Exception):
    pass


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface, for a pass of one row: the tensors are [1, heads, T, d]."""
    segments, layer, reach = module.eaglekit_pass
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    scale, sinks, cap = map(options.get, ("scaling", "s_aux", "softcap"))
    mixed = attend(segments, layer, reach, queries, keys, values, scale, sinks, cap)
    return mixed[None], None


class TargetModel:
    def __init__(self, model: Any, target: Target, place: Place) -> None:
        from transformers import AttentionInterface

        self.model, self.target, self.place = model, target, place
        self._text = self._language_model()
        self._config, self._head = self._text.config, model.get_output_embeddings()
        self._segments: list[Segment] = []
        kinds = set(getattr(self._config, "layer_types", None) or ())
        attentions = [getattr(layer, "self_attn", None) for layer in self._text.layers]
        self.rewinds = bool(
            kinds <= _REWINDABLE
            and all(attentions)
            and getattr(self._text, "_supports_attention_backend", False)
            and not getattr(model, "_is_stateful", False)
        )
        if self.rewinds:
            AttentionInterface.register(_ATTENTION, _attention)
            for layer, module in enumerate(attentions):
                self._adopt(layer, module)
            self._pack_weights()

    def _language_model(self) -> Any:
        for module in self.model.modules():
            layers, width = getattr(module, "layers", None), getattr(getattr(module, "config", None), "hidden_size", 0)
            sized = isinstance(layers, nn.ModuleList) and (len(layers), width) == (
                self.target.layers,
                self.target.width,
            )
            if sized and any(isinstance(child, nn.Embedding) for child in module.children()):
                return module
        message = f"No decoder layers were found in this {self.target.model_type} target."
        raise EaglekitError(Code.UNSUPPORTED, message, "Use a target whose language model keeps them in `layers`.")

    def _adopt(self, layer: int, module: Any) -> None:
        config = self._config
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.target.layers
        tuned = getattr(module, "attn_temperature_tuning", False) and not module.use_rope
        reach = Attention(
            window=window if kinds[layer] == "sliding_attention" else None,
            chunk=config.attention_chunk_size if kinds[layer] == "chunked_attention" else None,
            temperature=(module.floor_scale, module.attn_scale) if tuned else None,
        )
        if tuned:  # its own version counts positions along the pass, which here holds many requests
            module.attn_temperature_tuning = False
        module.eaglekit_pass = (self._segments, layer, reach)

    def _pack_weights(self) -> None:
        def plain(module: nn.Module) -> bool:
            extras = ("_hf_hook", "quantization_scheme")
            hooked = module._forward_hooks or module._forward_pre_hooks or any(hasattr(module, e) for e in extras)
            return self.place.on_cpu and type(module) is nn.Linear and not hooked and not module.weight.is_meta

        for parent in list(self._text.layers.modules()):
            for name, child in list(parent.named_children()):
                if name.endswith("_proj") and plain(child) and not hasattr(self.model, "_hf_hook"):
                    setattr(parent, name, Linear(child.weight, child.bias))
        if plain(self._head):
            self._head = Linear(self._head.weight, self._head.bias)

    @property
    def cell_bytes(self) -> int:
        """Of the KV cache, for one token."""
        return 2 * self.target.layers * self.target.kv_heads * self.target.head_dim * self.place.dtype.itemsize

    @contextmanager
    def tapping(self, boundaries: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Collects the residual stream, [1, T, width], at these boundaries of the next pass."""
        found: dict[int, Tensor] = {}
        norm = next((getattr(self._text, name) for name in _FINAL_NORMS if hasattr(self._text, name)), None)
        entered: list[Any] = [*self._text.layers, norm]
        hooks = []
        for boundary in (boundary for boundary in boundaries if boundary != FINAL):

            def keep(_: Any, args: Any, kwargs: Any, boundary: int = boundary) -> None:
                found[boundary] = args[0] if args else kwargs["hidden_states"]

            hooks.append(entered[boundary].register_forward_pre_hook(keep, with_kwargs=True))
        hooks.append(self._text.register_forward_hook(lambda _, __, output: found.__setitem__(FINAL, output[0])))
        try:
            yield found
        finally:
            for hook in hooks:
                hook.remove()

    def stack(self, found: dict[int, Tensor], boundaries: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The final states, [T, width], and the features, [T, boundaries, width]."""
        states = {boundary: state[0].to(self.place.device, self.place.dtype) for boundary, state in found.items()}
        features = [states[boundary][:, None] for boundary in boundaries]
        return states[FINAL], torch.cat(features, dim=1) if features else states[FINAL][:, None][:, :0]

    def embed(self, tokens: Tensor) -> Tensor:
        embeds: Tensor = self.model.get_input_embeddings()(tokens)
        return embeds.to(self.place.device)

    def forward(
        self, embeds: Tensor, positions: Tensor, segments: Sequence[Segment], boundaries: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """One pass over T flat tokens at `positions`, [T] or [3, T]. Gives what `stack` does."""
        usual, self._segments[:] = self._config._attn_implementation, segments
        self._config._attn_implementation = _ATTENTION
        try:
            with self.tapping(boundaries) as found:
                self._text(inputs_embeds=embeds[None], position_ids=positions.unsqueeze(-2), use_cache=False)
        finally:
            self._config._attn_implementation, self._segments[:] = usual, []
        return self.stack(found, boundaries)

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(states).to(self.place.device)
        scale = (getattr(self._config, "logit_scale", 1) or 1) / (getattr(self._config, "logits_scaling", 1) or 1)
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self._config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    def model_inputs(self, request: Request) -> dict[str, Any]:
        inputs = request.inputs() if request.inputs else {"input_ids": self.place.integers([request.tokens])}
        return {
            name: value.to(self.place.device, self.place.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    @contextmanager
    def watching_inputs(self, *, stop: bool) -> Iterator[dict[str, Any]]:
        """Collects what the outer model hands its language model on the first pass."""
        seen: dict[str, Any] = {}

        def keep(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
            seen.update({} if seen else kwargs)
            if stop:
                raise _Captured

        for module in (module for module in self.model.modules() if hasattr(module, "rope_deltas")):
            module.rope_deltas = None  # Qwen-VL remembers the last request's offset
        with self._text.register_forward_pre_hook(keep, with_kwargs=True), suppress(_Captured):
            yield seen

    def prompt(self, request: Request) -> tuple[Tensor, Tensor | None]:
        """A prompt's embeddings with its images merged in, and its multimodal positions, [3, P], if it has any."""
        if not request.inputs:
            return self.embed(self.place.integers(request.tokens)), None
        with self.watching_inputs(stop=True) as seen:
            self.model(**self.model_inputs(request), use_cache=False)
        return seen["inputs_embeds"][0].to(self.place.device), multimodal_positions(seen)

    def batches(self, request: Request) -> bool:
        """Whether our caches can run this request. Some families let an image's tokens see each other, or add
        its features to several layers, which only their own forward pass does."""
        own_pass = self.target.model_type.startswith(("gemma", "qwen3_vl")) and request.images
        return self.rewinds and not own_pass


def multimodal_positions(inputs: dict[str, Any]) -> Tensor | None:
    positions = inputs.get("position_ids")
    return positions[-3:, 0] if isinstance(positions, Tensor) and positions.dim() == 3 else None
