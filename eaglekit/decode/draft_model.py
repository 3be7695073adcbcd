"""The drafter's layers. The caller supplies attention, since the live loop and replay keep their keys differently."""

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.decode.device import Place
from eaglekit.decode.linear import Linear
from eaglekit.drafter import EMBEDDING, HEAD, Drafter
from eaglekit.files import tensors as lazy
from eaglekit.files.dtypes import is_finite
from eaglekit.files.quantized import Quantization, compressed_scheme
from eaglekit.files.torch import to_torch
from eaglekit.findings import Code, EaglekitError
from eaglekit.rope import frequencies
from eaglekit.target import Target

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, then queries, keys and values as [T, heads, d]
Map = Callable[[Tensor], Tensor]

_LOGITS_AT_ONCE = 1 << 25
_ACTIVATIONS: dict[str, Map] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Loader:
    """Brings tensors to the device once, however many readings of a drafter use them."""

    def __init__(self, target: Target, place: Place) -> None:
        self.target, self.place = target, place
        self._plain: WeakKeyDictionary[lazy.Tensor, Tensor] = WeakKeyDictionary()
        self._linear: WeakKeyDictionary[lazy.Tensor, tuple[lazy.Tensor | None, Linear]] = WeakKeyDictionary()

    def _load(self, name: str, tensor: lazy.Tensor, dtype: torch.dtype | None) -> Tensor:
        loaded = to_torch(tensor).to(self.place.device, dtype)
        if dtype and not torch.stack(loaded.aminmax()).isfinite().all():
            message = f"{name} holds NaN or infinite values in {self.place.dtype_name}."
            raise EaglekitError(Code.NOT_FINITE, message, "Take a sound checkpoint, or use --dtype float32.")
        return loaded

    def vector(self, name: str, tensor: lazy.Tensor) -> Tensor:
        if tensor not in self._plain:
            self._plain[tensor] = self._load(name, tensor, self.place.dtype)
        return self._plain[tensor]

    def table(self, tensor: lazy.Tensor, *, own: bool) -> Tensor:
        """In its stored dtype, and on a CPU only mapped: few of its rows are ever used."""
        if tensor not in self._plain:
            if own and not all(map(is_finite, tensor.blocks())):
                raise EaglekitError(Code.NOT_FINITE, f"{EMBEDDING} holds NaN or infinite values.")
            self._plain[tensor] = self._load(EMBEDDING, tensor, None)
        return self._plain[tensor]

    def linear(self, name: str, weight: lazy.Tensor, bias: lazy.Tensor | None) -> Linear:
        if weight not in self._linear or self._linear[weight][0] is not bias:
            offset = self.vector(f"{name}.bias", bias) if bias else None
            self._linear[weight] = (bias, Linear(self._load(f"{name}.weight", weight, self.place.dtype), offset))
        return self._linear[weight][1]


