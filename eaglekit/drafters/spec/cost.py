"""The sizes that a pass spends its time on: weights, KV caches and recurrent states.

A target's are worked out from its config, so that a trace gives the same figures as the target itself. Norms, biases
and routers are left out."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.latent import LatentAttention
from eaglekit.drafters.spec.target import EXPERT_COUNTS, Target
from eaglekit.drafters.spec.weights import Role
from eaglekit.io.quantization.config import Quantization

PLAIN_BYTES = 2  # engines serve unquantized weights in half precision
_STATE_BYTES = 4  # and keep recurrent states in float32
_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k")
_SHARED_SIZES = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_UNGATED_MLPS = ("nemotron", "nemotron_h", "phi", "gpt_neox", "starcoder2", "apertus", "arcee")
_GATED_ATTENTION = ("qwen3_next", "qwen3_5")
_RECURRENT_KINDS = ("linear_attention", "mamba", "conv")
_WHOLE_ATTENTION = re.compile(r"self_attn\.?\*?'")
_NEMOTRON_KINDS = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}
# Where a config lists no kinds: one layer in so many has full attention, and the others are of this kind.
_PERIODS = {
    "gemma2": (2, "sliding_attention"),
    "gemma3_text": (6, "sliding_attention"),
    "gpt_oss": (2, "sliding_attention"),
    "cohere2": (4, "sliding_attention"),
    "llama4_text": (4, "chunked_attention"),
    "qwen3_next": (4, "linear_attention"),
    "qwen3_5_text": (4, "linear_attention"),
    "qwen3_5_moe_text": (4, "linear_attention"),
    "kimi_linear": (4, "linear_attention"),
    "jamba": (8, "mamba"),
}


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's."""

    cached: int  # values for each token
    kv_heads: int  # the most GPUs that can divide its cache; further ones hold copies
    products: int  # multiplications for each query and cached token
    reach: float = math.inf  # the most tokens that a query reads
    kept: float = math.inf  # the most that stay in the cache


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCost:
    """Weights are counted in parameters."""

    layers: int
    hidden_size: int
    dense: float  # in the layers, and read by every token
    head: float
    embedding: float = 0  # unless it is tied to the head. It takes memory, but only single rows are read
    experts: float = 0  # all the routed ones
    chosen_share: float = 1  # of the experts, by one token
    dense_bytes: float = PLAIN_BYTES  # for each weight
    expert_bytes: float = PLAIN_BYTES
    quantized_activations: bool = False  # so it multiplies in 8 bits or fewer, where the GPU can
    attention: tuple[tuple[Attention, int], ...] = ()  # each kind, with its count of layers
    state_bytes: float = 0  # of all recurrent layers, for one request

    @property
    def parameters(self) -> float:
        return self.dense + self.experts + self.head + self.embedding

    @property
    def weight_bytes(self) -> float:
        in_layers = self.dense * self.dense_bytes + self.experts * self.expert_bytes
        return in_layers + (self.head + self.embedding) * PLAIN_BYTES


@dataclass(frozen=True, slots=True)
class DraftCost:
    model: ModelCost | None  # what one step runs
    drafts_in_one_pass: bool = False  # then a round has one step, whatever its k
    serial_head: float = 0  # weights that a block drafter still reads for each token in turn: DSpark's Markov head


NO_WEIGHTS = DraftCost(None)


def _weight_bytes(quantization: Quantization | None) -> float:
    return quantization.bits / 8 if quantization else PLAIN_BYTES


def _quantizes_activations(quantization: Quantization | None) -> bool:
    return bool(quantization and (quantization.method in ("fp8", "modelopt") or quantization.rounds_activations))


def _skips_attention(quantization: Quantization) -> bool:
    """Whether a list of unquantized modules names all of a layer's attention, as those of gpt-oss and Kimi do."""
    stated = f"{quantization.config} {quantization.modelopt}"
    return quantization.method == "mxfp4" or bool(_WHOLE_ATTENTION.search(stated))


def _grouped(heads: int, kv_heads: int, head_dim: int) -> Attention:
    return Attention(cached=2 * kv_heads * head_dim, kv_heads=kv_heads, products=2 * heads * head_dim)


def _latent(heads: int, latent: int, rotated: int) -> Attention:
    """Engines decode in the latent space, with one cached vector for all the heads."""
    return Attention(cached=latent + rotated, kv_heads=1, products=heads * (2 * latent + rotated))


