"""The sentences and tables of the speed-up."""

from collections.abc import Iterator, Sequence

from eaglekit.measure.estimate import AtLoad, Estimate
from eaglekit.measure.metrics import Acceptance
from eaglekit.report.formats.blocks import Block, Line, Table, number
from eaglekit.report.record import Report

_BASIS = {
    "stated": "That is modelled from the cost of drafting that was given.",
    "measured": "That was measured here, with the reference decoder.",
}
_BRIEF_LOADS = (1, 4, 16, 64)


def hardware(estimate: Estimate) -> str:
    return f"{estimate.tensor_parallel} x {estimate.gpu}"


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count} requests"


def _modelled_verdict(acceptance: Acceptance, speedup: float) -> str:
    by_k = {chain.k: chain.speedup or 0 for chain in acceptance.by_k}
    if acceptance.speedup_source == "measured" and by_k:
        worth = "Worth serving" if speedup > 1 else "Not worth serving"
        return f"{worth} at k={acceptance.k}: {speedup:.2f} times the speed without it."
    if best_k := acceptance.best_k:
        return f"Worth serving, best at k={best_k}: about {by_k[best_k]:.2f} times the speed without it."
    if speedup > 1:
        return f"Worth serving: about {speedup:.2f} times the speed without it."
    return f"Not worth serving: at best {max([speedup, *by_k.values()]):.2f} times the speed without it."


def _more_to_try(acceptance: Acceptance) -> str:
    best = max(acceptance.by_k, key=lambda chain: chain.speedup or 0, default=None)
    if not best or (best.speedup or 0) <= 1:
        return ""
    if acceptance.speedup_source == "measured" and (best.speedup or 0) > 1.02 * (acceptance.speedup or 0):
        return f" By a model of that, k={best.k} may give {best.speedup:.2f}."
    return " A larger --max-k may find better." if best.k == len(acceptance.by_k) > 1 else ""


def _estimated_verdict(estimate: Estimate, *, has_choice: bool) -> str:
    load = f"{_requests(estimate.concurrency)} on {hardware(estimate)}"
    figure = f"an estimated {estimate.speedup:.2f} times the speed ({estimate.low:.2f} to {estimate.high:.2f})"
    if not estimate.paying:
        return f"Not worth serving at any load: {figure}, for {load}."
    if estimate.stops_paying_at:
        limit = f"It stops paying at {_requests(estimate.stops_paying_at)}."
    else:
        limit = f"It still pays at {_requests(estimate.by_load[-1].concurrency)}."
    if not estimate.best_k:
        return f"Not worth serving for {load}: {figure}. {limit}"
    return f"Worth serving{f', best at k={estimate.best_k}' * has_choice}: {figure}, for {load}. {limit}"


def speed_lines(report: Report) -> Iterator[Line]:
    acceptance, estimate = report.acceptance, report.estimate
    is_estimated = not acceptance or acceptance.speedup_source not in _BASIS
    if estimate and not estimate.no_claim:
        verdict = _estimated_verdict(estimate, has_choice=bool(acceptance and acceptance.by_k))
        yield Line(verdict + (_more_to_try(acceptance) if acceptance and is_estimated else ""), not acceptance)
    elif estimate and not acceptance:
        yield Line(f"No speed-up is estimated for this target: {estimate.no_claim}.", strong=True)
    elif estimate and is_estimated:
        yield Line("No speed-up is estimated for a target of this size.")
    if acceptance and acceptance.speedup is not None and not is_estimated:
        basis = _BASIS[str(acceptance.speedup_source)]
        yield Line(f"{_modelled_verdict(acceptance, acceptance.speedup)} {basis}{_more_to_try(acceptance)}")


def lookup_line(report: Report) -> Iterator[Line]:
    if (lookup := report.ngram) and lookup.is_faster:
        yield Line(f"n-gram lookup would be faster: {lookup.tokens_per_pass:.2f} tokens a pass, with no drafter.")


def _best_k(load: AtLoad) -> str:
    return str(load.best_k or "off")


def load_overview(estimate: Estimate) -> Table:
    """A few loads, side by side."""
    wanted = (*_BRIEF_LOADS, estimate.concurrency, estimate.by_load[-1].concurrency)
    loads: Sequence[AtLoad] = [load for load in estimate.by_load if load.concurrency in wanted]
    rows = [("Speed-up", *(f"{load.low:.1f}-{load.high:.1f}" for load in loads)), ("Best k", *map(_best_k, loads))]
    return Table(("Requests", *(str(load.concurrency) for load in loads)), rows)


def assumptions_line(estimate: Estimate) -> Line:
    return Line(
        f"Assumed: {hardware(estimate)}, with {estimate.prompt_tokens:.0f} tokens in a prompt and "
        f"{estimate.answer_tokens:.0f} in an answer. Its KV cache holds {_requests(estimate.most_requests or 1)}."
    )


def load_details(estimate: Estimate) -> Iterator[Block]:
    if estimate.no_claim:
        yield Line(f"There is no estimate for the target: {estimate.no_claim}.")
        return
    yield assumptions_line(estimate)
    rows = [
        (str(load.concurrency), f"{load.speedup:.2f}", f"{load.low:.2f} to {load.high:.2f}", _best_k(load))
        for load in estimate.by_load
    ]
    yield Table(("Requests at once", "Estimated speed-up", "Range", "Best k"), rows)


def chain_table(acceptance: Acceptance) -> Iterator[Table]:
    title = "Estimated speed-up" if acceptance.speedup_source == "estimated" else "Modelled speed-up"
    rows = []
    for chain in acceptance.by_k:
        row = {"k": str(chain.k), "Acceptance length": number(chain.acceptance_length)}
        if acceptance.passes != acceptance.drafts:
            row["Tokens a pass"] = number(chain.tokens_per_pass)
        if acceptance.speedup_source:
            was_timed = acceptance.speedup_source == "measured" and chain.k == acceptance.k
            row[title] = number(chain.speedup, ".2f") + (" (measured)" if was_timed else "")
        rows.append(row)
    if len(rows) > 1:
        yield Table(list(rows[0]), [list(row.values()) for row in rows])