def _rounding_inputs(linear: Map, module: str, weight: lazy.Tensor, quantization: Quantization) -> Map:
    """A W8A8 or FP8 drafter rounds each projection's input too."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    rounding = compressed_scheme(module, quantization).input_activations
    stored = {name: to_torch(part) for name, part in weight.parts.items() if name.startswith("input_")}

    def rounded(inputs: Tensor) -> Tensor:
        held = {name: value.to(inputs.device) for name, value in stored.items()}
        overall = held.get("input_global_scale")
        if rounding.dynamic:
            scale, zero = compute_dynamic_scales_and_zp(inputs[None], rounding, None, overall)
        else:
            scale, zero = held["input_scale"], held.get("input_zero_point")
        return linear(fake_quantize(inputs[None], scale, zero, rounding, global_scale=overall)[0])

    return rounded if rounding else linear


class DraftModel:
    def __init__(self, drafter: Drafter, loader: Loader) -> None:
        if drafter.activation not in _ACTIVATIONS:
            message = f"The activation {drafter.activation!r} is not supported."
            raise EaglekitError(Code.UNSUPPORTED, message, f"Known: {', '.join(_ACTIVATIONS)}.")
        self.drafter, self.place, target = drafter, loader.place, loader.target
        self.image_token = target.image_token if drafter.llama4 and target.multimodal else None
        weights = {HEAD: target.require("head")} if HEAD not in drafter.weights else {}
        weights |= drafter.weights
        own = weights.pop(EMBEDDING, None)
        self._embedding = loader.table(own or target.require("embedding"), own=own is not None)
        self._norms = {name: loader.vector(name, t) for name, t in weights.items() if "norm" in name}
        self._maps: dict[str, Map] = {}
        for name, weight in ((name, weight) for name, weight in weights.items() if len(weight.shape) == 2):
            module = name.removesuffix(".weight")
            self._maps[module] = loader.linear(module, weight, weights.get(f"{module}.bias"))
            if weight.parts and drafter.quantization and drafter.quantization.rounds_activations:
                self._maps[module] = _rounding_inputs(self._maps[module], module, weight, drafter.quantization)
        ids = drafter.token_ids() if HEAD in drafter.weights else np.arange(target.vocabulary)
        known = ids < target.vocabulary
        # Rows of the drafter's own padding draft the target's last id, which is padding or as good as never chosen.
        self.ids = self.place.integers(np.minimum(ids, target.vocabulary - 1))
        rows = np.full(target.vocabulary, -1)
        rows[ids[known]] = np.flatnonzero(known)
        self.rows = self.place.integers(rows)  # the head's row for each target id; -1 outside the draft vocabulary
        self._set_rotation()

    def _set_rotation(self) -> None:
        rope = self.drafter.rope
        speeds, self._amplitude = frequencies(rope, self.drafter.head_dim)
        self._speeds = torch.tensor(speeds, dtype=torch.float32, device=self.place.device)
        pairs = np.arange(len(speeds))
        axes = np.zeros_like(pairs)  # which axis of a multimodal position turns each pair
        for axis, count in list(enumerate(rope.sections))[1:3]:
            start = sum(rope.sections[:axis])
            woven = (pairs % 3 == axis) & (pairs < 3 * count)
            axes[woven if rope.interleaved_sections else (pairs >= start) & (pairs < start + count)] = axis
        self._axes = self.place.integers(axes)

    def _norm(self, states: Tensor, name: str | None) -> Tensor:
        """A norm whose weight the files lack runs with ones, as in the engines."""
        return torch.rms_norm(states, states.shape[-1:], self._norms.get(f"{name}.weight"), self.drafter.eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens.clamp(max=len(self._embedding) - 1)].to(self.place.dtype)

    def project(self, features: Tensor) -> Tensor:
        """From the target's features, [T, taps, width], to a state like those that the drafter feeds back."""
        drafter, joined = self.drafter, features.flatten(1)
        if not drafter.tap_count:
            return joined
        if drafter.norm_before_fc:
            joined = self._norm(joined, "input_norm")
        if drafter.fc_norm:
            parts = joined.chunk(drafter.tap_count, dim=-1)
            joined = torch.cat([self._norm(part, f"fc_norm.{tap}") for tap, part in enumerate(parts)], dim=-1)
        return self._maps["fc"](joined)

    def _turns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        by_pair = positions[:, None] if positions.dim() == 1 else positions[self._axes].T  # [T, 1 or pairs]
        angles = (by_pair * self._speeds)[:, None]
        return (angles.cos() * self._amplitude).to(self.place.dtype), (angles.sin() * self._amplitude).to(
            self.place.dtype
        )

    def _heads(self, layer: int, kind: str, inputs: Tensor, turns: tuple[Tensor, ...]) -> Tensor:
        reach, prefix = self.drafter.attention[layer], f"layers.{layer}.self_attn.{kind}"
        heads: Tensor = self._maps[f"{prefix}_proj"](inputs).unflatten(-1, (-1, self.drafter.head_dim))
        if kind == "v":
            return heads
        if self.drafter.qk_norm:
            heads = self._norm(heads, f"{prefix}_norm")
        if reach.rotates:
            (cos, sin), half = turns, len(self._speeds)
            first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
            heads = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        return self._norm(heads, None) if reach.unit_qk else heads

    def _layer_inputs(self, layer: int, embeds: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads, and what the residual carries."""
        drafter, prefix = self.drafter, f"layers.{layer}"
        if layer == 0 and drafter.kind == "eagle3":
            normed = self._norm(states, f"{prefix}.hidden_norm")
            joined = torch.cat([self._norm(embeds, f"{prefix}.input_layernorm"), normed], dim=-1)
            return joined, normed if drafter.norm_before_residual else states
        if layer == 0:
            embeds = self._norm(embeds, "embedding_norm") if drafter.embedding_norm else embeds
            states = self._maps["fc"](torch.cat([embeds, states], dim=-1))
        return self._norm(states, f"{prefix}.input_layernorm") if layer or drafter.first_input_norm else states, states

    def _mlp(self, layer: int, states: Tensor) -> Tensor:
        normed, prefix = self._norm(states, f"layers.{layer}.post_attention_layernorm"), f"layers.{layer}.mlp"
        gate = _ACTIVATIONS[self.drafter.activation](self._maps[f"{prefix}.gate_proj"](normed))
        return self._maps[f"{prefix}.down_proj"](gate.mul_(self._maps[f"{prefix}.up_proj"](normed)))

    def step(
        self, embeds: Tensor, states: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One step for T slots: what the head reads, and the state to feed back. `positions` is [T] or [3, T].
        With `wanted`, the other slots only supply keys and values to the last layer."""
        drafter, turns = self.drafter, self._turns(positions)
        for layer in range(drafter.layers):
            inputs, residual = self._layer_inputs(layer, embeds, states)
            keys, values = self._heads(layer, "k", inputs, turns), self._heads(layer, "v", inputs, turns)
            if wanted is not None and layer == drafter.layers - 1:
                inputs, residual, turns = inputs[wanted], residual[wanted], (turns[0][wanted], turns[1][wanted])
            mixed = attend(layer, self._heads(layer, "q", inputs, turns), keys, values)
            states = residual + self._maps[f"layers.{layer}.self_attn.o_proj"](mixed.flatten(1))
            states = states + self._mlp(layer, states)
        output = self._norm(states, "norm") if drafter.final_norm else states
        return output, output if drafter.norm_output else states

    def logits(self, outputs: Tensor) -> Tensor:
        logits = self._maps["lm_head"](outputs)
        return logits if self.drafter.logit_scale == 1 else logits * self.drafter.logit_scale

    def spans(self, slots: int) -> Iterator[slice]:
        """Cuts of the slots whose logits fit comfortably in memory."""
        step = max(1, _LOGITS_AT_ONCE // len(self.ids))
        return (slice(start, start + step) for start in range(0, slots, step))
