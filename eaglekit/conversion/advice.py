"""The remedy for each engine's error. It is found by planning the conversion, so that what it says will work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from eaglekit.conversion.builder import Refusal
from eaglekit.conversion.plan import Plan, plan_conversion
from eaglekit.drafters.checks.drafter import unrepaired
from eaglekit.drafters.layouts.read import Trained
from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.deployment import Deployment, choose_engines
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Code, EaglekitError, Finding, Remedy, errors, failures, listing
from eaglekit.options import Conversion, Options
from eaglekit.rules import REMEDY_TEXTS, rules

_OVERLAY = Path("overlay")  # never written
# The files that `convert` writes change nothing about these, and each has a fix of its own.
_NOT_ABOUT_THE_FILES = (
    Code.RELEASE_NOT_COVERED,
    Code.UNTAPPABLE,
    Code.NO_SHARED_TABLES,
    Code.NO_PIPELINE,
    Code.NO_ADAPTER,
    Code.METHOD_GUESSED,
    Code.FLOAT16,
)


@dataclass(frozen=True, slots=True)
class _Trial:
    obstacles: Sequence[Finding] = ()
    misread: Sequence[str] = ()  # options that the engine lacks
    needs_overlay: bool = False


def _outcome(plan: Plan) -> _Trial:
    misread = [name for reading in plan.readings for name in reading.misread]
    return _Trial(errors(plan.findings), misread, needs_overlay=plan.overlay is not None)


def _reason(obstacle: Finding) -> str:
    return f"It {obstacle.predicate}" if obstacle.predicate else obstacle.message


class Adviser:
    def __init__(self, trained: Trained, deployment: Deployment, general: Iterable[Finding]) -> None:
        self._trained = trained
        self._deployment = deployment
        self._damage = listing(dict.fromkeys(finding.code for finding in unrepaired(general)))
        self._trial = cache(self._try_with_overlay)

    def _try(self, release: str, overlay: Path | None) -> _Trial:
        options = Options(convert=Conversion(target_out=overlay))
        deployment = replace(self._deployment, engines=choose_engines([release]))
        try:
            return _outcome(plan_conversion(self._trained, deployment, options, is_trial=True))
        except (Refusal, EaglekitError) as error:
            if error.finding.code is Code.HUB:
                raise
            return _Trial([error.finding])

    def _try_with_overlay(self, release: str) -> _Trial:
        trial, target = self._try(release, None), self._deployment.target
        could_help = target.quantization or self._deployment.settings.hf_overrides or len(target.layer_types) > 1
        if trial.obstacles and could_help and not (overlaid := self._try(release, _OVERLAY)).obstacles:
            return overlaid
        return trial

    def _retraining(self, misread: Sequence[str]) -> str:
        known = self._trained.layout.training_options
        if flags := [known[name] for name in misread if name in known]:
            return f" To serve it there, train it with {' and '.join(flags)}."
        if switches := [name for name in misread if name in self._trained.drafter.method.flags]:
            return f" To serve it there, train it without {' and '.join(switches)}."
        return ""

    def _other_engines(self) -> str:
        able = [each.name for each in RELEASES if is_newest(each) and not self._trial(each.name).obstacles]
        return f" `eaglekit convert` can write it for {' or '.join(able)}." if able else ""

    def _without_conversion(self, trial: _Trial, obstacle: Finding) -> str:
        way_out = obstacle.fix or (rules()[obstacle.code].fix if obstacle.code is Code.TABLE_REPLACED else "")
        advice = f"No exact conversion exists for this engine. {_reason(obstacle)} {way_out}".rstrip()
        return advice + self._retraining(trial.misread) + self._other_engines()

    def _advised(self, finding: Finding, release: str) -> Finding:
        if self._damage:
            return replace(finding, fix=f"First mend the drafter itself: see {self._damage}.")
        trial = self._trial(release)
        if not trial.obstacles:
            remedy = Remedy.CONVERT_WITH_OVERLAY if trial.needs_overlay else Remedy.CONVERT
            return replace(finding, fix="", remedy=remedy)
        if finding.verdict == Verdict.UNKNOWN:
            return finding
        if not failures(trial.obstacles):
            fix = f"Whether a conversion would mend it is unknown. {_reason(trial.obstacles[0])}"
            return replace(finding, fix=fix)
        obstacle = failures(trial.obstacles)[0]
        if obstacle.code is Code.BAD_FILE:
            fix = f"{REMEDY_TEXTS[Remedy.CONVERT]} {obstacle.message} {obstacle.fix}"
            return replace(finding, fix=fix, remedy=Remedy.CONVERT)
        return replace(finding, fix=self._without_conversion(trial, obstacle))

    def advised(self, findings: Iterable[Finding]) -> list[Finding]:
        advised = []
        for finding in findings:
            if finding.engine and finding.verdict != Verdict.FINE and finding.code not in _NOT_ABOUT_THE_FILES:
                finding = self._advised(finding, finding.engine)
            advised.append(finding)
        return advised
