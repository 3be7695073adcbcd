"""What every command shares: option groups, progress on stderr, the report on stdout, and the exit code."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eaglekit.api.failures import explained_failures
from eaglekit.cli.options import flag
from eaglekit.findings import EaglekitError

if TYPE_CHECKING:
    from eaglekit.report.record import Report

Format = StrEnum("Format", ["text", "json", "markdown", "junit", "sarif", "html"])
_PANEL = "Output"
_INPUTS = ("draft", "drafts", "target", "trace", "recipe", "prompt_file", "draft_config", "baseline")


def _output_options(
    format: Annotated[Format, flag(help="Default: text.", panel=_PANEL)] = Format.text,
    output: Annotated[Path | None, flag(help="Write the report to this file.", panel=_PANEL, metavar="FILE")] = None,
    report: Annotated[
        list[Path] | None,
        flag(help="Also write .json, .md, .xml, .sarif or .html. Repeatable.", panel=_PANEL, metavar="FILE"),
    ] = None,
) -> None:
    """Only its signature is used."""


def _is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


@contextmanager
def _progress() -> Iterator[Callable[[str, float, float], None]]:
    """Bars on a terminal; in a log, one line as each stage begins."""
    with ExitStack() as stack:
        bars: list[Any] = []
        tasks: dict[str, Any] = {}

        def update(label: str, done: float, total: float) -> None:
            if not _is_first_worker():
                return
            if not sys.stderr.isatty():
                if label not in tasks:
                    tasks[label] = None
                    print(f"{label}...", file=sys.stderr, flush=True)
                return
            if not bars:
                from rich.console import Console
                from rich.progress import Progress

                bars.append(
                    stack.enter_context(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
                )
            if label not in tasks:
                tasks[label] = bars[0].add_task(label)
            bars[0].update(tasks[label], completed=done, total=total)

        yield update


def _destinations(values: dict[str, Any]) -> list[tuple[Path, str]]:
    from eaglekit.api.summaries import local_paths
    from eaglekit.files.atomic import refuse_overlap
    from eaglekit.report.formats import format_of

    files = [(path, format_of(path)) for path in values["report"] or ()]
    files += [(values["output"], values["format"].value)] if values["output"] else []
    given = [values.get(name) for name in _INPUTS]
    inputs = local_paths(*(item for value in given for item in (value if isinstance(value, list) else [value])))
    for path, _ in files:
        refuse_overlap(path, [*inputs, *(values[name] for name in ("out", "write_recipe") if values.get(name))])
    return files


def _emit(report: "Report", format: str, files: list[tuple[Path, str]], *, to_file: bool) -> None:
    """With --output, stdout keeps the JSON object or gets the text."""
    from rich.console import Console

    from eaglekit.files.atomic import write_file
    from eaglekit.report.formats import render
    from eaglekit.report.text import print_report

    for path, kind in files:
        write_file(path, render(report, kind).encode())
    if format == "json" or (format != "text" and not to_file):
        sys.stdout.buffer.write(render(report, format).encode())
        sys.stdout.flush()
    elif report.versions:
        print_report(Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 160), report)


def fail(error: EaglekitError) -> None:
    from eaglekit.report.document import visible
    from eaglekit.rules.catalogue import completed

    finding = completed(error.finding)
    print(f"error {finding.code} {visible(finding.message)}\n  Fix: {visible(finding.fix)}", file=sys.stderr)


def _run(name: str, call: Callable[[Any], "Report"], values: dict[str, Any]) -> int:
    from eaglekit.report.record import Report

    files: list[tuple[Path, str]] = []
    try:
        with explained_failures(), _progress() as progress:
            files = _destinations(values)
            report = call(progress)
    except EaglekitError as error:
        fail(error)
        report = Report(command=name, findings=(error.finding,))
    if _is_first_worker():
        _emit(report, values["format"].value, files, to_file=bool(values["output"]))
    return report.exit_code


def reporting(**groups: Callable[..., object]) -> Callable[[Callable[..., "Report"]], Callable[..., None]]:
    """Make a command of a function that returns a report. Each parameter named in `groups` is replaced on the command
    line by that function's parameters, and `progress` is supplied."""

    def decorate(function: Callable[..., "Report"]) -> Callable[..., None]:
        def parameters(source: Callable[..., object]) -> dict[str, inspect.Parameter]:
            return dict(inspect.signature(source).parameters)

        own = {name: each for name, each in parameters(function).items() if name not in (*groups, "progress")}

        def command(**values: Any) -> None:
            def call(progress: object) -> "Report":
                built = {
                    name: group(**{key: values[key] for key in parameters(group)}) for name, group in groups.items()
                }
                built |= {"progress": progress} if "progress" in parameters(function) else {}
                return function(**{name: values[name] for name in own}, **built)

            raise typer.Exit(_run(function.__name__, call, values))

        shown = [
            *own.values(),
            *(p for group in (*groups.values(), _output_options) for p in parameters(group).values()),
        ]
        signature = inspect.Signature([each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in shown])
        command.__dict__["__signature__"] = signature
        command.__annotations__ = {each.name: each.annotation for each in shown}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate
