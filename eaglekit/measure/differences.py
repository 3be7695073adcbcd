"""Where speculative and plain greedy decoding part, and whether rounding explains it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.findings import Code, Finding, listing
from eaglekit.models.inference import inference
from eaglekit.runner.prefill import prefill
from eaglekit.runner.requests import Request
from eaglekit.runner.target_model import TargetModel

# How far rounding can move two logits, as a share of the largest. Rounded activations turn the last bit of a sum
# into a whole step of their grid.
_NEAR_TIE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_NEAR_TIE_ROUNDED = 1e-1


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """The first output position at which the two chose different tokens."""

    conversation: int
    position: int
    gap: float  # between their logits
    near_tie: bool

    def __str__(self) -> str:
        return f"prompt {self.conversation + 1} at token {self.position + 1} (gap {self.gap:.2g})"


def _logits_after(model: TargetModel, request: Request, output: Sequence[int]) -> Tensor:
    start = prefill(model, [request], boundaries=(), room=len(output) + 1)
    states = start.states
    if output:
        cells = model.placement.arange(len(output)) + len(request.tokens)
        segments = start.caches.causal(cells[None], [len(request.tokens) + len(output)])
        tokens = model.placement.integers(output)
        states, _ = model.forward(tokens, cells + start.shifts, segments=segments, boundaries=())
    return model.logits(states[-1:])[0].float()


def _tolerance(model: TargetModel) -> float:
    quantization = model.target.quantization
    if quantization and quantization.rounds_activations:
        return _NEAR_TIE_ROUNDED
    return _NEAR_TIE[model.placement.dtype]


@inference()
def first_difference(model: TargetModel, request: Request, *, plain: Sequence[int], live: Sequence[int]) -> Difference:
    conversation = request.conversation.index
    shared_length = min(len(plain), len(live))
    position = next((index for index in range(shared_length) if plain[index] != live[index]), None)
    if position is None:  # one ended early
        return Difference(conversation=conversation, position=shared_length, gap=0.0, near_tie=False)
    logits = _logits_after(model, request, plain[:position])
    gap = float(logits.max() - min(logits[plain[position]], logits[live[position]]))
    near_tie = gap <= _tolerance(model) * float(logits.abs().max())
    return Difference(conversation=conversation, position=position, gap=gap, near_tie=near_tie)


def difference_findings(differences: Sequence[Difference]) -> list[Finding]:
    findings = []
    if real := listing(difference for difference in differences if not difference.near_tie):
        message = f"Speculative and plain decoding part beyond a near-tie in the logits: {real}."
        findings.append(Finding(Code.OUTPUT_DIFFERS, message))
    if ties := listing(difference for difference in differences if difference.near_tie):
        message = f"Speculative and plain decoding part at a near-tie in the logits, which rounding decides: {ties}."
        findings.append(Finding(Code.OUTPUT_DIFFERS, message, "warning"))
    return findings
