"""Decode with and without the drafter: count the live rounds, time both, and confirm that the outputs agree."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from eaglekit.decode.counters import Answer, Rounds
from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.generate import Generator
from eaglekit.decode.live import Speculator
from eaglekit.decode.prefill import prefill
from eaglekit.decode.replay import Runs, replay
from eaglekit.decode.requests import Request
from eaglekit.decode.session import Advanced, Session, output_tokens
from eaglekit.decode.settings import needed_boundaries
from eaglekit.decode.target_model import TargetModel
from eaglekit.decode.trace import Recording
from eaglekit.findings import Code, EaglekitError
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Decoding

# How far rounding can move two logits, as a share of the largest. Rounded activations turn the last bit of a sum
# into a whole step of their grid.
_NEAR_TIE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_NEAR_TIE_ROUNDED = 1e-1


@dataclass(frozen=True, slots=True)
class Difference:
    """The first output position at which speculative and plain greedy decoding chose different tokens."""

    conversation: int
    position: int
    gap: float  # between their logits
    near_tie: bool


@dataclass(slots=True)
class Comparison:
    rounds: list[Rounds] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)  # of the plain run
    runs: Runs = field(default_factory=dict)  # from replaying those
    differences: list[Difference] = field(default_factory=list)
    identical: int = 0
    tokens: int = 0
    seconds: float = 0.0
    plain_tokens: int = 0
    plain_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


@torch.inference_mode()
def _difference(model: TargetModel, request: Request, plain: Sequence[int], live: Sequence[int]) -> Difference:
    position = next((i for i, pair in enumerate(zip(plain, live, strict=False)) if pair[0] != pair[1]), None)
    if position is None:
        return Difference(request.conversation.index, min(len(plain), len(live)), 0.0, near_tie=False)
    start = prefill(model, [request], (), position + 1)
    states = start.states
    if position:
        cells = model.place.arange(position) + len(request.tokens)
        segments = start.caches.causal(cells[None], [len(request.tokens) + position])
        states, _ = model.forward(
            model.embed(model.place.integers(plain[:position])), cells + start.shifts, segments, ()
        )
    logits = model.logits(states[-1:])[0].float()
    gap = float(logits.max() - min(logits[plain[position]], logits[live[position]]))
    rounded = model.target.quantization and model.target.quantization.rounds_activations
    allowed = (_NEAR_TIE_ROUNDED if rounded else _NEAR_TIE[model.place.dtype]) * float(logits.abs().max())
    return Difference(request.conversation.index, position, gap, gap <= allowed)


def compare_live(
    session: Session,
    draft: DraftModel,
    conversations: Sequence[Conversation],
    decoding: Decoding,
    max_k: int,
    progress: Progress,
) -> Comparison:
    model, encoder, result = session.model, session.encoder, Comparison()
    boundaries = tuple(dict.fromkeys(needed_boundaries(draft.drafter, model.target)))
    generator, speculator = Generator(model, encoder, boundaries, max_k), Speculator(model, draft, encoder, decoding)

    def work(requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        if not all(map(model.batches, requests)):
            why = "keeps a state that cannot rewind" if not model.rewinds else "runs images only through its own cache"
            message = f"--live cannot run this {model.target.model_type} target, which {why}."
            raise EaglekitError(Code.UNSUPPORTED, message, "Leave out --live: replay needs no rewinding.")
        if not result.rounds:  # the first pass loads kernels and weights, which neither side should pay for
            with torch.inference_mode():
                prefill(model, requests[:1], (), 1)
            model.place.wait()
        began = time.perf_counter()
        recordings = generator.generate(requests, lambda done: advanced(done / 3))
        between = time.perf_counter()
        speculated = speculator.run(requests, lambda done: advanced((len(requests) + 2 * done) / 3))
        ended = time.perf_counter()
        runs = replay(draft, recordings, boundaries, encoder.settings, decoding, max_k)
        plain = list(map(output_tokens, recordings))
        unlike = [row for row, live in enumerate(speculated) if live.tokens != plain[row]]
        if encoder.settings.greedy:
            result.differences += [_difference(model, requests[r], plain[r], speculated[r].tokens) for r in unlike]
        result.runs |= runs
        result.answers += [recording.answer for recording in recordings]
        result.rounds += [
            Rounds(encoder.answer(r, s.tokens), s.accepted) for r, s in zip(requests, speculated, strict=True)
        ]
        result.identical += len(requests) - len(unlike)
        result.tokens += sum(len(live.tokens) for live in speculated)
        result.plain_tokens += sum(len(tokens) + max_k - 1 for tokens in plain)
        result.seconds += ended - between
        result.plain_seconds += between - began
        return recordings

    session.run(
        conversations, work, room=speculator.room, boundaries=len(boundaries), label="Decoding", progress=progress
    )
    return replace(result, draft_seconds=speculator.draft_seconds, verify_seconds=speculator.verify_seconds)
