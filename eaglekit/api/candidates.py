"""One drafter's way through `validate`: the static checks, the measurement, the gates and the server."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING

from eaglekit.conversion.advice import Adviser
from eaglekit.drafters.checks.drafter import once_measured, open_drafter
from eaglekit.drafters.dflash.checks import check_k, refuse_tree_of_blocks, with_default_k
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.load import proposer_spec
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING
from eaglekit.engines.judge import AS_TRAINED, EngineChoice, Judgement, judge_for_validate
from eaglekit.engines.launch import launch_as_given, with_inputs
from eaglekit.engines.reading import Deployment
from eaglekit.findings import Code, EaglekitError, Finding, as_undecided
from eaglekit.io.formats.training_run import Saved
from eaglekit.measure.gates.baseline import Baseline, baseline_findings, compare_with_baseline
from eaglekit.measure.gates.floors import check_embedding, check_floors, check_lengths
from eaglekit.measure.gates.server import compare_server, misreadings
from eaglekit.measure.meters import Meter
from eaglekit.measure.metrics import Acceptance
from eaglekit.measure.speedup import acceptance_with_speedups
from eaglekit.measure.tally import Measurement
from eaglekit.options import Decoding, Overrides, Tree, unused_in_measuring
from eaglekit.progress import Progress
from eaglekit.recording.source import TraceSource
from eaglekit.report.record import EngineVerdict, Report
from eaglekit.report.sections.inputs import drafter_fingerprint, drafter_summary, engine_verdicts
from eaglekit.report.sections.measurement import trace_summary, with_answers, with_samples

if TYPE_CHECKING:
    from eaglekit.recording.server.client import Server


# Beside one of these, the figure may not be that of what the user means to serve. So no gate can fail on it.
_DOUBTS_OF_THE_FIGURE = {Code.FOREIGN_ANSWERS, Code.RELEASE_NOT_COVERED, Code.TRACE_MISMATCH, Code.VALUE_ASSUMED}


@dataclass(frozen=True, slots=True)
class Opened:
    """A drafter, with the findings that hold whatever the engine."""

    saved: Saved
    trained: Trained | None  # None if it cannot be read
    findings: list[Finding]


@dataclass(frozen=True, slots=True)
class Candidate:
    report: Report  # of the static checks
    decoding: Decoding
    trained: Trained | None = None
    judgement: Judgement = field(default_factory=lambda: Judgement((), []))

    @property
    def to_measure(self) -> Drafter | None:
        return self.judgement.to_measure

    def verdicts(self, source: TraceSource, k: int) -> tuple[EngineVerdict, ...]:
        """With launch commands for this k."""
        if not self.trained or not self.report.drafter:
            return ()
        name, tree = self.report.drafter.name, self.decoding.tree
        launch = launch_as_given(source.target, self.trained, name, k=k, tree=tree)
        launch = with_inputs(launch, source.options, source.recorded)
        deployment = Deployment(self.trained.drafter, source.target, source.options.serving)
        return engine_verdicts(self.judgement.readings, deployment, launch)


def open_drafters(drafts: Sequence[Saved], overrides: Overrides, target: Target, *, download: bool) -> list[Opened]:
    """Among several drafters, one that cannot be read does not hide the others."""
    opened = []
    for saved in drafts:
        try:
            opened.append(Opened(saved, *open_drafter(saved.name, overrides, target, download=download)))
        except EaglekitError as error:
            if len(drafts) == 1:
                raise
            opened.append(Opened(saved, None, [error.finding]))
    return opened


def _judged(opened: Opened, decoding: Decoding, source: TraceSource, engines: EngineChoice) -> Candidate:
    saved, trained = opened.saved, opened.trained
    report = Report(command="validate", name=str(saved.name), step=saved.step, findings=tuple(opened.findings))
    if not trained:
        return Candidate(report, decoding)
    target, options = source.target, replace(source.options, decoding=decoding)
    if saved.run and not (engines.measured or options.gates.require_engine):
        engines = AS_TRAINED  # a checkpoint is chosen first, and converted afterwards
    refuse_tree_of_blocks(trained.drafter, decoding)
    findings = opened.findings + check_k(trained.drafter, decoding.depth)
    deployment = Deployment(trained.drafter, target, options.serving)
    judgement = judge_for_validate(trained.checkpoint, deployment, engines=engines, general=findings)
    advised = Adviser(trained, target, options.serving, findings).advised(judgement.findings)
    report = replace(
        report,
        findings=(*advised, *source.findings, *unused_in_measuring(options)),
        drafter=drafter_summary(trained, saved.name),
        fingerprints={"drafter": drafter_fingerprint(trained)},
        notes=("No engine was asked whether it serves these files.",) if options.as_trained else (),
    )
    candidate = Candidate(report, decoding, trained, judgement)
    return replace(candidate, report=replace(report, engines=candidate.verdicts(source, decoding.depth) or None))


def open_candidates(
    drafts: Sequence[Saved],
    trees: Sequence[Tree],
    *,
    sources: Sequence[TraceSource],
    engines: EngineChoice,
    baseline: Baseline | None,
) -> list[list[Candidate]]:
    """For each source, one for each drafter and tree. It also settles the sources' k, which the drafters may give."""
    opened = [open_drafters(drafts, source.options.overrides, source.target, download=True) for source in sources]
    decoding = with_default_k(
        sources[0].options.decoding,
        [each.trained.drafter for each in opened[0] if each.trained],
        of_baseline=baseline.k if baseline else None,
        recorded=min(filter(None, (source.recorded_k for source in sources)), default=None),
    )
    decodings = [replace(decoding, tree=tree) for tree in trees] or [decoding]
    by_source = []
    for source, its_drafters in zip(sources, opened, strict=True):
        source.options = replace(source.options, decoding=decoding)
        candidates = []
        for each, its_decoding in product(its_drafters, decodings):
            try:
                candidates.append(_judged(each, its_decoding, source, engines))
            except EaglekitError as error:
                if len(drafts) == 1:
                    raise
                candidates.append(_judged(Opened(each.saved, None, [error.finding]), its_decoding, source, engines))
        by_source.append(candidates)
    return by_source


