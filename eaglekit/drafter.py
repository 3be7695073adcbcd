"""The canonical drafter: what a checkpoint computes, apart from how any trainer or engine spells it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from eaglekit.files.dtypes import FLOATS, Array
from eaglekit.files.quantized import Quantization
from eaglekit.files.tensors import Tensor
from eaglekit.rope import Rope

Kind = Literal["eagle", "eagle3"]

EMBEDDING, HEAD, MAP = "embed_tokens.weight", "lm_head.weight", "d2t"
FINAL = -1  # stands among boundaries for the target's last state, after its final norm
PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "mlp": ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
}


@dataclass(frozen=True, slots=True)
class Attention:
    """How one layer attends. All but `window` are Llama 4's."""

    window: int | None = None
    chunk: int | None = None
    rotates: bool = True
    unit_qk: bool = False  # a weightless norm on queries and keys
    temperature: tuple[float, float] | None = None  # the period and rate at which queries grow with position


@dataclass(frozen=True, slots=True)
class Drafter:
    """`weights` uses the names of `expected_shapes`. An absent embedding or head is the target's."""

    kind: Kind
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    attention: tuple[Attention, ...]  # one for each layer
    vocabulary: int
    draft_vocabulary: int
    target_width: int
    context: int
    eps: float
    rope: Rope
    tap_count: int = 0  # 0 reads the target's final state
    taps: tuple[int, ...] = ()  # ascending boundaries; empty until a target settles the default
    activation: str = "silu"
    biases: frozenset[str] = frozenset()  # "fc" and the keys of PROJECTIONS
    qk_norm: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    embedding_norm: bool = False  # EAGLE-1 variants: on the embedding, before fc
    first_input_norm: bool = False  # EAGLE-1 variants: layer 0 keeps its input norm
    final_norm: bool = False
    norm_output: bool = False  # feed back the state after the final norm
    logit_scale: float = 1.0
    llama4: bool = False  # takes the target's image embeddings, and only Llama 4's classes can hold it
    quantization: Quantization | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # by field name

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def boundaries(self) -> tuple[int, ...]:
        """The target's states that it reads."""
        return self.taps if self.tap_count else (FINAL,)

    @property
    def dtype(self) -> str:
        """The dtype of most of its unquantized weights."""
        sizes = dict.fromkeys(FLOATS, 0)
        for name, tensor in self.weights.items():
            if tensor.dtype in FLOATS and not tensor.parts and name not in (EMBEDDING, HEAD):
                sizes[tensor.dtype] += tensor.nbytes
        return max(sizes, key=sizes.__getitem__)

    def token_ids(self) -> Array:
        """The target's id for each row of the head. `d2t` holds offsets."""
        ids = np.arange(self.draft_vocabulary, dtype=np.int64)
        return ids + self.weights[MAP].integers() if MAP in self.weights else ids


def _layer_shapes(drafter: Drafter, layer: int) -> dict[str, tuple[int, ...]]:
    width, inner = drafter.width, drafter.intermediate
    joins = drafter.kind == "eagle3" and layer == 0  # takes the embedding beside the state
    inputs = 2 * width if joins else width
    q, kv = drafter.heads * drafter.head_dim, drafter.kv_heads * drafter.head_dim
    matrices = {
        "qkv": ((q, inputs), (kv, inputs), (kv, inputs)),
        "o": ((width, q),),
        "mlp": ((inner, width), (inner, width), (width, inner)),
    }
    shapes: dict[str, tuple[int, ...]] = {"post_attention_layernorm.weight": (width,)}
    for group, modules in PROJECTIONS.items():
        for module, shape in zip(modules, matrices[group], strict=True):
            shapes[f"{module}.weight"] = shape
            if group in drafter.biases:
                shapes[f"{module}.bias"] = shape[:1]
    if joins:
        shapes["hidden_norm.weight"] = (width,)
    if joins or layer or drafter.first_input_norm:
        shapes["input_layernorm.weight"] = (width,)
    if drafter.qk_norm:
        shapes |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (drafter.head_dim,))
    return {f"layers.{layer}.{name}": shape for name, shape in shapes.items()}


def expected_shapes(drafter: Drafter) -> dict[str, tuple[int, ...]]:
    """Every tensor that the drafter may hold. All are required but the embedding, the head and the map."""
    width = drafter.width
    features = drafter.tap_count * drafter.target_width if drafter.kind == "eagle3" else width + drafter.target_width
    optional: list[tuple[object, str, tuple[int, ...]]] = [
        (features, "fc.weight", (width, features)),
        (features and "fc" in drafter.biases, "fc.bias", (width,)),
        (features and drafter.norm_before_fc, "input_norm.weight", (features,)),
        (drafter.embedding_norm, "embedding_norm.weight", (width,)),
        (drafter.final_norm, "norm.weight", (width,)),
        *((drafter.fc_norm, f"fc_norm.{tap}.weight", (drafter.target_width,)) for tap in range(drafter.tap_count)),
    ]
    shapes = {name: shape for present, name, shape in optional if present}
    for layer in range(drafter.layers):
        shapes |= _layer_shapes(drafter, layer)
    return shapes | {
        EMBEDDING: (drafter.vocabulary, width),
        HEAD: (drafter.draft_vocabulary, width),
        MAP: (drafter.draft_vocabulary,),
    }


def missing_weights(drafter: Drafter) -> list[str]:
    return [name for name in expected_shapes(drafter) if name not in (*drafter.weights, EMBEDDING, HEAD, MAP)]
