"""What a measurement must show: the floors, and that an engine drafts for all of its requests."""

from collections.abc import Iterator

from eaglekit.engines.reading import EngineReading
from eaglekit.findings import Code, Finding, Remedy, listing
from eaglekit.measure.estimate import Estimate
from eaglekit.measure.metrics import Acceptance, category_key
from eaglekit.measure.tally import Tally
from eaglekit.options import Gates

HARDLY_ACCEPTED = 1.05


def _below(what: str, found: float | None, floor: float, why_not: str = "") -> Iterator[Finding]:
    if found is None:
        yield Finding(Code.UNDECIDED, f"{what} has a floor, but was not measured{why_not}.")
    elif found < floor:
        message = f"{what} is {found:.4f}, under the floor of {floor:g}."
        yield Finding(Code.BELOW_FLOOR, message, expected=f"at least {floor:g}", found=f"{found:.4f}")


def check_speedup(estimate: Estimate | None, stated: float | None, gates: Gates) -> Iterator[Finding]:
    """At the best k. `stated` is the speed-up by a given cost of drafting, which takes the estimate's place."""
    if not gates.min_speedup:
        return
    if estimate and estimate.no_claim:
        message = f"The speed-up has a floor, but none is estimated for this target: {estimate.no_claim}."
        fix = "Gate on acceptance length, or give the cost of a draft step with --draft-cost."
        yield Finding(Code.UNDECIDED, message, fix=fix)
    elif estimate:
        what = f"The estimated speed-up at a concurrency of {estimate.concurrency}"
        yield from _below(what, estimate.speedup, gates.min_speedup)
    else:
        yield from _below("The speed-up", stated, gates.min_speedup)


def check_accepted(acceptance: Acceptance | None) -> Iterator[Finding]:
    if acceptance and (length := acceptance.tokens_per_pass) < HARDLY_ACCEPTED:
        message = f"The drafter is hardly ever accepted: acceptance length is {length:.3f}."
        yield Finding(Code.NOT_ACCEPTED, message, expected=f"at least {HARDLY_ACCEPTED}", found=f"{length:.3f}")


def check_floors(acceptance: Acceptance | None, gates: Gates) -> Iterator[Finding]:
    if acceptance is None:
        yield Finding(Code.UNDECIDED, "Nothing was measured: every answer ended at its first token, before any round.")
        return
    if gates.min_acceptance_length is not None:
        yield from _below("Acceptance length", acceptance.acceptance_length, gates.min_acceptance_length)
    for position, floor in enumerate(gates.min_position_rates):
        rate = acceptance.position_rates[position] if position < acceptance.k else None
        yield from _below(f"The rate at position {position + 1}", rate, floor, f": k is {acceptance.k}")
    known = f": the categories are {listing(acceptance.by_category, 20)}"
    by_key = {category_key(name): counts for name, counts in acceptance.by_category.items()}
    for category, floor in gates.min_category_lengths.items():
        counts = by_key.get(category_key(category))
        found = counts.acceptance_length if counts else None
        yield from _below(f"Acceptance length in {category}", found, floor, known)


def check_lengths(reading: EngineReading | None, tally: Tally, k: int) -> Iterator[Finding]:
    """How much an engine loses past the drafter's context depends on its batches, so no figure can be given."""
    if not reading or not reading.longest_request:
        return
    lengths = [answer.prompt_tokens + answer.output_tokens + k for answer in tally.answers]
    if count := sum(length > reading.longest_request for length in lengths):
        message = (
            f"{reading.release.name} drafts only within {reading.longest_request} tokens, which {count} of "
            f"{len(lengths)} requests exceed. The figure is that of drafting throughout, so its own is unknown."
        )
        yield Finding(
            Code.CONTEXT, message, fix="Convert it, which raises the context.", undecided=True, remedy=Remedy.CONVERT
        )
