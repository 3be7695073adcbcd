"""Which earlier tokens a layer attends to, in a drafter or a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from eaglekit.io.fields import Fields

Causality = bool | Literal["sliding"]  # within a block: in every layer, in none, or in those that have a window


@dataclass(frozen=True, slots=True)
class AttentionPattern:
    """By default, all of them. The fields from `chunk` to `temperature` are Llama 4's."""

    window: int | None = None
    chunk: int | None = None
    rotates: bool = True
    unit_qk: bool = False  # a weightless norm on queries and keys
    temperature: tuple[float, float] | None = None  # the period and rate at which queries grow with position
    counts_from: int = 1  # for the temperature; Mistral counts positions from 0
    bidirectional: bool = False  # a block's rows also see the later ones


def full_attention(num_layers: int) -> tuple[AttentionPattern, ...]:
    return (AttentionPattern(),) * num_layers


def read_windows(config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
    window = config.integer("sliding_window")
    patterns = list(full_attention(num_layers))
    for layer, kind in enumerate(config.texts("layer_types")[:num_layers]):
        if kind == "sliding_attention" and window and window > 0:
            patterns[layer] = AttentionPattern(window)
    return tuple(patterns)


def with_causality(patterns: Sequence[AttentionPattern], causal: Causality) -> tuple[AttentionPattern, ...]:
    return tuple(
        replace(pattern, bidirectional=not (pattern.window if causal == "sliding" else causal)) for pattern in patterns
    )


def causality_of(patterns: Sequence[AttentionPattern]) -> Causality:
    kinds = {pattern.bidirectional for pattern in patterns}
    return "sliding" if len(kinds) > 1 else not kinds.pop()


def shown_causality(patterns: Sequence[AttentionPattern]) -> str:
    words = {True: "causal in every layer", False: "bidirectional in every layer"}
    return words.get(causality_of(patterns), "causal only in sliding layers")  # type: ignore[arg-type]
