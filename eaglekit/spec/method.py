"""What a kind of drafter must say about itself. Each kind is a subclass in `methods/`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from eaglekit.files.dtypes import Array
from eaglekit.files.fields import Fields
from eaglekit.files.tensors import Tensor, map_blocks
from eaglekit.files.text import Json
from eaglekit.spec.attention import AttentionPattern, read_windows
from eaglekit.spec.stored import Stored
from eaglekit.spec.target import Target
from eaglekit.spec.weights import Weight

if TYPE_CHECKING:
    from eaglekit.spec.drafter import Drafter

FINAL = -1  # stands among boundaries for the target's last state, after its final norm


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
    own_head_field: str = ""  # must be true, or a reader drops the drafter's head
    nested_taps: tuple[int, ...] = ()  # the ids for `eagle_config`, if not those of the layers whose outputs are tapped


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """The fields are its options, listed here and nowhere else. Its flags reach reports, converted configs and the
    comparison with each engine by themselves. A flag named `*_bias` is a bias."""

    name: ClassVar[str]
    kind: ClassVar[str]  # what reports and engines' launch options call it; variants of one method share it
    title: ClassVar[str]
    default_taps_rule: ClassVar[str] = "(2, N//2, N-3)"
    one_replay_gives_every_k: ClassVar[bool] = True  # false if a draft depends on how many follow it
    drafts_blocks: ClassVar[bool] = False  # all of a round's tokens in one pass
    has_latents: ClassVar[bool] = False  # its attention is DeepSeek's
    keeps_head: ClassVar[bool] = True  # engines use a head of its own
    has_draft_vocabulary: ClassVar[bool] = True  # and that head may cover only some tokens
    states_qkv_bias: ClassVar[bool] = False  # its config has a field for biases on q, k and v without one on o
    interleaves_rotation: ClassVar[bool] = False  # its files pair neighbouring rows of q and k, not the two halves
    takes_image_embeddings: ClassVar[bool] = False  # the target's, at an image's positions

    tap_count: int = 0  # 0 reads the target's final state
    taps: tuple[int, ...] = ()  # ascending boundaries; empty until a target settles the default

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
        """All but the tables, and each layer's attention and MLP with the norm between them."""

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
    def boundaries(self) -> tuple[int, ...]:
        """The target's states that it reads."""
        return self.taps if self.tap_count else (FINAL,)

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

    def default_taps(self, target: Target) -> tuple[int, ...]:
        return target.default_taps

    @property
    def fc_inputs(self) -> int:
        """How many vectors fc takes, side by side."""
        return self.tap_count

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
