"""Weights, config or engine? Set a server's acceptance beside the reference's, and say which is to blame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from eaglekit.decode.counters import Acceptance
from eaglekit.findings import Code, Finding, errors
from eaglekit.gate.floors import HARDLY_ACCEPTED

if TYPE_CHECKING:
    from eaglekit.server.client import Server
    from eaglekit.server.connection import Served

_EXACT = 0.005  # what near-ties can explain when the answers are the same
_WIDER = 1.5  # from a 95% interval to about 99.7%, so that a sound server is seldom blamed


@dataclass(frozen=True, slots=True)
class ServerComparison:
    url: str
    engine: str
    version: str | None
    k: int | None
    drafts: int
    accepted: int
    acceptance_length: float | None
    reference_length: float | None
    identical_share: float
    other_traffic: bool
    blame: Literal["weights", "config", "engine"] | None


def _obstacle(served: "Served", reference: Acceptance | None) -> Finding | None:
    if served.other_traffic:
        message = "The server had other traffic during the run, so its counters are not of our prompts alone."
        return Finding(Code.UNDECIDED, message, fix="Run again while the server is idle.")
    if not served.drafts:
        message = "The server counted no drafts."
        return Finding(Code.UNDECIDED, message, fix="Start it with the drafter, and with its statistics on.")
    if reference is None:
        return Finding(
            Code.UNDECIDED, f"The server drafts {served.k} deep, the reference does not.", fix="Match -k to it."
        )
    return None


def compare_server(
    server: "Server",
    served: "Served",
    reference: Acceptance | None,
    outputs: Sequence[Sequence[int]],
    static: Sequence[Finding],
) -> tuple[ServerComparison, list[Finding]]:
    """`reference` is at the server's k; `static` is what `check` finds for this engine in the drafter's files."""
    length = 1 + served.accepted / served.drafts if served.drafts else None
    same = sum(tuple(ours) == theirs for ours, theirs in zip(outputs, served.outputs, strict=True)) / len(outputs)
    obstacle = _obstacle(served, reference)
    findings = [obstacle] if obstacle else []
    blame: Literal["weights", "config", "engine"] | None = None
    if not obstacle and length and reference:
        ours = reference.acceptance_length
        # Answers that differ are a second sample, with a sampling error of their own.
        noise = max(ours - reference.interval[0], reference.interval[1] - ours) * _WIDER * math.sqrt(2 * (1 - same))
        figures = f"The server's acceptance length is {length:.3f}, the reference's {ours:.3f}."
        collapsed = length < HARDLY_ACCEPTED <= reference.interval[0] - _EXACT and ours - length > 0.05
        if abs(length - ours) > _EXACT * ours + noise or collapsed:
            blame = "config" if errors(static) else "engine"
            cause = {
                "config": "The config is at fault: this engine misreads these files.",
                "engine": "The engine is at fault: the weights are sound, and it should read the files correctly.",
            }[blame]
            fix = "Convert the drafter for this engine." if errors(static) else ""
            findings = [
                Finding(Code.SERVER_DIFFERS, f"{figures} {cause}", "error", f"{ours:.3f}", f"{length:.3f}", fix=fix)
            ]
            findings += errors(static)
        elif ours < HARDLY_ACCEPTED:
            blame = "config" if errors(static) else "weights"
    counts = (served.k, served.drafts, served.accepted, length, reference.acceptance_length if reference else None)
    return ServerComparison(
        server.connection.url, server.engine, server.version, *counts, same, served.other_traffic, blame
    ), findings
