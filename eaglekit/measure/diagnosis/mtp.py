"""Why is an MTP head's acceptance low? Its files have one reading, but it may have been trained by other maths."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial

from eaglekit.drafters.checks.noise import is_noise
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.proposer import Proposer, ProposerSpec
from eaglekit.engines.catalogue import RELEASES, spans
from eaglekit.engines.mtp.maths import served_maths
from eaglekit.findings import Code, Finding, listing
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.measure.candidates import Candidate
from eaglekit.measure.diagnosis.evidence import Outcome
from eaglekit.measure.diagnosis.guesses import gather_evidence
from eaglekit.measure.diagnosis.halves import Halves, diagnosing_placement
from eaglekit.measure.diagnosis.hypotheses import Hypothesis, without
from eaglekit.measure.diagnosis.outcome import confirm, outcome_of
from eaglekit.measure.diagnosis.search import Coordinate, Search
from eaglekit.measure.heads import spec_of
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.options import BUILT_IN
from eaglekit.progress import Progress
from eaglekit.recording.source import TraceSource
from eaglekit.target.mtp.model import HeadModel, head_layer_ids
from eaglekit.trace.records import Trace

_OPEN_FLAGS = ("normed_input", "state_first", "zero_first", "last_norm", "normed_feedback")


@dataclass(frozen=True, slots=True)
class _OtherMaths:
    """A hypothesis holds the flags that differ from the head's own."""

    own: Maths | None
    served: tuple[Maths | None, ...]  # by each release
    trace: Trace

    def _runnable(self, every: Iterable[Maths | None]) -> list[Hypothesis]:
        assert self.own
        held = [each for each in every if each and not self.trace.lacking(head_layer_ids(self.trace.target, each))]
        return [dict(sorted(asdict(each).items() - asdict(self.own).items())) for each in dict.fromkeys(held)]

    def _flipped(self, hypothesis: Hypothesis, *, flag: str) -> list[Hypothesis]:
        assert self.own
        maths = replace(self.own, **hypothesis)
        return self._runnable([replace(maths, **{flag: not getattr(maths, flag)})])

    def coordinates(self) -> list[Coordinate]:
        if not self.own:
            return []
        return [*(partial(self._flipped, flag=flag) for flag in _OPEN_FLAGS), lambda _: self._runnable(self.served)]

    def simpler(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """A release's maths are one change."""
        if hypothesis and hypothesis in self._runnable(self.served):
            return [{}, *(other for other in self._runnable(self.served) if other.items() < hypothesis.items())]
        return [without(hypothesis, flag) for flag in hypothesis]

    def usual(self, hypothesis: Hypothesis) -> list[Coordinate]:
        return []

    def subjects(self, hypothesis: Hypothesis) -> set[str]:
        return set(hypothesis)


def _random_weights(head: Head) -> tuple[str, ...]:
    stored = fold_quantized(head.stored(), head.model.quantization)
    return tuple(name for start in head.parts(0).projections if is_noise(stored[name := f"{start}weight"]))


def _other_maths(candidate: Candidate, best: Maths, before: float, after: float) -> Finding:
    assert candidate.head
    assert candidate.head.maths
    own, deployment = asdict(candidate.head.maths), candidate.deployment
    changes = ", ".join(f"{flag}={str(is_on).lower()}" for flag, is_on in asdict(best).items() if is_on != own[flag])
    alike = [each.name for each in RELEASES if served_maths(each, candidate.head.named, deployment.k) == best]
    message = (
        f"The head was trained otherwise than {deployment.release.name} runs it. "
        f"With {changes}, acceptance length rises from {before:.3f} to {after:.3f}."
    )
    fix = f"Serve it with {listing(spans(alike))}." if alike else "No release runs it so. Train it as the engine does."
    return Finding(Code.BETTER_READING, message, fix=fix)


def diagnose_mtp(candidate: Candidate, trace: Trace, source: TraceSource, progress: Progress) -> Outcome:
    """Gemma 4's assistant has only one way to run, so only the evidence is gathered."""
    head, deployment, placement = candidate.head, candidate.deployment, diagnosing_placement(source, trace)
    assert isinstance(candidate.spec, ProposerSpec)
    trace.require(candidate.spec.layer_ids, deployment.max_k)
    halves, spec, own = (
        Halves(trace, placement, source.budget.proposers[0]),
        candidate.spec,
        head.maths if head else None,
    )
    model = spec.load(placement)

    def load(hypothesis: Hypothesis) -> Proposer:
        if not (hypothesis and head and own):
            return model
        maths = replace(own, **hypothesis)
        other = spec_of(head.named, maths, deployment, source)
        if isinstance(model, HeadModel) and hypothesis.keys() <= set(_OPEN_FLAGS):
            return model.running(other, maths)
        return other.load(placement)

    served = tuple(served_maths(release, head.named, deployment.k) for release in RELEASES) if head else ()
    search = Search(
        space=_OtherMaths(own, served, trace),
        load=load,
        halves=halves,
        required={},
        steps=min(2, deployment.max_k),
        progress=progress,
    )
    replayer = replayer_for(trace, deployment, source)
    found = confirm(search, {}, lambda hypothesis: halves.trial(replayer, load(hypothesis), progress))
    evidence = gather_evidence(load(found.best), halves, _random_weights(head.named) if head else ())
    outcome = outcome_of(found, replace(evidence, is_everyday_text=trace.details.get("prompts") == BUILT_IN))
    if not (found.best and own):
        return outcome
    misread = _other_maths(candidate, replace(own, **found.best), found.before.length, found.after.length)
    return replace(outcome, findings=(misread, *outcome.findings))
