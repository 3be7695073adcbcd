"""What to do after a command, as commands to paste. They repeat whatever the user had to state."""

import itertools
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from eaglekit.engines.readers import DRAFTING_TREES
from eaglekit.files.source import ModelName
from eaglekit.findings import Code, errors
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import Options, Overrides
from eaglekit.report.launch import local
from eaglekit.report.record import EngineVerdict, NextStep, Report

_FLAGS = {"layout": "--from", "config": "--draft-config", "taps": "--taps", "rope_theta": "--rope-theta"}
_LOW_ACCEPTANCE = {Code.NOT_ACCEPTED, Code.BELOW_FLOOR, Code.REGRESSION}


def spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def override_flags(overrides: Overrides) -> Iterator[str]:
    for name, value in changed_values(overrides).items():
        if name in _FLAGS:
            yield from (_FLAGS[name], spelled(value))
        else:
            yield from ("--set", f"{name}={spelled(value)}")


def new_folder(name: ModelName, suffix: str) -> str:
    """A free name beside the user, and outside the drafter."""
    path = Path(os.fspath(name).partition("@")[0]).absolute().resolve()
    parent = os.path.relpath(path.parent) if Path.cwd().is_relative_to(path) else ""
    numbers = itertools.chain([""], map(str, itertools.count(2)))
    names = (os.path.join(parent, f"{path.name}-{suffix}{number}") for number in numbers)
    return local(next(each for each in names if not os.path.lexists(each))).name


@dataclass(frozen=True, slots=True)
class Given:
    draft: ModelName
    target: ModelName | None  # None where the drafter names it, or a trace stands in for it
    options: Options = field(default_factory=Options)
    trace: ModelName | None = None

    def command(self, name: str, *words: str) -> str:
        serving = self.options.serving
        line = ["eaglekit", name, local(self.draft).name, *words]
        if self.target is not None:
            line += ["--target", local(self.target).name]
        line += override_flags(self.options.overrides)
        if serving.hf_overrides:
            line += ["--hf-overrides", json.dumps(serving.hf_overrides)]
        if serving.pipeline_parallel:
            line.append("--pipeline-parallel")
        return shlex.join(line)

    def prompt_flags(self) -> list[str]:
        prompts, flags = self.options.prompts, []
        if prompts.file is not None:
            flags += ["--prompts", local(prompts.file).name]
        if prompts.is_logged:
            flags += ["--answers", "logged"]
        return flags

    def checking(self) -> NextStep:
        return NextStep("see which engines read it correctly", self.command("check"))

    def measuring(self) -> NextStep:
        return NextStep("measure it", self.command("validate"))

    def diagnosing(self) -> NextStep:
        """On the same text, since that may be the cause."""
        if self.trace is None:
            command = self.command("diagnose", *self.prompt_flags())
        else:
            command = replace(self, target=None).command("diagnose", "--trace", local(self.trace).name)
        return NextStep("look for the cause", command)

    def converting(self, purpose: str, engines: Sequence[str] = (), out: str | None = None) -> NextStep:
        flags = [word for engine in engines for word in ("--engine", engine)]
        return NextStep(purpose, self.command("convert", out or new_folder(self.draft, "converted"), *flags))


def newest_verdicts(verdicts: Sequence[EngineVerdict] | None) -> dict[str, EngineVerdict]:
    """By engine, that of the last release that was asked."""
    return {verdict.engine.partition("@")[0]: verdict for verdict in verdicts or ()}


def serving_steps(verdicts: Sequence[EngineVerdict] | None, *, as_tree: bool = False) -> tuple[NextStep, ...]:
    return tuple(
        NextStep(f"serve it with {engine}", verdict.launch)
        for engine, verdict in newest_verdicts(verdicts).items()
        if verdict.launch and (not as_tree or engine in DRAFTING_TREES)
    )


def _would_converting_help(report: Report) -> bool:
    """Each engine's error has had its conversion planned already. Low acceptance beside one may be its effect."""
    causes = [each for each in errors(report.findings) if each.code not in _LOW_ACCEPTANCE]
    return all(
        each.fix.startswith("Convert it") or (each.code is Code.NO_ENGINE and not each.undecided) for each in causes
    )


def after_check(report: Report, given: Given, engines: Sequence[str]) -> tuple[NextStep, ...]:
    if report.passed:
        return given.measuring(), *serving_steps(report.engines)[:1]
    return after_failure(report, given, engines)


def after_low_acceptance(report: Report, given: Given) -> tuple[NextStep, ...] | None:
    """None unless that is all that failed."""
    codes = {failure.code for failure in errors(report.findings)}
    return (given.diagnosing(),) if codes and codes <= _LOW_ACCEPTANCE else None


def after_failure(report: Report, given: Given, engines: Sequence[str]) -> tuple[NextStep, ...]:
    if steps := after_low_acceptance(report, given):
        return steps
    return (given.converting("convert it", engines),) if not report.passed and _would_converting_help(report) else ()


def after_validate(
    report: Report, given: Given, *, at_best_k: Sequence[EngineVerdict], engine: str | None
) -> tuple[NextStep, ...]:
    """`at_best_k` holds the launch commands for the setting that is advised."""
    engines = [engine] if engine else []
    if not report.passed:
        return after_failure(report, given, engines)
    acceptance = report.acceptance
    if not acceptance or not acceptance.is_worth_serving:
        return (given.diagnosing(),)
    as_tree = bool(report.settings.get("tree"))
    converting = given.converting("convert it for an engine", DRAFTING_TREES if as_tree else engines)
    return serving_steps(at_best_k, as_tree=as_tree)[:1] or (converting,)
