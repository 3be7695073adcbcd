"""One drafter's way through `validate`: the static checks, the measurement, the gates and the server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from eaglekit.conversion.advice import Adviser
from eaglekit.engines.reading import Deployment
from eaglekit.files.source import ModelName
from eaglekit.findings import Code, EaglekitError
from eaglekit.gate.baseline import Baseline, baseline_findings, compare_with_baseline
from eaglekit.gate.floors import check_floors
from eaglekit.gate.server import compare_server, misreadings
from eaglekit.layouts.read import Trained
from eaglekit.measure.measurement import Measurement
from eaglekit.measure.meters import Meter
from eaglekit.progress import Progress
from eaglekit.recipe.unused import unused_in_measuring
from eaglekit.report.launch import launch_as_given
from eaglekit.report.measured import samples_of, trace_summary, with_answers
from eaglekit.report.record import Report
from eaglekit.report.summaries import drafter_fingerprint, drafter_summary, engine_verdicts
from eaglekit.rules.drafter import open_drafter
from eaglekit.rules.verdicts import EngineChoice, judge_for_validate
from eaglekit.spec.drafter import Drafter
from eaglekit.trace.source import TraceSource

if TYPE_CHECKING:
    from eaglekit.server.client import Server


@dataclass(frozen=True, slots=True)
class Candidate:
    report: Report  # of the static checks
    trained: Trained | None = None
    to_measure: Drafter | None = None


def _open(draft: ModelName, source: TraceSource, engines: EngineChoice) -> Candidate:
    target, options = source.target, source.options
    trained, findings = open_drafter(draft, options.overrides, target, download=True)
    deployment = Deployment(trained.drafter, target, options.serving)
    judgement = judge_for_validate(trained.checkpoint, deployment, engines=engines, general=findings)
    advised = Adviser(trained, target, options.serving, findings).advised(judgement.findings)
    launch = launch_as_given(target, trained, draft, k=options.decoding.depth)
    report = Report(
        command="validate",
        name=str(draft),
        findings=(*engines.findings, *advised, *source.findings, *unused_in_measuring(options)),
        drafter=drafter_summary(trained, draft),
        engines=engine_verdicts(judgement.readings, deployment, launch) or None,
        fingerprints={"drafter": drafter_fingerprint(trained)},
    )
    return Candidate(report, trained, judgement.to_measure)


def open_candidates(drafts: Sequence[ModelName], source: TraceSource, engines: EngineChoice) -> list[Candidate]:
    """Among several drafters, one that cannot be read does not hide the others."""
    candidates = []
    for draft in drafts:
        try:
            candidates.append(_open(draft, source, engines))
        except EaglekitError as error:
            if len(drafts) == 1:
                raise
            candidates.append(Candidate(Report(command="validate", name=str(draft), findings=(error.finding,))))
    return candidates


@dataclass(frozen=True, slots=True, kw_only=True)
class Examiner:
    """What every drafter of one run is measured on and held against."""

    source: TraceSource
    meter: Meter
    baseline: Baseline | None
    server: "Server | None"
    progress: Progress

    def _gated(self, report: Report, measurement: Measurement) -> Report:
        decoding, gates = self.source.options.decoding, self.source.options.gates
        acceptance = measurement.tally.acceptance(decoding, measurement.draft_cost)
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
            measurement = self.meter.measure(candidate.to_measure)
        except EaglekitError as error:
            code = error.finding.code
            if code is Code.NOT_FINITE or (is_one_of_several and code is not Code.RUN_FAILED):
                return candidate.report.with_findings([error.finding])
            raise
        report = self._gated(candidate.report, measurement)
        return self._beside_server(report, candidate.trained, measurement)
