"""A meter that replays each stage of a run as it comes, and ends the run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean

from eaglekit.drafters.alternatives import Lookup
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, EaglekitError, Finding, as_undecided, as_warning, listing
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.gates.baseline import Baseline, BaselineComparison, Outcome
from eaglekit.measure.gates.embedding import with_targets_embedding
from eaglekit.measure.meters import Measurable, ReplayMeter, expect_proposers, open_for, with_figures
from eaglekit.measure.metrics import Acceptance, distinct_units
from eaglekit.measure.stopping.decisions import Look
from eaglekit.measure.stopping.intervals import Intervals
from eaglekit.measure.tally import Measurement, Stopping, StopReason, combined
from eaglekit.progress import Progress
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.stages import stage_ends
from eaglekit.recording.workers import Workers
from eaglekit.trace.records import Trace


@dataclass(slots=True)
class _SoFar:
    """Of one proposer."""

    spec: Measurable
    deployment: Deployment
    measurement: Measurement | None = None
    error: EaglekitError | None = None
    distinct_prompts: list[int] = field(default_factory=lambda: [0])  # after each stage


def _joined(earlier: Measurement | None, later: Measurement) -> Measurement:
    if earlier is None:
        return later
    return replace(
        later,
        tally=combined([earlier.tally, later.tally]),
        findings=tuple(dict.fromkeys(earlier.findings + later.findings)),
        lookup=later.lookup and _joined(earlier.lookup, later.lookup),
    )


def _precision(acceptance: Acceptance) -> float:
    return max(abs(end / acceptance.acceptance_length - 1) for end in acceptance.interval)


class StoppingMeter:
    """With `must_pay`, a speed-up of 1 is a gate too."""

    opened: OpenTrace | None = None

    def __init__(
        self,
        source: TraceSource,
        candidates: Sequence[Candidate],
        *,
        workers: Workers,
        progress: Progress,
        baseline: Baseline | None = None,
        must_pay: bool = False,
    ) -> None:
        source.is_enough = self._is_enough
        expect_proposers(source, [each.spec for each in candidates])
        self._source, self._gates = source, source.options.gates
        self._candidates = [each for each in candidates if each.spec]
        self._workers, self._progress = workers, progress
        self._baseline, self._must_pay = baseline, must_pay
        specs = ((each, with_targets_embedding(each, source.options)) for each in self._candidates)
        self._with_targets_specs = [(each, spec) for each, spec in specs if spec]
        self._begin()

    @contextmanager
    def open(self, max_k: int) -> Iterator["StoppingMeter"]:
        """All of the recording and the replays happen here."""
        with open_for(self._source, [each.spec for each in self._own.values()], max_k, self._workers) as self.opened:
            yield self

    def _begin(self) -> None:
        self._prompts = self._looks = self._most_tokens = 0
        self._seen: set[int] = set()
        self._own = {id(each): _SoFar(each.spec, each.deployment) for each in self._candidates if each.spec}
        self._with_targets = {id(each): _SoFar(spec, each.deployment) for each, spec in self._with_targets_specs}

    @property
    def _has_all(self) -> bool:
        return self._prompts == self._source.prompt_count

    def _intervals(self, acceptance: Acceptance) -> Intervals:
        mean_tokens = fmean(each.output_tokens for each in acceptance.requests)
        return Intervals.at(self._looks, k=acceptance.k, mean_tokens=mean_tokens, most_tokens=self._most_tokens)

    def _as_in_the_set(self, measurement: Measurement) -> Measurement:
        """Its prompts get their numbers in the whole set, by which any two reports are paired."""
        if not (acceptance := measurement.acceptance):
            return measurement
        place = self._source.place_of
        requests = tuple(
            replace(
                each,
                conversation=place(each.conversation),
                repeats=None if each.repeats is None else place(each.repeats),
            )
            for each in acceptance.requests
        )
        acceptance = replace(acceptance, requests=requests)
        if self._looks > 1 or not self._has_all:  # otherwise it had no chance to stop
            interval = self._intervals(acceptance).of_length(distinct_units(requests), acceptance.k)
            acceptance = replace(acceptance, interval=(*interval,))
        return replace(measurement, acceptance=acceptance)

    def _add_stage(self, own: _SoFar, meter: ReplayMeter) -> None:
        try:
            joined = _joined(own.measurement, meter.count(own.spec, own.deployment))
        except EaglekitError as error:
            if error.finding.code is Code.RUN_FAILED:
                raise
            own.error = error
            return
        own.measurement = self._as_in_the_set(with_figures(joined, own.spec, own.deployment))
        acceptance = own.measurement.acceptance
        own.distinct_prompts.append(len(distinct_units(acceptance.requests)) if acceptance else 0)

    def _is_enough(self, trace: Trace, prompts: int, workers: Workers) -> bool:
        if prompts == next(stage_ends(self._source.prompt_count)):
            self._begin()  # again, if what was recorded could not be used
        new = tuple(each for each in trace.recordings if each.answer.conversation not in self._seen)
        self._seen.update(each.answer.conversation for each in new)
        self._prompts, self._looks = prompts, self._looks + 1
        self._most_tokens = max(each.max_new_tokens for each in trace.identity.samplings)
        stage = OpenTrace(replace(trace, recordings=new), path=None, requests=len(new), reused=False)
        meter = ReplayMeter(self._source, stage, workers, self._progress)
        for own in (*self._own.values(), *self._with_targets.values()):
            if not own.error:
                self._add_stage(own, meter)
        return all(map(self._has_enough, self._candidates))

    def _look(self, candidate: Candidate) -> Look | None:
        measurement = self._own[id(candidate)].measurement
        if not (measurement and measurement.acceptance):
            return None
        return Look(self._intervals(measurement.acceptance), measurement, measurement.acceptance)

    def _outcomes(self, candidate: Candidate, look: Look) -> Iterator[tuple[str, Outcome]]:
        yield from look.floors(self._gates)
        if not isinstance(candidate.spec, Lookup):
            yield "whether it is accepted at all", look.is_accepted()
        if self._must_pay:
            yield "whether it pays", look.pays()
        if self._baseline and not look.has_all_prompts_of(self._baseline):
            yield "the baseline", look.holds(self._baseline, self._gates.tolerance)
        other = self._with_targets.get(id(candidate))
        if other and other.measurement and other.measurement.acceptance:
            yield "whether its own embedding was trained", look.keeps_own_embedding(other.measurement.acceptance)

    def _is_precise(self, candidate: Candidate) -> bool:
        look, wanted = self._look(candidate), self._gates.precision
        return wanted is None or not look or _precision(look.acceptance) <= wanted

    def _has_enough(self, candidate: Candidate) -> bool:
        own, look = self._own[id(candidate)], self._look(candidate)
        if own.error or not look:
            return bool(own.error)
        if self._gates.stop_early and any(outcome == "undecided" for _, outcome in self._outcomes(candidate, look)):
            return False
        only_repeats = own.distinct_prompts[-1] == own.distinct_prompts[-2]  # they cannot narrow the interval
        return self._is_precise(candidate) or only_repeats

    def measure(self, spec: Measurable, deployment: Deployment) -> Measurement:
        """Of the prompts at which the run ended."""
        own = next((each for each in self._own.values() if each.spec is spec and each.deployment is deployment), None)
        if own and own.error:
            raise own.error
        if own and own.measurement:
            return own.measurement
        assert self.opened
        whole = ReplayMeter(self._source, self.opened, self._workers, self._progress)
        return self._as_in_the_set(whole.measure(spec, deployment))

    def summary(self) -> Stopping:
        reason: StopReason = "precise" if self._gates.precision else "decided"
        if not all(map(self._is_precise, self._candidates)):
            reason = "repeats"
        source = self._source
        return Stopping(self._prompts, source.prompt_count, source.draw_seed, "exhausted" if self._has_all else reason)

    def against_baseline(self, candidate: Candidate, comparison: BaselineComparison) -> BaselineComparison:
        """`comparison` is that of a run which could not have stopped."""
        look, baseline = self._look(candidate), self._baseline
        if not (look and baseline and comparison.interval) or self._has_all or look.has_all_prompts_of(baseline):
            return comparison
        outcome = look.holds(baseline, comparison.tolerance)
        return replace(comparison, outcome=outcome, interval=look.change_from(baseline.pairs))

    def imprecision(self, candidate: Candidate) -> list[Finding]:
        if self._is_precise(candidate) or not (look := self._look(candidate)):
            return []
        cause = "There are no more prompts" if self._has_all else "Further prompts only repeat these"
        reached, wanted = _precision(look.acceptance), self._gates.precision
        message = f"{cause}, so the interval is within {reached:.2%} of the acceptance length, not {wanted:.2%}."
        return [Finding(Code.IMPRECISE, message, "warning")]

    def shortfalls(self) -> list[Finding]:
        """For a command that reports no measurement: whatever kept a drafter from its precision."""
        errors = [as_warning(each.error.finding) for each in self._own.values() if each.error]
        return errors + [finding for each in self._candidates for finding in self.imprecision(each)]

    def as_far_as_known(self, candidate: Candidate, of_gates: list[Finding]) -> list[Finding]:
        """A run that its precision ended may have left gates open. Its figure alone then neither passes nor fails."""
        look = self._look(candidate)
        outcomes = dict(self._outcomes(candidate, look)) if look and not self._has_all else {}
        if "failed" in outcomes.values() or "undecided" not in outcomes.values():
            return of_gates
        still_open = listing(gate for gate, outcome in outcomes.items() if outcome == "undecided")
        message = f"The {self._prompts} prompts that gave the precision do not decide {still_open}."
        fix = "Add --stop-early, which goes on until every gate is decided."
        return [Finding(Code.UNDECIDED, message, fix=fix), *map(as_undecided, of_gates)]
