"""What every command shares: option groups, progress on stderr, the report on stdout, and the exit code."""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from types import GenericAlias, NoneType
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from eaglekit.cli.options import Overwrite, flag
from eaglekit.cli.progress import shown_progress
from eaglekit.findings import Code, EaglekitError, explained_failures, listing
from eaglekit.progress import silent

if TYPE_CHECKING:
    from eaglekit.report.record import Report

Format = StrEnum("Format", ["text", "json", "markdown", "junit", "sarif", "html"])
_PANEL = "Output"
_SHARED_AMONG_WORKERS = ("record", "validate")


def _output_options(
    format: Annotated[Format, flag(help="Default: text.", panel=_PANEL)] = Format.text,
    output: Annotated[Path | None, flag(help="Write the report to this file.", panel=_PANEL, metavar="FILE")] = None,
    report: Annotated[
        list[Path] | None,
        flag(help="Also write .json, .md, .xml, .sarif or .html. Repeatable.", panel=_PANEL, metavar="FILE"),
    ] = None,
    verbose: Annotated[bool, flag("--verbose", "-v", help="Print the whole report.", panel=_PANEL)] = False,
    overwrite: Overwrite = False,
) -> None:
    """Only its signature is used."""


def _print(report: "Report", format: str, *, to_file: bool, verbose: bool) -> None:
    """With --output, stdout keeps the JSON object or gets the text."""
    from rich.console import Console

    from eaglekit.report.formats.render import for_a_log, render
    from eaglekit.report.formats.text import SCREEN_COLUMNS, print_brief, print_whole

    if format == "json" or (format != "text" and not to_file):
        sys.stdout.buffer.write(for_a_log(render(report, format), format).encode())
        sys.stdout.flush()
    elif report.versions:
        if report.next_steps:  # the user's own terminal gets commands that can be pasted as they are
            steps = (replace(step, command=step.for_terminal or step.command) for step in report.next_steps)
            report = replace(report, next_steps=tuple(steps))
        has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
        if verbose:
            print_whole(Console(width=None if has_width else 160), report)
        else:
            print_brief(Console(width=None if has_width else SCREEN_COLUMNS), report)


def fail(error: EaglekitError) -> None:
    from eaglekit.report.formats.blocks import visible
    from eaglekit.rules import completed

    finding = completed(error.finding)
    print(f"error {finding.code} {visible(finding.message)}\n  Fix: {visible(finding.fix)}", file=sys.stderr)


def _is_later_worker() -> bool:
    """The first worker reports for all."""
    from eaglekit.recording.workers import worker_rank

    return bool(worker_rank())


def run_reporting(name: str, arguments: dict[str, list[Any]], call: Callable[[Any], "Report"]) -> "Report":
    """Run a command, and hand out its report or that of its failure. `arguments` holds the values that were given."""
    from eaglekit.cli.destinations import Destinations, plan_destinations
    from eaglekit.report.record import Report

    is_silent = name in _SHARED_AMONG_WORKERS and _is_later_worker()
    destinations = Destinations()
    try:
        with explained_failures(), nullcontext(silent) if is_silent else shown_progress() as progress:
            destinations = destinations if is_silent else plan_destinations(name, arguments)
            if destinations.refusals:
                raise destinations.refusals[0]
            report = call(progress)
    except EaglekitError as error:
        fail(error)
        report = Report(command=name, findings=(error.finding,))
    if not is_silent:
        format = next((each.value for each in arguments.get("format", ())), "text")
        try:
            for refusal in destinations.write(report):
                fail(refusal)
                report = replace(report, findings=(*report.findings, refusal.finding))
        finally:  # a disk that has filled up must not cost the measurement
            _print(report, format, to_file=bool(arguments.get("output")), verbose=any(arguments.get("verbose", ())))
    return report


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _value_name(kind: type) -> str:
    """For the help, which would otherwise show a list."""
    if issubclass(kind, StrEnum):
        return "|".join(kind)
    return {int: "N", float: "X"}.get(kind, "TEXT")


def _collecting(parameter: inspect.Parameter) -> inspect.Parameter:
    """An option of one value, made to collect every value: the parser would otherwise keep only the last."""
    kind, info = get_args(parameter.annotation)
    single = get_args(kind)[0] if NoneType in get_args(kind) else kind
    if single is bool or get_origin(single) is list or isinstance(info, typer.models.ArgumentInfo):
        return parameter
    info = copy.copy(info)
    info.metavar = info.metavar or _value_name(single)
    default = parameter.empty if parameter.default is parameter.empty else None
    return parameter.replace(annotation=Annotated[GenericAlias(list, single), info], default=default)


def _only_value(parameter: inspect.Parameter, given: list[Any], context: typer.Context) -> Any:
    if len(set(given)) > 1:
        spelling = next(each.opts[0] for each in context.command.params if each.name == parameter.name)
        values = "several" if parameter.name == "system" else listing(given)  # a report holds no system prompt
        message = f"{spelling} takes one value, but was given {values}."
        raise EaglekitError(Code.BAD_OPTION, message, "Give it once, and run the command again for each other value.")
    return given[0] if given else parameter.default


@dataclass(frozen=True, slots=True)
class Parsed:
    """A command that has not run yet. It is what parsing gives when the context's object is this class."""

    arguments: dict[str, list[Any]]
    bind: Callable[[Any], "partial[Report]"]  # given `progress`, builds the option records


def reporting(**groups: Callable[..., object]) -> Callable[[Callable[..., "Report"]], Callable[..., Any]]:
    """Make a command of a function that returns a report. Each parameter named in `groups` is replaced on the command
    line by that function's parameters, and `progress` is supplied."""

    def decorate(function: Callable[..., "Report"]) -> Callable[..., Any]:
        own = {name: each for name, each in _parameters(function).items() if name not in (*groups, "progress")}
        declared = dict(own)
        for group in (*groups.values(), _output_options):
            declared |= _parameters(group)
        shown = {name: _collecting(parameter) for name, parameter in declared.items()}

        def command(context: typer.Context, **parsed: Any) -> Parsed:
            arguments = {name: _as_list(value) for name, value in parsed.items()}

            def bind(progress: object) -> "partial[Report]":
                collected = [name for name in declared if shown[name] is not declared[name]]
                values = parsed | {name: _only_value(declared[name], arguments[name], context) for name in collected}
                built = {
                    name: group(**{key: values[key] for key in _parameters(group)}) for name, group in groups.items()
                }
                if "progress" in _parameters(function):
                    built["progress"] = progress
                return partial(function, **{name: values[name] for name in own}, **built)

            if context.obj is Parsed:
                return Parsed(arguments, bind)
            raise typer.Exit(run_reporting(function.__name__, arguments, lambda progress: bind(progress)()).exit_code)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter("context", keyword, annotation=typer.Context)]
        parameters += [parameter.replace(kind=keyword) for parameter in shown.values()]
        command.__dict__["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _without_values(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
        if isinstance(parameter, TyperArgument):  # its name says more than `<list[str]>`
            vars(parameter)["display_type_rich"] = lambda ctx: None
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values(super().get_params(ctx))
