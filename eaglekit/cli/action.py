"""The GitHub Action's one step. Whatever fails, the reports and the summary are this run's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import eaglekit
from eaglekit.cli.command import run_reporting
from eaglekit.cli.options import numbers, recorded_taps
from eaglekit.options import Decoding, Gates, Prompts, require

if TYPE_CHECKING:
    from eaglekit.report.record import Report

_SUFFIXES = ("json", "md", "xml", "sarif", "html")


def _input(name: str) -> str | None:
    """GitHub passes an input that was left out as empty text."""
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}") or None


def _required(name: str) -> str:
    require(_input(name), f"The input {name} is empty.")
    return _input(name) or ""


def _number(name: str, kind: type = int) -> Any:
    text = _input(name)
    if text is None:
        return None
    values = numbers(text, name, kind)
    require(len(values) == 1, f"The input {name} takes one number, not {text!r}.")
    return values[0]


def _append(variable: str, text: str) -> None:
    """GitHub names a file for each thing that a step hands back."""
    with open(os.environ.get(variable) or os.devnull, "a", encoding="utf-8") as file:
        file.write(text)


def _record_and_validate(trace: Path, progress: Callable[[str, float, float], None]) -> "Report":
    target, draft, baseline = _required("target"), _required("draft"), _input("baseline")
    decoding = Decoding(k=_number("k"), max_new_tokens=_number("max-new-tokens"))
    gates = Gates(
        min_acceptance_length=_number("min-acceptance-length", float),
        baseline=Path(baseline) if baseline else None,
        require_engine=True,
    )
    recorded = eaglekit.record(
        target,
        trace,
        drafts=[draft],
        taps=recorded_taps(_input("taps")),
        prompts=Prompts(file=_input("prompts"), limit=_number("limit")),
        decoding=decoding,
        engine=_input("engine"),
        baseline=baseline,
        overwrite=True,
        progress=progress,
    )
    if not recorded.trace:
        return recorded
    _append("GITHUB_OUTPUT", f"reused={recorded.trace.reused}\n")
    return eaglekit.validate(
        None, draft, trace=trace, engine=_input("engine"), decoding=decoding, gates=gates, progress=progress
    )


def action(trace: Path) -> None:
    """Record into this trace unless it is current, and validate, with the inputs of action.yml."""
    reports = Path(_input("reports") or "eaglekit-reports")
    paths = {"draft": "draft", "target": "target", "prompt_file": "prompts", "baseline": "baseline"}
    arguments: dict[str, list[Any]] = {parameter: [_input(name)] for parameter, name in paths.items()}
    arguments["out"] = [trace]
    arguments["overwrite"] = [True]
    arguments["report"] = [reports / f"report.{suffix}" for suffix in _SUFFIXES]
    report = run_reporting("validate", arguments, lambda progress: _record_and_validate(trace, progress))
    _append("GITHUB_STEP_SUMMARY", eaglekit.render(report, "markdown"))
    _append("GITHUB_OUTPUT", f"acceptance-length={report.acceptance.acceptance_length if report.acceptance else ''}\n")
    raise typer.Exit(report.exit_code)
