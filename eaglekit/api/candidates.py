"""One drafter's way through `validate`: the static checks, the measurement, the gates and the server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING

from eaglekit.conversion.advice import Adviser
from eaglekit.engines.reading import Deployment, EngineReading
from eaglekit.files.training_run import Saved
from eaglekit.findings import Code, EaglekitError
from eaglekit.gate.baseline import Baseline, baseline_findings, compare_with_baseline
from eaglekit.gate.floors import check_floors
from eaglekit.gate.server import compare_server, misreadings
from eaglekit.layouts.read import Trained
from eaglekit.measure.measurement import Measurement
from eaglekit.measure.meters import Meter
from eaglekit.measure.speedup import acceptance_with_speedups
from eaglekit.progress import Progress
from eaglekit.recipe.options import Decoding
from eaglekit.recipe.unused import unused_in_measuring
from eaglekit.report.launch import launch_as_given
from eaglekit.report.measured import samples_of, trace_summary, with_answers
from eaglekit.report.record import EngineVerdict, Report
from eaglekit.report.summaries import drafter_fingerprint, drafter_summary, engine_verdicts
from eaglekit.rules.blocks import check_k, refuse_tree_of_blocks
from eaglekit.rules.drafter import open_drafter
from eaglekit.rules.verdicts import EngineChoice, judge_for_validate
from eaglekit.spec.drafter import Drafter
from eaglekit.trace.source import TraceSource

if TYPE_CHECKING:
    from eaglekit.server.client import Server


@dataclass(frozen=True, slots=True)
class Candidate:
    report: Report  # of the static checks
    decoding: Decoding
    trained: Trained | None = None
    to_measure: Drafter | None = None
    readings: Sequence[EngineReading] = ()

    def verdicts(self, source: TraceSource, k: int) -> tuple[EngineVerdict, ...]:
        """With launch commands for this k."""
        if not self.trained or not self.report.drafter:
            return ()
        name, tree = self.report.drafter.name, self.decoding.tree
        launch = launch_as_given(source.target, self.trained, name, k=k, tree=tree)
        deployment = Deployment(self.trained.drafter, source.target, source.options.serving)
        return engine_verdicts(self.readings, deployment, launch)


def _open(saved: Saved, decoding: Decoding, source: TraceSource, engines: EngineChoice) -> Candidate:
    target, options = source.target, replace(source.options, decoding=decoding)
    trained, findings = open_drafter(saved.name, options.overrides, target, download=True)
    refuse_tree_of_blocks(trained.drafter, decoding)
    findings += check_k(trained.drafter, decoding.k)
    deployment = Deployment(trained.drafter, target, options.serving)
    judgement = judge_for_validate(trained.checkpoint, deployment, engines=engines, general=findings)
    advised = Adviser(trained, target, options.serving, findings).advised(judgement.findings)
    report = Report(
        command="validate",
        name=str(saved.name),
        step=saved.step,
        findings=(*engines.findings, *advised, *source.findings, *unused_in_measuring(options)),
        drafter=drafter_summary(trained, saved.name),
        fingerprints={"drafter": drafter_fingerprint(trained)},
    )
    candidate = Candidate(report, decoding, trained, judgement.to_measure, judgement.readings)
    return replace(candidate, report=replace(report, engines=candidate.verdicts(source, decoding.depth) or None))


def open_candidates(
    drafts: Sequence[Saved], decodings: Sequence[Decoding], *, source: TraceSource, engines: EngineChoice
) -> list[Candidate]:
    """Among several drafters, one that cannot be read does not hide the others."""
    candidates = []
    for saved, decoding in product(drafts, decodings):
        try:
            candidates.append(_open(saved, decoding, source, engines))
        except EaglekitError as error:
            if len(drafts) == 1:
                raise
            report = Report(command="validate", name=str(saved.name), step=saved.step, findings=(error.finding,))
            candidates.append(Candidate(report, decoding))
    return candidates


@dataclass(frozen=True, slots=True, kw_only=True)
class Examiner:
    """What every drafter of one run is measured on and held against."""

    source: TraceSource
    meter: Meter
    baseline: Baseline | None
    server: "Server | None"
    progress: Progress

    def _gated(self, candidate: Candidate, drafter: Drafter, measurement: Measurement) -> Report:
        report, decoding, gates = candidate.report, candidate.decoding, self.source.options.gates
        acceptance = acceptance_with_speedups(measurement, drafter, target=self.source.target, decoding=decoding)
        findings = [*measurement.findings, *check_floors(acceptance, gates)]
        comparison = None
        if self.baseline and acceptance:
            comparison = compare_with_baseline(self.baseline, acceptance, gates.tolerance)
            findings += baseline_findings(comparison)
        return replace(
            with_answers(report.with_findings(findings), measurement.tally.answers, measurement.skipped),
            acceptance=acceptance,
            samples=samples_of(measurement.tally, decoding.depth),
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
            measurement = self.meter.measure(candidate.to_measure, candidate.decoding)
        except EaglekitError as error:
            code = error.finding.code
            if code is Code.NOT_FINITE or (is_one_of_several and code is not Code.RUN_FAILED):
                return candidate.report.with_findings([error.finding])
            raise
        report = self._gated(candidate, candidate.to_measure, measurement)
        return self._beside_server(report, candidate.trained, measurement)
