"""Which earlier tokens a layer attends to, in a drafter or a target."""

from dataclasses import dataclass

from eaglekit.files.fields import Fields


@dataclass(frozen=True, slots=True)
class AttentionPattern:
    """By default, all of them. Every field but `window` is Llama 4's."""

    window: int | None = None
    chunk: int | None = None
    rotates: bool = True
    unit_qk: bool = False  # a weightless norm on queries and keys
    temperature: tuple[float, float] | None = None  # the period and rate at which queries grow with position


def full_attention(num_layers: int) -> tuple[AttentionPattern, ...]:
    return (AttentionPattern(),) * num_layers


def read_windows(config: Fields, num_layers: int) -> tuple[AttentionPattern, ...]:
    window = config.integer("sliding_window")
    patterns = list(full_attention(num_layers))
    for layer, kind in enumerate(config.texts("layer_types")[:num_layers]):
        if kind == "sliding_attention" and window and window > 0:
            patterns[layer] = AttentionPattern(window)
    return tuple(patterns)
