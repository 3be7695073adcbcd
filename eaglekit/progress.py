"""How long work tells its caller where it stands."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]  # a label, the work done and the total
Advanced = Callable[[float], None]  # hears how many requests' worth of work is done


def silent(_label: str, _done: float, _total: float) -> None:
    """The default progress callback."""
