"""One record for each weight. It drives reading, checking, converting and loading."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
MASK_EMBEDDING = "mask_embedding"  # in place of the mask token's row of the embedding
TOKEN_MAP = "d2t"  # for each row of the head, its target id less the row's index


class Role(Enum):
    MATRIX = auto()
    BIAS = auto()
    NORM = auto()
    PER_TOKEN = auto()  # one row for each token: the embedding or the head
    INDEX = auto()  # whole numbers
    IDLE = auto()  # it is kept for the engines, but changes no draft


@dataclass(frozen=True, slots=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    role: Role
    optional: bool = False  # files may leave it out: the target supplies it, or there is no need of it
    aliases: tuple[str, ...] = ()  # what some trainers call it
    option: str | None = None  # the option that adds it to a drafter
    rows: Literal["tokens", "head"] | None = None  # it has a row for each token, or for each of the head's

    @property
    def is_switched_norm(self) -> bool:
        """Engines start such a norm as ones, so a drafter runs even when its option is on by mistake."""
        return self.role is Role.NORM and self.option is not None

    def under(self, prefix: str) -> "Weight":
        aliases = tuple(f"{prefix}.{alias}" for alias in self.aliases)
        return replace(self, name=f"{prefix}.{self.name}", aliases=aliases)


def linear(
    module: str, *, inputs: int, outputs: int, bias: str | None = None, aliases: tuple[str, ...] = ()
) -> list[Weight]:
    """A linear module's weights. `bias` names the option that gives it a bias, if that is on."""

    def named(part: str) -> tuple[str, ...]:
        return tuple(f"{alias}.{part}" for alias in aliases)

    weights = [Weight(f"{module}.weight", (outputs, inputs), Role.MATRIX, aliases=named("weight"))]
    if bias:
        weights.append(Weight(f"{module}.bias", (outputs,), Role.BIAS, aliases=named("bias"), option=bias))
    return weights


def norm(module: str, size: int, *, aliases: tuple[str, ...] = (), option: str | None = None) -> Weight:
    named = tuple(f"{alias}.weight" for alias in aliases)
    return Weight(f"{module}.weight", (size,), Role.NORM, aliases=named, option=option)
