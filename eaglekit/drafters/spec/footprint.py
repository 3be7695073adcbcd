"""The memory that eaglekit takes to run a model, from its sizes. benchmarks/memory.py holds it to real peaks."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from eaglekit.drafters.spec.cost import ModelCost, drafter_cost, mtp_cost, target_cost
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target, weight_count
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD
from eaglekit.io.tensors import Tensor

HEAD_BLOCK = 1 << 22  # weights of an LM head that is read in blocks. Larger ones would not stay in the heap
LOGITS_AT_ONCE = 1 << 25  # of a drafter
LOGIT_BYTES = 16  # a few copies, in float32

# For each weight, beside the result.
_READING_BYTES = 5  # as it is stored, or before it is reordered
_BLOCK_BYTES = 10  # and the block before it
_UNPACKING_BYTES = 24
_MAPPED_BYTES = 160 << 10  # for a row of an embedding, with the pages that the kernel maps around it
_LAYER_COPIES = 1.5  # while its projections are joined, or its experts stacked
_RESIDUAL_COPIES = 8
_LAYER = re.compile(r"(?!.*mtp).*?\.(\d{1,9})\.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """Counted in values of the dtype that it runs in, unless a name says bytes."""

    held: float = 0  # weights that must stay in memory
    optional: float = 0  # those that stay only if there is room
    streamed: float = 0  # what those take while they run, if they do not stay
    loading_bytes: float = 0  # to read its largest matrix
    stored_bytes: float = 0  # of weights that it uses as they are stored
    mapped_bytes: float = 0  # of an embedding, whose pages come into memory as they are read
    cached: float = 0  # for each token, in the KV cache
    per_token: float = 0  # of a pass
    per_output: float = 0  # for each token of a pass that drafts
    block: int = 0  # the tokens of a draft, if one pass makes all
    vocabulary: int = 0
    state_bytes: float = 0  # for each request of a hybrid
    needs_transformers: bool = False

    def reading(self, tokens: int) -> "Footprint":
        """In a run of so many, which may touch little of the embedding."""
        return replace(self, mapped_bytes=min(self.mapped_bytes, tokens * _MAPPED_BYTES))

    def streaming_bytes(self, itemsize: int) -> float:
        return self.streamed * itemsize + self.loading_bytes

    def least_bytes(self, itemsize: int, working: float) -> float:
        """Beside so many bytes of work. What is streamed is read during that work, and the rest before it."""
        working += self.mapped_bytes
        passing = self.streaming_bytes(itemsize) + working if self.optional else max(self.loading_bytes, working)
        return self.held * itemsize + self.stored_bytes + passing

    def whole_bytes(self, itemsize: int, working: float) -> float:
        """With every weight in memory."""
        return (self.held + self.optional) * itemsize + self.stored_bytes + max(self.loading_bytes, working)

    def outputs(self, answer_tokens: int) -> int:
        """In one pass of a replay. Blocks are drafted round by round, for each k."""
        return min(answer_tokens, self.block) * self.block if self.block else answer_tokens

    def drafting_bytes(self, itemsize: int, *, tokens: int, outputs: int) -> float:
        """For a drafter's pass over so many tokens, with so many drafts at each level."""
        values = tokens * (self.cached + self.per_token) + outputs * self.per_output
        return values * itemsize + min(outputs * self.vocabulary, LOGITS_AT_ONCE) * LOGIT_BYTES


def _activations(cost: ModelCost) -> float:
    """Of one token in a layer. Each matrix gives or takes as many values as it has weights for a hidden channel."""
    weights = (cost.dense + cost.experts * cost.chosen_share) / cost.layers
    return weights / cost.hidden_size + _RESIDUAL_COPIES * cost.hidden_size


def _cached(cost: ModelCost) -> int:
    return sum(attention.cached * layers for attention, layers in cost.attention)


def _loading_bytes(weights: float, *, is_quantized: bool) -> float:
    return weights * (_UNPACKING_BYTES if is_quantized else _READING_BYTES)


def head_reading_bytes(model: Target) -> float:
    """To read it in blocks, which a quantized one cannot be."""
    head, weights = model.vocab_weight("head"), model.vocab_size * model.hidden_size
    return weights * _UNPACKING_BYTES if head and head.parts else min(weights, HEAD_BLOCK) * _BLOCK_BYTES


