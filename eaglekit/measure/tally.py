"""What replays and live runs counted, and the rounds that follow from it at any k. It needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Finding
from eaglekit.io.text import digest
from eaglekit.measure.estimate import Estimate
from eaglekit.measure.metrics import Acceptance, Rounds, chain_length, summarise
from eaglekit.trace.identity import Identity
from eaglekit.trace.records import Answer, Recording, RequestKey

Runs = dict[RequestKey, list[int]]  # for each slot where a round can start, how many drafts from it would be accepted
StopReason = Literal["decided", "precise", "repeats", "exhausted"]
Tokens = tuple[Sequence[int], Sequence[int]]  # of a prompt, and of its answer


def request_digests(recordings: Iterable[Recording], identity: Identity) -> dict[RequestKey, str]:
    """None for an answer that is sampled here. A logged answer, or one about an image, is not settled by the prompt's
    tokens and settings, so it counts too."""
    digests, is_logged = {}, identity.settings.is_logged
    for recording in recordings:
        answer = recording.answer
        if is_logged or identity.sampling_of(answer.conversation).greedy:
            output = recording.output_ids() if is_logged or answer.images else None
            digests[answer.key] = digest([recording.prompt_ids(), output, identity.requests.get(answer.conversation)])
    return digests


def repeated_conversations(digests: Mapping[RequestKey, str]) -> dict[int, int]:
    """For each conversation whose every turn equals an earlier one's, that earlier one."""
    turns = defaultdict(list)
    for (conversation, _), each in sorted(digests.items()):
        turns[conversation].append(each)
    firsts: dict[tuple[str, ...], int] = {}
    found = {conversation: firsts.setdefault(tuple(its), conversation) for conversation, its in turns.items()}
    return {conversation: first for conversation, first in found.items() if first != conversation}


def walk(runs: Sequence[int], k: int) -> tuple[int, ...]:
    """From each slot's run of correct drafts, what a chain of k accepts in each round."""
    accepted = []
    slot = 0
    while slot < len(runs):
        accepted.append(min(runs[slot], k))
        slot += accepted[-1] + 1
    return tuple(accepted)


@dataclass(slots=True)
class Tally:
    answers: list[Answer] = field(default_factory=list)  # those that were replayed
    runs: dict[int, Runs] = field(default_factory=dict)  # by the depth of the replay
    offers: dict[int, Runs] = field(default_factory=dict)  # the same for the drafts that are checked, if not all are
    skips_empty: bool = False  # see `Rounds`
    live_rounds: list[Rounds] = field(default_factory=list)
    digests: dict[RequestKey, str] = field(default_factory=dict)  # equal for requests that are one sample
    tokens: dict[RequestKey, Tokens] = field(default_factory=dict)  # of the first few, for --samples

    def add(self, other: "Tally") -> None:
        self.answers += other.answers
        self.live_rounds += other.live_rounds
        self.digests |= other.digests
        self.tokens |= other.tokens
        for depth, runs in other.runs.items():
            self.runs.setdefault(depth, {}).update(runs)
        for depth, offers in other.offers.items():
            self.offers.setdefault(depth, {}).update(offers)
        self.skips_empty |= other.skips_empty

    def _walked(self, answer: Answer, k: int, repeats: int | None) -> Rounds:
        """From the replay at k, or else from a deeper one."""
        depth = min(depth for depth in self.runs if depth >= k)
        accepted, offers = walk(self.runs[depth][answer.key], k), self.offers.get(depth, {}).get(answer.key)
        if not offers:
            return Rounds(answer, accepted, repeats)
        slots = accumulate((count + 1 for count in accepted[:-1]), initial=0)
        return Rounds(answer, accepted, repeats, tuple(min(offers[slot], k) for slot in slots), self.skips_empty)

    def replayed_rounds(self, k: int) -> list[Rounds]:
        answers = sorted(self.answers, key=lambda answer: answer.key)
        repeats = repeated_conversations(self.digests)
        return [self._walked(each, k, repeats.get(each.conversation)) for each in answers]

    def rounds(self, k: int) -> list[Rounds]:
        """The live ones, if there are any."""
        if not self.live_rounds:
            return self.replayed_rounds(k)
        repeats = repeated_conversations(self.digests)
        ordered = sorted(self.live_rounds, key=lambda request: request.answer.key)
        return [replace(each, repeats=repeats.get(each.answer.conversation)) for each in ordered]

    def acceptance(self, deployment: Deployment) -> Acceptance | None:
        """At the chosen k or tree, with every chain that was replayed beside it."""
        rounds = self.rounds(deployment.k)
        if deployment.tree:
            return summarise(rounds, deployment.k, drafts_per_round=deployment.tree.tokens - 1)
        acceptance = summarise(rounds, deployment.k)
        if not acceptance or all(answer.output_tokens == 1 for answer in self.answers):
            return acceptance
        chains = tuple(chain_length(self.replayed_rounds(k), k) for k in range(1, max(self.runs) + 1))
        return replace(acceptance, by_k=chains)


def combined(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


@dataclass(frozen=True, slots=True)
class LiveSummary:
    """Seconds are those of generation, prefill included and loading not."""

    seconds: float
    tokens_per_second: float | None  # None where the target reads each request again in every round
    plain_tokens_per_second: float
    speedup: float | None
    identical_share: float
    near_ties: int
    differences: int
    replayed_acceptance_length: float | None
    batch_size: int  # the most requests that ran at once


@dataclass(frozen=True, slots=True)
class Stopping:
    """A run that could stop by itself used `prompts` of those `available`, in the order that `seed` gives."""

    prompts: int
    available: int
    seed: int
    reason: StopReason


@dataclass(frozen=True, slots=True)
class LookupComparison:
    """n-gram lookup on the same answers, at the same k. Its `relative_speed` is the drafter's times this, by the model
    of the speed-up, with each at its best k."""

    tokens_per_pass: float
    relative_speed: float
    is_faster: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    tally: Tally
    acceptance: Acceptance | None = None  # None if no round took place
    skipped: int = 0  # requests that were too long
    findings: tuple[Finding, ...] = ()
    live: LiveSummary | None = None
    drafting_cost: float | None = None  # of a whole round, as timed against its verification
    estimate: Estimate | None = None
    merit: float = 0.0  # the modelled speed-up at the best k. It ranks drafters, also where it is no claim
    lookup: "Measurement | None" = None  # of n-gram lookup, on the same answers
