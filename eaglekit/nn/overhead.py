"""The time of a decoding loop that an engine would not spend, which a comparison of speeds leaves out."""

import time
from dataclasses import dataclass


@dataclass(slots=True)
class Overhead:
    """A loop looks at its tokens only every few steps, so some steps run after every answer has ended. A recording also
    copies its hidden states to the host."""

    seconds: float = 0.0

    def add_since(self, began: float, share: float = 1.0) -> None:
        self.seconds += share * (time.perf_counter() - began)
