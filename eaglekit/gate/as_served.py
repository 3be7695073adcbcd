"""What only a measurement shows: whether an engine drafts for all of these requests, and an embedding is trained."""

from collections.abc import Iterator

from eaglekit.engines.reading import EngineReading
from eaglekit.findings import Code, Finding
from eaglekit.gate.baseline import compare_paired
from eaglekit.measure.counters import Acceptance
from eaglekit.measure.tally import Tally
from eaglekit.recipe.options import Decoding

_HARMLESS_GAIN = 0.03  # as a share of the acceptance length; a larger one needs the prompts to tell


def check_lengths(reading: EngineReading | None, tally: Tally, decoding: Decoding) -> Iterator[Finding]:
    """How much an engine loses past the drafter's context depends on its batches, so no figure can be given."""
    if not reading or not reading.longest_request:
        return
    lengths = [answer.prompt_tokens + answer.output_tokens + decoding.depth for answer in tally.answers]
    if count := sum(length > reading.longest_request for length in lengths):
        message = (
            f"{reading.release.name} drafts only within {reading.longest_request} tokens, which {count} of "
            f"{len(lengths)} requests exceed. The figure is that of drafting throughout, so its own is unknown."
        )
        yield Finding(Code.CONTEXT, message, fix="Convert it, which raises the context.", undecided=True)


def check_embedding(own: Acceptance, shared: Acceptance) -> Iterator[Finding]:
    """The two were measured with the drafter's own embedding, and with the target's."""
    paired = compare_paired(own, shared)
    if paired.change <= 0:
        return
    message = (
        f"The drafter's own embedding gives an acceptance length of {own.acceptance_length:.3f}, "
        f"and the target's {shared.acceptance_length:.3f}."
    )
    fix = "Its own was never trained: pass --set embedding=target to `convert`, or put that among the overrides."
    if paired.interval and paired.interval[0] > 0:
        yield Finding(Code.OWN_EMBEDDING, message, fix=fix)
    elif not paired.interval or paired.change > _HARMLESS_GAIN:
        fix = "Use more prompts, or say which to use with --set embedding=own or =target."
        yield Finding(Code.OWN_EMBEDDING, message, fix=fix, undecided=True)
