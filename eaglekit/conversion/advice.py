"""The fix for each engine's error. It is found by planning the conversion, so that what it says will work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from eaglekit.conversion.builder import Refusal
from eaglekit.conversion.plan import Plan, plan_conversion
from eaglekit.drafters.checks.drafter import unrepaired
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.reading import Verdict
from eaglekit.findings import Code, EaglekitError, Finding, errors, failures, listing
from eaglekit.options import Conversion, Options, Serving
from eaglekit.rules import rules

_CONVERT = "Convert it for this engine"
_OVERLAY = Path("overlay")  # never written
# The files that `convert` writes change nothing about these, and each has a fix of its own.
_NOT_ABOUT_THE_FILES = (
    Code.RELEASE_NOT_COVERED,
    Code.UNTAPPABLE,
    Code.NO_SHARED_TABLES,
    Code.NO_PIPELINE,
    Code.NO_ADAPTER,
    Code.METHOD_GUESSED,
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
    def __init__(self, trained: Trained, target: Target, serving: Serving, general: Iterable[Finding]) -> None:
        self._trained = trained
        self._target = target
        self._serving = serving
        self._damage = listing(dict.fromkeys(finding.code for finding in unrepaired(general)))
        self._trial = cache(self._try_with_overlay)

    def _try(self, release: str, overlay: Path | None) -> _Trial:
        options = Options(convert=Conversion(engines=(release,), target_out=overlay), serving=self._serving)
        try:
            return _outcome(plan_conversion(self._trained, self._target, options, is_trial=True))
        except (Refusal, EaglekitError) as error:
            if error.finding.code is Code.HUB:
                raise
            return _Trial([error.finding])

    def _try_with_overlay(self, release: str) -> _Trial:
        trial = self._try(release, None)
        could_help = self._target.quantization or self._serving.hf_overrides or len(self._target.layer_types) > 1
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

    def _without_conversion(self, trial: _Trial) -> str:
        obstacle = failures(trial.obstacles)[0]
        if obstacle.code is Code.BAD_FILE:
            return f"{_CONVERT}. {obstacle.message} {obstacle.fix}"
        remedy = obstacle.fix or (rules()[obstacle.code].fix if obstacle.code is Code.TABLE_REPLACED else "")
        advice = f"No exact conversion exists for this engine. {_reason(obstacle)} {remedy}".rstrip()
        return advice + self._retraining(trial.misread) + self._other_engines()

    def _fix(self, finding: Finding, release: str) -> str:
        if finding.code in _NOT_ABOUT_THE_FILES:
            return finding.fix or rules()[finding.code].fix
        if self._damage:
            return f"First mend the drafter itself: see {self._damage}."
        trial = self._trial(release)
        if trial.obstacles and finding.verdict == Verdict.UNKNOWN:
            return finding.fix
        if trial.obstacles and not failures(trial.obstacles):
            return f"Whether a conversion would mend it is unknown. {_reason(trial.obstacles[0])}"
        if trial.obstacles:
            return self._without_conversion(trial)
        return f"{_CONVERT}, with --target-out DIR." if trial.needs_overlay else f"{_CONVERT}."

    def advised(self, findings: Iterable[Finding]) -> list[Finding]:
        advised = []
        for finding in findings:
            if finding.engine and finding.verdict != Verdict.FINE:
                gone = f" This is gone from {finding.gone_from} on." if finding.gone_from else ""
                finding = replace(finding, fix=self._fix(finding, finding.engine) + gone)
            advised.append(finding)
        return advised