@dataclass(frozen=True, slots=True, kw_only=True)
class Examiner:
    """What every drafter of one run is measured on and held against."""

    source: TraceSource
    meter: Meter
    baseline: Baseline | None
    server: "Server | None"
    progress: Progress

    def _embedding_findings(self, drafter: Drafter, decoding: Decoding, own: Acceptance) -> list[Finding]:
        """An embedding that differs from the target's was trained, or left random. The target's in its place tells."""
        target, table = self.source.target, drafter.weights.get(EMBEDDING)
        if not table or drafter.hidden_size != target.hidden_size or self.source.options.overrides.embedding:
            return []
        if target.compare_table(table, "embedding", sample=True) != "different":
            return []
        shared = self.meter.measure(proposer_spec(drafter.without(EMBEDDING), target), decoding).tally.acceptance(
            decoding
        )
        return list(check_embedding(own, shared)) if shared else []

    def _gated(self, candidate: Candidate, drafter: Drafter, measurement: Measurement) -> Report:
        decoding, gates, tally = candidate.decoding, self.source.options.gates, measurement.tally
        report = with_answers(candidate.report, tally.answers, measurement.skipped)
        report = with_samples(report, tally, decoding.depth, self.source)
        acceptance = acceptance_with_speedups(
            measurement, proposer_spec(drafter, self.source.target), target=self.source.target, decoding=decoding
        )
        findings = [*check_floors(acceptance, gates), *check_lengths(candidate.judgement.limited, tally, decoding)]
        comparison = None
        if acceptance:
            report = replace(report, findings=tuple(once_measured(report.findings)))
            findings += self._embedding_findings(drafter, decoding, acceptance)
        if self.baseline and acceptance:
            comparison = compare_with_baseline(self.baseline, acceptance, gates.tolerance)
            findings += baseline_findings(comparison)
        if any(finding.undecided and finding.code in _DOUBTS_OF_THE_FIGURE for finding in report.findings):
            findings = list(map(as_undecided, findings))
        return replace(
            report.with_findings([*measurement.findings, *findings]),
            acceptance=acceptance,
            live=measurement.live,
            trace=trace_summary(self.meter.opened),
            baseline=comparison,
        )

    def _beside_server(self, report: Report, trained: Trained, measurement: Measurement) -> Report:
        if not self.server or not self.meter.opened:
            return report
        options = self.source.options
        deployment = Deployment(trained.drafter, self.source.target, options.serving)
        comparison, findings = compare_server(
            self.server,
            self.meter.opened.trace,
            measurement.tally,
            decoding=options.decoding,
            misread=misreadings(self.server, trained.checkpoint, deployment),
            progress=self.progress,
        )
        return replace(report.with_findings(findings), server=comparison)

    def examine(self, candidate: Candidate, *, is_one_of_several: bool) -> Report:
        if not candidate.trained or not candidate.to_measure:
            return candidate.report
        try:
            measurement = self.meter.measure(
                proposer_spec(candidate.to_measure, self.source.target), candidate.decoding
            )
        except EaglekitError as error:
            code = error.finding.code
            if code is Code.NOT_FINITE or (is_one_of_several and code is not Code.RUN_FAILED):
                return candidate.report.with_findings([error.finding])
            raise
        report = self._gated(candidate, candidate.to_measure, measurement)
        return self._beside_server(report, candidate.trained, measurement)
