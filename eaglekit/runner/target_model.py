"""Any transformers decoder, run on our caches: its layers are its own, and only its attention call is replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.findings import Code, EaglekitError
from eaglekit.models.device import Placement
from eaglekit.models.packing import PackedLinear
from eaglekit.runner.attention import LayerAttention, attend
from eaglekit.runner.caches import Segment
from eaglekit.runner.requests import Request
from eaglekit.spec.attention import AttentionPattern
from eaglekit.spec.method import FINAL
from eaglekit.spec.target import Target

_ATTENTION = "eaglekit"
_REWINDABLE = {"full_attention", "sliding_attention", "chunked_attention"}
_FINAL_NORMS = ("norm", "final_layernorm", "norm_f", "final_norm", "final_layer_norm", "embedding_norm")


class _Captured(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Prompt:
    embeds: Tensor  # [P, size], with its images merged in
    positions: Tensor | None = None  # [3, P], if they are multimodal


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface, for a pass of one row: the tensors are [1, heads, T, d]."""
    segments, layer, pattern = module.eaglekit_pass
    how = LayerAttention(
        layer=layer,
        pattern=pattern,
        scale=options.get("scaling"),
        sinks=options.get("s_aux"),
        softcap=options.get("softcap"),
    )
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    return attend(segments, how, queries=queries, keys=keys, values=values)[None], None


def _language_model(model: Any, target: Target) -> Any:
    """The module that holds the embedding and the layers, however deep it lies in a multimodal model."""
    for module in model.modules():
        layers = getattr(module, "layers", None)
        hidden_size = getattr(getattr(module, "config", None), "hidden_size", None)
        has_layers = isinstance(layers, nn.ModuleList) and len(layers) == target.num_layers
        has_embedding = any(isinstance(child, nn.Embedding) for child in module.children())
        if has_layers and has_embedding and hidden_size == target.hidden_size:
            return module
    message = f"No decoder layers were found in this {target.model_type} target."
    raise EaglekitError(Code.UNSUPPORTED, message, "Use a target whose language model keeps them in `layers`.")


def _is_plain_linear(module: nn.Module) -> bool:
    """Neither offloaded, quantized nor hooked, so that only its weights matter."""
    if type(module) is not nn.Linear or module.weight.is_meta:
        return False
    has_hooks = module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook")
    return not has_hooks and not hasattr(module, "quantization_scheme")


class TargetModel:
    def __init__(self, model: Any, target: Target, placement: Placement) -> None:
        from transformers import AttentionInterface

        self.model = model
        self.target = target
        self.placement = placement
        self._text = _language_model(model, target)
        self._config = self._text.config
        self._head = model.get_output_embeddings()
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
            if placement.on_cpu:
                self._pack_weights()

    def _adopt(self, layer: int, module: Any) -> None:
        config = self._config
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.target.num_layers
        tuned = getattr(module, "attn_temperature_tuning", False) and not module.use_rope
        pattern = AttentionPattern(
            window=window if kinds[layer] == "sliding_attention" else None,
            chunk=config.attention_chunk_size if kinds[layer] == "chunked_attention" else None,
            temperature=(module.floor_scale, module.attn_scale) if tuned else None,
        )
        if tuned:  # its own version counts positions along the pass, which here holds many requests
            module.attn_temperature_tuning = False
        module.eaglekit_pass = (self._segments, layer, pattern)

    def _pack_weights(self) -> None:
        if _is_plain_linear(self._head):
            self._head = PackedLinear(self._head.weight, self._head.bias)
        if hasattr(self.model, "_hf_hook"):  # accelerate moves its layers' weights by name
            return
        for parent in list(self._text.layers.modules()):
            for name, child in list(parent.named_children()):
                if name.endswith("_proj") and _is_plain_linear(child):
                    setattr(parent, name, PackedLinear(child.weight, child.bias))

    @property
    def cell_bytes(self) -> int:
        """Of the KV cache, for one token."""
        return 2 * self.target.num_layers * self.target.kv_size * self.placement.dtype.itemsize

    @contextmanager
    def tapping(self, boundaries: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Collects the residual stream, [1, T, size], at these boundaries of the next pass."""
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
        """The final states, [T, size], and the features, [T, boundaries, size]."""
        states = {
            boundary: state[0].to(self.placement.device, self.placement.dtype) for boundary, state in found.items()
        }
        final = states[FINAL]
        if not boundaries:
            return final, final.new_empty(len(final), 0, final.shape[1])
        return final, torch.stack([states[boundary] for boundary in boundaries], dim=1)

    def embed(self, tokens: Tensor) -> Tensor:
        embeds: Tensor = self.model.get_input_embeddings()(tokens)
        return embeds.to(self.placement.device)

    def forward(
        self, embeds: Tensor, positions: Tensor, *, segments: Sequence[Segment], boundaries: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """One pass over T flat tokens at `positions`, [T] or [3, T]. Gives what `stack` does."""
        own_attention = self._config._attn_implementation
        self._config._attn_implementation = _ATTENTION
        self._segments[:] = segments
        try:
            with self.tapping(boundaries) as found:
                self._text(inputs_embeds=embeds[None], position_ids=positions.unsqueeze(-2), use_cache=False)
        finally:
            self._config._attn_implementation = own_attention
            self._segments.clear()
        return self.stack(found, boundaries)

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(states).to(self.placement.device)
        scale = (getattr(self._config, "logit_scale", 1) or 1) / (getattr(self._config, "logits_scaling", 1) or 1)
        if scale != 1:
            logits = logits * scale
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def model_inputs(self, request: Request) -> dict[str, Any]:
        inputs = request.inputs() if request.inputs else {"input_ids": self.placement.integers([request.tokens])}
        return {
            name: value.to(self.placement.device, self.placement.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    @contextmanager
    def watching_inputs(self, *, stop: bool) -> Iterator[dict[str, Any]]:
        """Collects what the outer model hands its language model on the first pass."""
        seen: dict[str, Any] = {}

        def keep(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
            if not seen:
                seen.update(kwargs)
            if stop:
                raise _Captured

        for module in (module for module in self.model.modules() if hasattr(module, "rope_deltas")):
            module.rope_deltas = None  # Qwen-VL remembers the last request's offset
        with self._text.register_forward_pre_hook(keep, with_kwargs=True), suppress(_Captured):
            yield seen

    def prompt(self, request: Request) -> Prompt:
        if not request.inputs:
            return Prompt(self.embed(self.placement.integers(request.tokens)))
        with self.watching_inputs(stop=True) as seen:
            self.model(**self.model_inputs(request), use_cache=False)
        return Prompt(seen["inputs_embeds"][0].to(self.placement.device), multimodal_positions(seen))

    def can_batch(self, request: Request) -> bool:
        """Whether our caches can run this request. Some families let an image's tokens see each other, or add
        its features to several layers, which only their own forward pass does."""
        own_pass = self.target.model_type.startswith(("gemma", "qwen3_vl")) and request.images
        return self.rewinds and not own_pass


def multimodal_positions(inputs: dict[str, Any]) -> Tensor | None:
    positions = inputs.get("position_ids")
    return positions[-3:, 0] if isinstance(positions, Tensor) and positions.dim() == 3 else None