def _largest(model: Target, cost: ModelCost) -> tuple[float, float]:
    """The weights of a layer, and of a matrix in one. Without headers, the layers are taken to be alike."""
    layers, matrix = Counter[str](), 0
    for name, tensor in model.tensors().items():
        if (layer := _LAYER.match(name)) and int(layer[1]) < model.num_layers:  # later ones are an MTP head's
            layers[layer[0]] += weight_count(tensor)
            matrix = max(matrix, weight_count(tensor))
    if not layers:
        return (cost.dense + cost.experts) / cost.layers, cost.dense / cost.layers / 3
    return max(layers.values()), matrix


def model_footprint(model: Target) -> Footprint:
    """A target's, or a draft model's. Only what lies outside the language model, such as a vision tower, must stay."""
    cost = target_cost(model)
    layer, matrix = _largest(model, cost)
    footprint = Footprint(
        held=max(0, model.parameter_count() - cost.parameters) if model.multimodal else 0,
        optional=cost.parameters,
        streamed=_LAYER_COPIES * layer,
        loading_bytes=max(_loading_bytes(matrix, is_quantized=bool(model.quantization)), head_reading_bytes(model)),
        cached=_cached(cost),
        per_token=_activations(cost),
        vocabulary=model.vocab_size,
        state_bytes=cost.state_bytes,
        needs_transformers=True,
    )
    if model.quantization and not model.quantization.can_be_unpacked:  # its own library loads all of it
        return replace(footprint, held=0, optional=0, stored_bytes=cost.weight_bytes)
    return footprint


def _with_embedding(footprint: Footprint, embedding: Tensor | None) -> Footprint:
    if embedding and embedding.location:
        return replace(footprint, mapped_bytes=embedding.nbytes)
    return replace(footprint, stored_bytes=embedding.nbytes if embedding else 0)


def head_footprint(model: Target, target: Target, modules: int) -> Footprint:
    """An MTP head's. Its experts and its output layers can be read as they are needed."""
    cost = mtp_cost(model).model
    assert cost
    matrix = _loading_bytes(cost.dense / 3, is_quantized=bool(model.quantization))
    footprint = Footprint(
        held=modules * cost.dense,
        optional=modules * (cost.experts + cost.head),
        loading_bytes=max(matrix, head_reading_bytes(target)),
        cached=modules * _cached(cost),
        per_token=_activations(cost),
        vocabulary=model.vocab_size,
        needs_transformers=True,
    )
    return _with_embedding(footprint, target.vocab_weight("embedding"))


def assistant_footprint(model: Target, target: Target) -> Footprint:
    """All of it stays."""
    own = model_footprint(model)
    return _with_embedding(replace(own, held=own.optional, optional=0), target.vocab_weight("embedding"))


def _padded_size(shape: tuple[int, ...]) -> int:
    """oneDNN stores a matrix in whole blocks."""
    return math.prod(size + -size % block for size, block in zip(shape, (64, 16), strict=False)) * math.prod(shape[2:])


def drafter_footprint(drafter: Drafter, target: Target) -> Footprint:
    """Its last layer runs only for the tokens that draft, and so do all the layers of one that drafts a block."""
    cost = drafter_cost(drafter).model
    assert cost
    used = drafter.used_weights
    sizes = {name: _padded_size(tensor.shape) for name, tensor in used.items() if name != EMBEDDING}
    sizes.setdefault(HEAD, target.vocab_size * target.hidden_size)
    observed = 3 * max(1, drafter.method.num_aux_layers) * target.hidden_size + _RESIDUAL_COPIES * drafter.hidden_size
    runs_every_token = drafter.num_layers > 1 and not drafter.method.drafts_in_one_pass
    footprint = Footprint(
        held=sum(sizes.values()),
        loading_bytes=_loading_bytes(max(sizes.values()), is_quantized=bool(drafter.quantization)),
        cached=2 * _cached(cost),  # padded
        per_token=observed + (_activations(cost) if runs_every_token else 0),
        per_output=_activations(cost),
        block=(drafter.method.trained_k or 0) + 1 if drafter.method.drafts_in_one_pass else 0,
        vocabulary=used[HEAD].rows if HEAD in used else target.vocab_size,
    )
    return _with_embedding(footprint, used.get(EMBEDDING) or target.vocab_weight("embedding"))


def while_diagnosed(footprint: Footprint) -> Footprint:
    """Other readings of its weights are held beside its own, and blocks are drafted from every slot at once."""
    per_output = footprint.per_output * max(1, footprint.block)
    return replace(footprint, held=2 * footprint.held, per_output=per_output, block=0)