def _within(attention: Attention, window: int | None) -> Attention:
    return replace(attention, reach=window, kept=window) if window else attention


def _size(target: Target, *keys: str) -> int:
    """The first that the config states as a number, or 0."""
    values = (target.text.values.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and 0 < value < 1 << 32), 0)


def _layer_kinds(target: Target) -> list[str]:
    text, layers = target.text, range(target.num_layers)
    stated = text.texts("layer_types") or text.texts("layers_block_type")
    if not stated and target.model_type == "nemotron_h":
        stated = tuple(_NEMOTRON_KINDS.get(mark, "mlp") for mark in text.text("hybrid_override_pattern") or "")
    if stated:
        return [stated[layer % len(stated)] for layer in layers]
    if target.model_type in _PERIODS:
        period, kind = _PERIODS[target.model_type]
        period = _size(target, "full_attention_interval", "sliding_window_pattern", "attn_layer_period") or period
        return [kind if (layer + 1) % period else "full_attention" for layer in layers]
    if text.values.get("use_sliding_window") is False:
        return ["full_attention" for _ in layers]
    return ["full_attention" if layer < _size(target, "max_window_layers") else "sliding_attention" for layer in layers]


def _latent_layer(target: Target) -> tuple[int, Attention]:
    hidden_size, heads = target.hidden_size, target.num_heads
    latent, query_latent = _size(target, "kv_lora_rank"), _size(target, "q_lora_rank")
    plain, rotated, value = (_size(target, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    queries = (query_latent or hidden_size) * heads * (plain + rotated) + hidden_size * query_latent
    keys_and_values = hidden_size * (latent + rotated) + latent * heads * (plain + value)
    attention = replace(_latent(heads, latent, rotated), reach=_size(target, "index_topk") or math.inf)
    return queries + keys_and_values + heads * value * hidden_size, attention


def _attention_layer(target: Target, kind: str) -> tuple[int, Attention]:
    """Its weights and its cache."""
    if _size(target, "kv_lora_rank"):
        return _latent_layer(target)
    kv_heads, head_dim = target.num_kv_heads, target.head_dim
    if kind == "full_attention":  # Gemma 4's differ from its sliding ones
        kv_heads = _size(target, "num_global_key_value_heads") or kv_heads
        head_dim = _size(target, "global_head_dim") or head_dim
    query_sized = 3 if target.model_type.startswith(_GATED_ATTENTION) else 2
    weights = target.hidden_size * head_dim * (query_sized * target.num_heads + 2 * kv_heads)
    windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    window = _size(target, windows[kind]) if kind in windows else None
    return weights, _within(_grouped(target.num_heads, kv_heads, head_dim), window)


def _recurrent_layer(target: Target, kind: str) -> tuple[int, int]:
    """Its weights, and the values of its state. A convolution's state is next to nothing."""
    hidden_size = target.hidden_size
    if kind == "conv":
        return 4 * hidden_size**2, 0
    if state_size := _size(target, "ssm_state_size", "mamba_d_state"):
        inner = _size(target, "mamba_num_heads", "mamba_n_heads") * _size(target, "mamba_head_dim", "mamba_d_head")
        inner = inner or hidden_size * (_size(target, "mamba_expand", "expand") or 2)
        groups = _size(target, "n_groups", "mamba_n_groups")
        return hidden_size * (3 * inner + 2 * groups * state_size), inner * state_size
    key_dim = _size(target, "linear_key_head_dim") or target.head_dim
    keys = key_dim * (_size(target, "linear_num_key_heads") or target.num_heads)
    value_dim = _size(target, "linear_value_head_dim") or target.head_dim
    values = value_dim * (_size(target, "linear_num_value_heads") or target.num_heads)
    return hidden_size * (2 * keys + 3 * values), key_dim * values


def _mlp_layers(target: Target, kinds: list[str]) -> tuple[int, int]:
    """How many have a dense MLP, and how many have experts."""
    if target.model_type == "nemotron_h":  # each of its layers holds only one thing
        return kinds.count("mlp"), kinds.count("moe")
    if not _size(target, *EXPERT_COUNTS):
        return target.num_layers, 0
    if target.text.values.get("enable_moe_block"):  # Gemma 4 has both
        return target.num_layers, target.num_layers
    after_dense = max(0, target.num_layers - _size(target, "first_k_dense_replace", "num_dense_layers"))
    period = _size(target, "interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period") or 1
    return target.num_layers - after_dense // period, after_dense // period


def _mlp_weights(target: Target, dense_layers: int, expert_layers: int) -> tuple[int, int]:
    """Those that every token reads, and those of the routed experts."""
    matrices = 2 if target.model_type in _UNGATED_MLPS else 3
    dense_size = _size(target, "intermediate_size_mlp", "intermediate_size") or 4 * target.hidden_size
    expert_size = _size(target, "moe_intermediate_size", "intermediate_size")
    shared_count = _size(target, "n_shared_experts", "num_shared_experts") or target.model_type.startswith("llama4")
    shared_size = _size(target, *_SHARED_SIZES) or shared_count * expert_size
    expert_inputs = _size(target, "moe_latent_size") or target.hidden_size
    dense = matrices * target.hidden_size * (dense_layers * dense_size + expert_layers * shared_size)
    return dense, matrices * expert_inputs * expert_layers * _size(target, *EXPERT_COUNTS) * expert_size


def _cost_of_layers(target: Target, kinds: list[str], dense_layers: int, expert_layers: int) -> ModelCost:
    dense, experts = _mlp_weights(target, dense_layers, expert_layers)
    caches, state_values = Counter[Attention](), 0
    for kind, count in Counter(kinds).items():
        if kind in _RECURRENT_KINDS:
            weights, state = _recurrent_layer(target, kind)
            dense += count * weights
            state_values += count * state
        elif kind not in ("mlp", "moe"):
            weights, attention = _attention_layer(target, kind)
            dense += count * weights
            caches[attention] += count
    quantization, head = target.quantization, target.vocab_size * target.hidden_size
    only_experts_are_quantized = experts and quantization and _skips_attention(quantization)
    expert_count = _size(target, *EXPERT_COUNTS) or 1
    return ModelCost(
        layers=len(kinds),
        hidden_size=target.hidden_size,
        dense=dense,
        head=head,
        embedding=0 if target.ties_embeddings else head,
        experts=experts,
        chosen_share=min(1, (_size(target, *_CHOSEN_EXPERTS) or 1) / expert_count),
        dense_bytes=PLAIN_BYTES if only_experts_are_quantized else _weight_bytes(quantization),
        expert_bytes=_weight_bytes(quantization),
        quantized_activations=_quantizes_activations(quantization),
        attention=tuple(caches.items()),
        state_bytes=state_values * _STATE_BYTES,
    )


def target_cost(target: Target) -> ModelCost:
    """The language model's, also inside a multimodal target."""
    kinds = _layer_kinds(target)
    return _cost_of_layers(target, kinds, *_mlp_layers(target, kinds))


def draft_model_cost(model: Target) -> DraftCost:
    """A whole, smaller model that drafts."""
    return DraftCost(target_cost(model))


def mtp_cost(target: Target) -> DraftCost:
    """A step of the target's own head: a projection of two states, one layer with full attention, and the LM head."""
    has_experts = bool(_size(target, *EXPERT_COUNTS))
    layer = _cost_of_layers(target, ["full_attention"], dense_layers=not has_experts, expert_layers=has_experts)
    return DraftCost(replace(layer, dense=layer.dense + 2 * target.hidden_size**2, embedding=0))


def drafter_cost(drafter: Drafter) -> DraftCost:
    """From its sizes; no weight is read."""
    weights, attention = drafter.expected.values(), drafter.attention
    if isinstance(attention, LatentAttention):
        cache = _latent(attention.num_heads, attention.kv_lora_rank, attention.head_dim)
    else:
        cache = _grouped(attention.num_heads, attention.num_kv_heads, attention.head_dim)
    model = ModelCost(
        layers=drafter.num_layers,
        hidden_size=drafter.hidden_size,
        dense=sum(math.prod(weight.shape) for weight in weights if weight.role is Role.MATRIX),
        head=drafter.draft_vocab_size * drafter.hidden_size,
        dense_bytes=_weight_bytes(drafter.quantization),
        quantized_activations=_quantizes_activations(drafter.quantization),
        attention=tuple(Counter(_within(cache, each.window or each.chunk) for each in attention.patterns).items()),
    )
    serial_head = sum(math.prod(weight.shape) for weight in weights if weight.rows == "head")
    return DraftCost(model, drafter.method.drafts_in_one_pass, serial_head)
