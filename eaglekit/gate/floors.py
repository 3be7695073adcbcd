"""Fixed floors on a measurement."""

from collections.abc import Iterator

from eaglekit.findings import Code, Finding, listing
from eaglekit.measure.counters import Acceptance, category_key
from eaglekit.recipe.options import Gates

HARDLY_ACCEPTED = 1.05


def _below(what: str, found: float | None, floor: float, why_not: str = "") -> Iterator[Finding]:
    if found is None:
        yield Finding(Code.UNDECIDED, f"{what} has a floor, but was not measured{why_not}.")
    elif found < floor:
        message = f"{what} is {found:.4f}, under the floor of {floor:g}."
        yield Finding(Code.BELOW_FLOOR, message, expected=f"at least {floor:g}", found=f"{found:.4f}")


def check_floors(acceptance: Acceptance | None, gates: Gates) -> Iterator[Finding]:
    if acceptance is None:
        yield Finding(Code.UNDECIDED, "Nothing was measured: every answer ended at its first token, before any round.")
        return
    length = acceptance.acceptance_length
    if length < HARDLY_ACCEPTED:
        message = f"The drafter is hardly ever accepted: acceptance length is {length:.3f}."
        yield Finding(Code.NOT_ACCEPTED, message, expected=f"at least {HARDLY_ACCEPTED}", found=f"{length:.3f}")
    if gates.min_acceptance_length is not None:
        yield from _below("Acceptance length", length, gates.min_acceptance_length)
    for position, floor in enumerate(gates.min_position_rates):
        rate = acceptance.position_rates[position] if position < acceptance.k else None
        yield from _below(f"The rate at position {position + 1}", rate, floor, f": k is {acceptance.k}")
    known = f": the categories are {listing(acceptance.by_category, 20)}"
    by_key = {category_key(name): counts for name, counts in acceptance.by_category.items()}
    for category, floor in gates.min_category_lengths.items():
        counts = by_key.get(category_key(category))
        found = counts.acceptance_length if counts else None
        yield from _below(f"Acceptance length in {category}", found, floor, known)
