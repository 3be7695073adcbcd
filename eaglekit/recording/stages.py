"""A run that may stop by itself takes its prompts in stages, and is asked after each whether it has enough."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from eaglekit.prompts.draw import rank
from eaglekit.recording.workers import Workers
from eaglekit.trace.records import Trace

IsEnough = Callable[[Trace, int, Workers], bool]  # a worker's share of all stages so far, and the count of prompts

DRAWN = "drawn"  # in a trace's details: the number of prompts that its own were drawn from
FIRST_STAGE = 20


def stage_ends(available: int) -> Iterator[int]:
    """Each stage adds half of what came before. A small rest joins the last one."""
    end = FIRST_STAGE
    while end + (more := max(FIRST_STAGE, end // 2)) // 2 <= available:
        yield end
        end += more
    yield available


def drawn_share(share: Trace, seed: int, is_enough: IsEnough, workers: Workers) -> Trace:
    """Of a trace that holds all the prompts. They keep their numbers."""
    order = sorted(range(len(share.identity.prompts)), key=partial(rank, seed))
    for end in stage_ends(len(order)):
        chosen = set(order[:end])
        drawn = replace(
            share,
            recordings=tuple(each for each in share.recordings if each.answer.conversation in chosen),
            skipped=tuple(key for key in share.skipped if key[0] in chosen),
        )
        if is_enough(drawn, end, workers):
            break
    return drawn
