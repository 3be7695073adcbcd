"""Weights, config or engine? Set a server's acceptance beside the reference's, and say which is to blame."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Literal

from eaglekit.drafters.layouts.read import Trained
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.compare import read_as
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, Finding, errors, failures
from eaglekit.measure.gates.floors import HARDLY_ACCEPTED
from eaglekit.measure.metrics import Acceptance, length_of, summarise
from eaglekit.measure.tally import Tally
from eaglekit.options import require
from eaglekit.progress import Progress

if TYPE_CHECKING:
    from eaglekit.recording.server.client import Server
    from eaglekit.recording.server.connection import ServerCounts
    from eaglekit.trace.records import Trace

_EXACT = 0.005  # what near-ties can explain when the answers are the same
_WIDER = 1.5  # from a 95% interval to about 99.7%, so that a sound server is seldom blamed
_LEAST_AGREEMENT = 0.9  # half precision decides some near-ties the other way
_LEAST_AGREEMENT_IF_RENAMED = 0.97
_CAUSES = {
    "config": "The config is at fault: this engine misreads these files.",
    "engine": "The engine is at fault: the weights are sound, and it should read the files correctly.",
    None: "Whether the config or the engine is at fault is unknown.",
}

Blame = Literal["weights", "config", "engine"]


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
    blame: Blame | None


def _agreement(answers: Sequence[tuple[Sequence[int], Sequence[int]]]) -> float:
    """Of the tokens that both chose after the same text, the share that are equal."""
    equal = parted = 0
    for own, other in answers:
        equal += sum(1 for _ in takewhile(bool, map(operator.eq, own, other)))
        parted += list(own) != list(other)
    return equal / (equal + parted)


def _other_model(served: "ServerCounts", trace: "Trace") -> Finding | None:
    """Greedy answers tell a different model. One that is nearly the same is told only by its name."""
    from eaglekit.recording.server.connection import names_target

    is_named = bool(served.model and names_target(served.model, trace.target))
    name = f"it runs {served.model}" if served.model else "it does not say what it runs"
    greedy = [
        (recording.output_ids(), theirs)
        for recording, theirs in zip(trace.recordings, served.outputs, strict=True)
        if trace.identity.sampling_of(recording.answer.conversation).greedy
    ]
    if not greedy:
        why = None if is_named else f"{name}, and sampled answers cannot be compared"
    else:
        share = _agreement(greedy)
        is_same = share >= (_LEAST_AGREEMENT if is_named else _LEAST_AGREEMENT_IF_RENAMED)
        why = None if is_same else f"{name}, and only {share:.1%} of its tokens are the target's"
    if why is None:
        return None
    return Finding(Code.SERVER_UNCONFIRMED, f"The server seems to run another model than {trace.target.name}: {why}.")


def _obstacle(served: "ServerCounts", reference: Acceptance | None) -> Finding | None:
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


def _differs(length: float, reference: Acceptance, identical_share: float) -> bool:
    ours, (low, high) = reference.acceptance_length, reference.interval
    # Answers that differ are a second sample, with a sampling error of their own.
    noise = max(ours - low, high - ours) * _WIDER * math.sqrt(2 * (1 - identical_share))
    has_collapsed = length < HARDLY_ACCEPTED <= low - _EXACT and ours - length > 0.05
    return has_collapsed or abs(length - ours) > _EXACT * ours + noise


def _disagreement(length: float, ours: float, blame: Blame | None) -> Finding:
    message = f"The server's acceptance length is {length:.3f}, the reference's {ours:.3f}. {_CAUSES[blame]}"
    fix = "Convert the drafter for this engine." if blame == "config" else ""
    return Finding(Code.SERVER_DIFFERS, message, expected=f"{ours:.3f}", found=f"{length:.3f}", fix=fix)


def _blame(misread: Sequence[Finding], otherwise: Blame) -> Blame | None:
    if failures(misread):
        return "config"
    return None if misread else otherwise


def _reference(tally: Tally, k: int, deployment: Deployment) -> Acceptance | None:
    """At the server's k, if that was replayed."""
    was_replayed = k == deployment.k or (not deployment.tree and 0 < k <= max(tally.runs))
    return summarise(tally.rounds(k), k) if was_replayed else None


def misreadings(server: "Server", trained: Trained, deployment: Deployment) -> list[Finding]:
    """The errors that `check` finds in the drafter's files, for the server's release."""
    selection = select_releases([server.release])
    readings = selection.counted(
        read_as(release, trained.checkpoint, trained.drafter, deployment) for release in selection.releases
    )
    return errors(finding for reading in readings for finding in reading.findings)


def compare_server(
    server: "Server",
    trace: "Trace",
    tally: Tally,
    *,
    deployment: Deployment,
    misread: Sequence[Finding],
    progress: Progress,
) -> tuple[ServerComparison, list[Finding]]:
    """Send it the trace's prompts. `tally` holds our replay of that trace."""
    recordings = trace.recordings
    require(not any(each.answer.images for each in recordings), "--server sends token ids, so it takes no images.")
    asked = [(each.prompt_ids(), trace.identity.sampling_of(each.answer.conversation)) for each in recordings]
    served = server.ask(asked, progress)
    reference = _reference(tally, served.k or deployment.k, deployment)
    length = 1 + served.accepted / served.drafts if served.drafts else None
    answers = zip(recordings, served.outputs, strict=True)
    identical_share = sum(tuple(ours.output_ids()) == theirs for ours, theirs in answers) / len(recordings)

    findings = []
    blame: Blame | None = None
    if obstacle := _other_model(served, trace) or _obstacle(served, reference):
        findings = [obstacle]
    elif length and reference and _differs(length, reference, identical_share):
        blame = _blame(misread, "engine")
        findings = [_disagreement(length, reference.acceptance_length, blame), *misread]
    elif reference and reference.acceptance_length < HARDLY_ACCEPTED:
        blame = _blame(misread, "weights")

    comparison = ServerComparison(
        url=server.connection.url,
        engine=server.engine,
        version=server.version,
        k=served.k,
        drafts=served.drafts,
        accepted=served.accepted,
        acceptance_length=length,
        reference_length=length_of(reference),
        identical_share=identical_share,
        other_traffic=served.other_traffic,
        blame=blame,
    )
    return comparison, findings
