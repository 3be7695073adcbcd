"""Per-step heads on an engine that computes only the newest slots in each round, and keeps the others as they were.

A kept slot may hold a draft that was rejected, or what a later step wrote when k exceeds the number of modules.
"""

import torch


class StaleCache:
    """It holds each module's input to its layer, which settles the keys and values."""

    def __init__(self, rewinds):
        """vLLM rewinds over the slots that held rejected drafts, and SGLang does not."""
        self.rewinds, self.inputs, self.kept = rewinds, {}, 0

    def written(self, module, fresh):
        before = self.inputs.get(module, fresh)
        self.inputs[module] = torch.cat([before[:, : self.kept], fresh[:, self.kept :]], 1)
        return self.inputs[module]

    def finish_round(self, slots, rejected):
        self.kept = max(0, slots - self.rewinds * max(0, rejected - 1))
