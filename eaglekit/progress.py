"""How long work tells its caller where it stands."""

import math
from collections.abc import Callable

Progress = Callable[[str, float, float], None]  # a label, the work done and the total
Advanced = Callable[[float], None]  # hears how many requests' worth of work is done


def silent(_label: str, _done: float, _total: float) -> None:
    """The default progress callback."""


def announce(progress: Progress, sentence: str) -> None:
    """What the user should know before the work. It goes as a step that is already done."""
    progress(sentence, 1, 1)


def is_announcement(label: str) -> bool:
    return label.endswith(".")


def shown_size(count: float) -> str:
    """Bytes, rounded up, in units that the options take."""
    if count <= 999e6:
        return f"{math.ceil(count / 1e6)} MB"
    return f"{math.ceil(count / 1e7) / 100:g} GB" if count < 1e10 else f"{math.ceil(count / 1e8) / 10:g} GB"
