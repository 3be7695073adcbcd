"""One run's memory: the program, the target if it is loaded, and the proposers that are measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from eaglekit.drafters.spec.footprint import Footprint
from eaglekit.nn import memory
from eaglekit.nn.device import Placement
from eaglekit.nn.memory import Need
from eaglekit.trace.records import Recording


@dataclass(slots=True)
class Budget:
    """Whoever measures names the `proposers` before the trace is opened, so that one check covers the whole run."""

    proposers: Sequence[Footprint] = ()  # one is in memory at a time
    is_beside_target: bool = False  # both work at once
    target: Need = field(default_factory=Need)  # its least
    _lengths: Sequence[int] = ()
    _answer_tokens: int = 0
    _program: Need | None = None

    def program(self, placement: Placement) -> Need:
        """As it was when the work began, so that a later stage does not count the models twice."""
        if self._program is None:
            with_transformers = self.target != Need() or any(each.needs_transformers for each in self.proposers)
            self._program = memory.program_need(placement, with_transformers=with_transformers)
        return self._program

    def expect(self, lengths: Sequence[int], answer_tokens: int) -> None:
        """The tokens of each request to come, and the most of any answer."""
        self._lengths, self._answer_tokens = lengths, answer_tokens

    def _of_proposer(self, footprint: Footprint, dtype: torch.dtype) -> Need:
        longest, outputs = max(self._lengths, default=0), footprint.outputs(self._answer_tokens)
        working = footprint.drafting_bytes(dtype.itemsize, tokens=longest, outputs=outputs)
        return Need(footprint.reading(sum(self._lengths)).least_bytes(dtype.itemsize, working), footprint.loading_bytes)

    def with_proposers(self, target: Need, dtype: torch.dtype) -> Need:
        """Which compute in `dtype`."""
        largest = Need()
        for footprint in self.proposers:
            largest |= self._of_proposer(footprint, dtype)
        return target + largest if self.is_beside_target else target | largest

    def require_for_replay(self, placement: Placement, recordings: Sequence[Recording]) -> None:
        """After a recording this cannot fail: its own check took upper bounds."""
        answers = [recording.answer for recording in recordings]
        self.expect(
            [each.prompt_tokens + each.output_tokens for each in answers],
            max((each.output_tokens for each in answers), default=0),
        )
        if placement.limits:
            memory.require_memory(placement, self.program(placement) + self.with_proposers(Need(), placement.dtype))

    def placed(self, footprint: Footprint, placement: Placement) -> Placement:
        """For loading a proposer."""
        beside = self.target if self.is_beside_target else Need()
        return memory.reserving(placement, self._of_proposer(footprint, placement.dtype) + beside)
