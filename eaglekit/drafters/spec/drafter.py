"""The canonical drafter: a method and its layers, apart from how any trainer or engine spells them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from eaglekit.drafters.spec.stored import Stored
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, MASK_EMBEDDING, TOKEN_MAP, Role, Weight, norm
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import Quantization
from eaglekit.io.tensors import FLOATS, Array, Tensor, extended, map_blocks, take_rows, with_row, with_rows
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern, read_windows

if TYPE_CHECKING:
    from eaglekit.drafters.spec.layer import GroupedQueryAttention, Mlp

FINAL = -1  # stands among layer ids for the target's last state, after its final norm


def stream_ids(target: Target) -> tuple[int, ...]:
    """The ids that stand for a target's several residual streams after its last layer. Most targets have none."""
    count = target.text.size("hc_mult", limits.LAYERS) if target.model_type == "deepseek_v4" else None
    return tuple(range(FINAL - 1, FINAL - 1 - (count or 0), -1))


_PARTS = ("method", "attention", "mlp")


@dataclass(frozen=True, slots=True)
class Sizes:
    hidden_size: int
    target_hidden_size: int
    num_layers: int
    vocab_size: int = 1
    draft_vocab_size: int = 1


@dataclass(frozen=True, slots=True)
class Spelling:
    """How a drafter is to be written, where its readers disagree."""

    layout: str | None  # a trainer's, or None for the flat one that engines load
    architectures: tuple[str, ...]
    target_name: str = ""  # for a layout that states it
    later_norms: frozenset[str] = frozenset({"input_layernorm"})  # names for the input norm after the first layer
    states_input_ids: bool = False  # a reader would take a block drafter's usual ids for those of inputs
    own_head_field: str = ""  # must be true, or a reader drops the drafter's head
    nested_ids: tuple[int, ...] = ()  # the ids for `eagle_config`, if not those of the layers whose outputs are read


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """The fields are its options, listed here and nowhere else. Its flags reach reports, converted configs and the
    comparison with each engine by themselves. A flag named `*_bias` is a bias."""

    name: ClassVar[str]
    kind: ClassVar[str]  # what reports and engines' launch options call it; variants of one method share it
    title: ClassVar[str]
    default_aux_rule: ClassVar[str] = "(2, N//2, N-3)"
    one_replay_gives_every_k: ClassVar[bool] = True  # false if a draft depends on how many follow it
    drafts_in_one_pass: ClassVar[bool] = False  # all of a round's tokens
    has_latents: ClassVar[bool] = False  # its attention is DeepSeek's
    keeps_head: ClassVar[bool] = True  # engines use a head of its own
    has_draft_vocabulary: ClassVar[bool] = True  # and that head may cover only some tokens
    states_qkv_bias: ClassVar[bool] = False  # its config has a field for biases on q, k and v without one on o
    interleaves_rotation: ClassVar[bool] = False  # its files pair neighbouring rows of q and k, not the two halves
    takes_image_embeddings: ClassVar[bool] = False  # the target's, at an image's positions

    num_aux_layers: int = 0  # 0 reads the target's final state
    aux_layers: tuple[int, ...] = ()  # ascending; empty until a target settles the default

    @classmethod
    @abstractmethod
    def fits(cls, stored: Stored) -> bool:
        """Whether the files hold this method."""

    @classmethod
    @abstractmethod
    def read(cls, stored: Stored) -> Self:
        """Its options, as trained."""

    @abstractmethod
    def weights(self, sizes: Sizes) -> list[Weight]:
        """All but the embedding, the LM head, and each layer's attention and MLP with the norm between them."""

    @abstractmethod
    def architecture(self, drafter: "Drafter") -> str:
        """The class name that `convert` writes, unless an engine registers it under another."""

    @abstractmethod
    def config_fields(self, drafter: "Drafter", spelling: Spelling) -> Json:
        """What a converted config states beside the layers."""

    def layer_fields(self, drafter: "Drafter") -> Json:
        """What it adds to the layers' own fields."""
        return {}

    @property
    def speculators_type(self) -> str:
        return self.kind

    @classmethod
    def read_target_hidden_size(cls, stored: Stored) -> int:
        return stored.hidden_size

    @classmethod
    def read_patterns(cls, config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
        return read_windows(config, num_layers)

    @classmethod
    def aliases(cls) -> dict[str, str]:
        """The canonical name for each name that a trainer gives one of its weights."""
        every_flag = {each.name: True for each in fields(cls) if isinstance(each.default, bool)}
        weights = cls(**every_flag).weights(Sizes(1, 1, 1))  # type: ignore[arg-type]
        return {alias: weight.name for weight in weights for alias in weight.aliases}

    @property
    def layer_ids(self) -> tuple[int, ...]:
        """The target's states that it reads."""
        return self.aux_layers if self.num_aux_layers else (FINAL,)

    @property
    def flags(self) -> dict[str, bool]:
        """Without the biases, which are judged by their tensors."""
        names = [each.name for each in fields(self) if isinstance(each.default, bool)]
        return {name: getattr(self, name) for name in names if not name.endswith("_bias")}

    @property
    def settings(self) -> dict[str, object]:
        """Beside the flags, what an engine must read alike. Under the names that reports use."""
        return {}

    @property
    def trained_k(self) -> int | None:
        """The drafts in a round that it was trained for, if it was for one count."""
        return None

    def default_aux_layers(self, target: Target) -> tuple[int, ...]:
        return target.default_aux_layers

    @property
    def fc_inputs(self) -> int:
        """How many vectors fc takes, side by side."""
        return self.num_aux_layers

    def attention_inputs(self, layer: int, hidden_size: int) -> int:
        return hidden_size

    def with_fc_order(self, weights: Mapping[str, Tensor], order: tuple[int, ...], size: int) -> dict[str, Tensor]:
        """The weights that change when fc's input i, of this size, is taken by its block of columns `order[i]`."""
        columns = fc_columns(order, size)
        fc = weights.get("fc.weight")
        if fc is None or fc.shape[1:] != columns.shape:
            return {}
        return {"fc.weight": map_blocks(fc, lambda rows: rows[:, columns])}

    def can_fold_fc_bias(self) -> bool:
        """Whether fc's output meets only linear maps before the first layer's residual."""
        return False

    def searched_flags(self) -> tuple[str, ...]:
        """The flags that no tensor shows, for `diagnose` to try both ways. The one that matters most comes first."""
        return ()

    def stored_names(self, name: str, drafter: "Drafter", spelling: Spelling) -> list[str]:
        """What a weight is called in the files that `convert` writes."""
        return [name]

    def obstacles(self, drafter: "Drafter", layout: str | None) -> dict[str, bool]:
        """For each thing that a layout's own code would not apply, whether this drafter has it."""
        return {self.title: layout is not None}


def fc_columns(order: tuple[int, ...], size: int) -> Array:
    return np.arange(len(order) * size).reshape(len(order), size)[list(order)].reshape(-1)


@dataclass(frozen=True, kw_only=True)
class Drafter:
    """`weights` uses the names of `expected`. An absent embedding or head is the target's."""

    method: Method
    attention: "GroupedQueryAttention"
    mlp: "Mlp"
    hidden_size: int
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    context_length: int
    rms_norm_eps: float
    logit_scale: float = 1.0
    quantization: Quantization | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # by the names of `values`

    @property
    def num_layers(self) -> int:
        return len(self.attention.patterns)

    @property
    def rotates_adjacent_pairs(self) -> bool:
        """Of its weights' rows as they stand. Only a block drafter's config has a field for it."""
        return self.attention.rope_interleave or self.method.flags.get("adjacent_pairs", False)

    @cached_property
    def expected(self) -> dict[str, Weight]:
        """Every weight that it may hold, by name."""
        sizes = Sizes(
            self.hidden_size, self.target_hidden_size, self.num_layers, self.vocab_size, self.draft_vocab_size
        )
        weights = self.method.weights(sizes)
        for layer in range(self.num_layers):
            inputs = self.method.attention_inputs(layer, self.hidden_size)
            in_layer = [
                norm("post_attention_layernorm", self.hidden_size),
                *self.attention.weights(inputs=inputs, hidden_size=self.hidden_size),
                *self.mlp.weights(self.hidden_size),
            ]
            weights += [weight.under(f"layers.{layer}") for weight in in_layer]
        weights += [
            Weight(EMBEDDING, (self.vocab_size, self.hidden_size), Role.PER_TOKEN, optional=True),
            Weight(HEAD, (self.draft_vocab_size, self.hidden_size), Role.PER_TOKEN, optional=True),
            Weight(TOKEN_MAP, (self.draft_vocab_size,), Role.INDEX, optional=True),
        ]
        return {weight.name: weight for weight in weights}

    @property
    def used_weights(self) -> dict[str, Tensor]:
        """Without those that change no draft."""
        idle = {name for name, weight in self.expected.items() if weight.role is Role.IDLE}
        return {name: tensor for name, tensor in self.weights.items() if name not in idle}

    def missing_weights(self) -> list[Weight]:
        return [weight for name, weight in self.expected.items() if name not in self.weights and not weight.optional]

    @property
    def options(self) -> dict[str, Any]:
        """Those of its method and its blocks."""
        parts = [getattr(self, name) for name in _PARTS]
        return {each.name: getattr(part, each.name) for part in parts for each in fields(part)}

    def with_options(self, **options: Any) -> "Drafter":
        """Each option goes to the method or block that has it, or else to the drafter itself."""
        for name in _PARTS:
            part = getattr(self, name)
            if own := {each.name: options.pop(each.name) for each in fields(part) if each.name in options}:
                options[name] = replace(part, **own)
        return replace(self, **options)

    def with_weights(self, changes: Mapping[str, Tensor]) -> "Drafter":
        return replace(self, weights={**self.weights, **changes})

    def without(self, *names: str) -> "Drafter":
        return replace(self, weights={name: tensor for name, tensor in self.weights.items() if name not in names})

    @property
    def biases(self) -> frozenset[str]:
        """The bias options that are on, such as `qkv_bias`."""
        return frozenset(name for name, value in self.options.items() if name.endswith("_bias") and value)

    def with_biases(self, biases: Collection[str]) -> "Drafter":
        return self.with_options(**{name: name in biases for name in self.options if name.endswith("_bias")})

    def values(self) -> dict[str, Any]:
        """Its sizes and flags, under the names that reports and messages use."""
        return {
            "layers": self.num_layers,
            "width": self.hidden_size,
            **self.attention.values(),
            **self.mlp.values(),
            "vocabulary": self.vocab_size,
            "draft_vocabulary": self.draft_vocab_size,
            "context": self.context_length,
            "eps": self.rms_norm_eps,
            "logit_scale": self.logit_scale,
            "target_width": self.target_hidden_size,
            "tap_count": self.method.num_aux_layers,
            **self.method.flags,
            **self.method.settings,
        }

    @property
    def dtype(self) -> str:
        """The dtype of most of its unquantized weights."""
        sizes = dict.fromkeys(FLOATS, 0)
        for name, tensor in self.weights.items():
            if tensor.dtype in FLOATS and not tensor.parts and name not in (EMBEDDING, HEAD):
                sizes[tensor.dtype] += tensor.nbytes
        return max(sizes, key=sizes.__getitem__)

    def token_ids(self) -> Array:
        """The target's id for each row of the head."""
        ids = np.arange(self.draft_vocab_size, dtype=np.int64)
        if TOKEN_MAP in self.weights:
            return ids + self.weights[TOKEN_MAP].integers()
        return ids

    def with_embedding_for(self, target: Target) -> "Drafter":
        """Tokens that were added to the target since training get the target's rows, or zeros at another width."""
        own = self.weights.get(EMBEDDING)
        if own is None or own.rows >= target.vocab_size:
            return self
        theirs = target.vocab_weight("embedding") if self.hidden_size == target.hidden_size else None
        return self.with_weights({EMBEDDING: extended(own, theirs) if theirs else with_rows(own, target.vocab_size)})

    def weights_by(self, rows: str) -> dict[str, Tensor]:
        """The method's own that have a row for each of the `tokens`, or for each of the `head`'s."""
        names = [name for name, weight in self.expected.items() if weight.rows == rows]
        return {name: self.weights[name] for name in names if name in self.weights}

    def with_own_rows_for(self, target: Target) -> "Drafter":
        """Its method's per-token weights get rows of zeros for the target's later tokens, or lose those that the target
        lacks."""
        if self.vocab_size == target.vocab_size or not self.weights_by("tokens"):
            return self
        resized = self.weights_by("tokens") | ({} if HEAD in self.weights else self.weights_by("head"))
        drafter = self.with_weights({name: with_rows(tensor, target.vocab_size) for name, tensor in resized.items()})
        head_rows = self.draft_vocab_size if HEAD in self.weights else target.vocab_size
        return replace(drafter, vocab_size=target.vocab_size, draft_vocab_size=head_rows)

    def with_mask_in_embedding(self, target: Target) -> "Drafter":
        """A separate vector for the mask token becomes that token's row of an embedding of its own."""
        if MASK_EMBEDDING not in self.weights:
            return self
        table = self.weights.get(EMBEDDING) or target.require("embedding")
        merged = with_row(table, self.options["mask_token_id"], self.weights[MASK_EMBEDDING])
        return self.without(MASK_EMBEDDING).with_weights({EMBEDDING: merged})

    @property
    def has_token_list(self) -> bool:
        """Whether it drafts with only some rows of the target's head, as FR-Spec does."""
        return TOKEN_MAP in self.weights and HEAD not in self.weights and not self.method.has_draft_vocabulary

    def with_listed_head(self, target: Target) -> "Drafter":
        """The rows of the target's head that the token map names become its own."""
        ids = self.token_ids().clip(0, self.vocab_size - 1)
        return self.with_weights({HEAD: take_rows(with_rows(target.require("head"), self.vocab_size), ids)})

    def takes_images_of(self, target: Target) -> bool:
        return self.method.takes_image_embeddings and target.multimodal

    def needed_layer_ids(self, target: Target) -> tuple[int, ...]:
        """The method's, and last layer id 0 if it takes the target's image embeddings."""
        if self.takes_images_of(target):
            return (*self.method.layer_ids, 0)
        return self.method.layer_ids
