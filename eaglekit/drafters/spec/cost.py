"""The bytes of weights that one pass reads. With one request at a time, that is what a pass spends its time on.

A target's are worked out from its config, so that a trace gives the same figure as the target itself."""

import math
from dataclasses import dataclass

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import EXPERT_COUNTS, Target
from eaglekit.drafters.spec.weights import Role
from eaglekit.io.quantization.config import Quantization

_PLAIN_BYTES = 2  # engines serve unquantized weights in half precision
_CHOSEN_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k")
_SHARED_SIZES = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")


def _weight_bytes(quantization: Quantization | None) -> float:
    return quantization.bits / 8 if quantization else _PLAIN_BYTES


def drafter_step_bytes(drafter: Drafter) -> float:
    """Its matrices and its head. Of an embedding only single rows are read."""
    matrices = [weight for weight in drafter.expected.values() if weight.role is Role.MATRIX and not weight.rows]
    in_layers = sum(math.prod(weight.shape) for weight in matrices)
    in_head = drafter.draft_vocab_size * drafter.hidden_size
    return in_layers * _weight_bytes(drafter.quantization) + in_head * _PLAIN_BYTES


def _size(target: Target, *keys: str) -> int:
    """The first that the config states as a number, or 0."""
    values = (target.text.values.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and 0 < value < 1 << 32), 0)


def _attention_weights(target: Target) -> int:
    hidden_size, heads = target.hidden_size, target.num_heads
    latent = _size(target, "kv_lora_rank")
    if not latent:
        return 2 * hidden_size * (heads * target.head_dim + target.kv_size)
    plain, rotated, value = (_size(target, key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query_latent = _size(target, "q_lora_rank")
    queries = (query_latent or hidden_size) * heads * (plain + rotated) + hidden_size * query_latent
    keys_and_values = hidden_size * (latent + rotated) + latent * heads * (plain + value)
    return queries + keys_and_values + heads * value * hidden_size


@dataclass(frozen=True, slots=True)
class _Experts:
    layers: int
    count: int
    chosen: int  # by each token
    size: int
    shared_size: int

    def size_read(self, tokens: int) -> float:
        """Each token is taken to choose its experts at random."""
        share_unused = (1 - self.chosen / self.count) ** tokens
        return self.size * self.count * (1 - share_unused) + self.shared_size


def _experts(target: Target) -> _Experts | None:
    count = _size(target, *EXPERT_COUNTS)
    if not count:
        return None
    size = _size(target, "moe_intermediate_size", "intermediate_size")
    shared_count = _size(target, "n_shared_experts") or int(target.model_type.startswith("llama4"))
    after_dense = max(0, target.num_layers - _size(target, "first_k_dense_replace"))
    return _Experts(
        layers=after_dense // (_size(target, "interleave_moe_layer_step", "decoder_sparse_step") or 1),
        count=count,
        chosen=min(count, _size(target, *_CHOSEN_EXPERTS) or 1),
        size=size,
        shared_size=_size(target, *_SHARED_SIZES) or shared_count * size,
    )


def target_pass_bytes(target: Target, tokens: int = 1) -> float:
    """Over more tokens, a mixture of experts reads more of its experts. A recurrent layer counts as attention."""
    experts = _experts(target)
    dense_size = _size(target, "intermediate_size_mlp", "intermediate_size") or 4 * target.hidden_size
    mlp_sizes: float = target.num_layers * dense_size
    if experts:
        mlp_sizes += experts.layers * (experts.size_read(tokens) - dense_size)
    in_layers = target.num_layers * _attention_weights(target) + 3 * target.hidden_size * mlp_sizes
    if target.model_type == "nemotron_h":  # each of its layers holds only one of the two
        in_layers /= 2
    return in_layers * _weight_bytes(target.quantization) + target.vocab_size * target.hidden_size * _PLAIN_BYTES
