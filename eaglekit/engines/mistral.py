"""A drafter in Mistral's own format, as an engine translates it."""

from dataclasses import replace

from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.layouts.mistral import flatten_mistral
from eaglekit.layouts.names import reorder_pairs
from eaglekit.spec.weights import HEAD


def translated(checkpoint: Checkpoint) -> Checkpoint:
    """Under the other names that the engines' classes for it take, and with RoPE's pairs in two halves."""
    flat = flatten_mistral(checkpoint)
    config = flat.config
    head_dim = config.size("head_dim") or config.required_size("hidden_size") // config.required_size(
        "num_attention_heads"
    )
    tensors = reorder_pairs(
        fold_quantized(flat.tensors, read_quantization(config, None)), head_dim or 1, interleave=False
    )
    return replace(flat, tensors={name if name == HEAD else f"model.{name}": each for name, each in tensors.items()})
