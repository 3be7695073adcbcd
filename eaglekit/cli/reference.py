"""The commands that look things up: explain, schema and cache."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import eaglekit
from eaglekit.cli.command import Command, Group
from eaglekit.cli.options import Overwrite, flag

if TYPE_CHECKING:
    from eaglekit.io import access
    from eaglekit.report.formats.blocks import Block
    from eaglekit.rules import Rule

Plain = StrEnum("Plain", ["text", "json"])
SchemaName = StrEnum("SchemaName", ["recipe", "report"])
Format = Annotated[Plain, flag(help="Default: text.", metavar="text|json")]
Output = Annotated[Path | None, flag(help="Write to this file.", metavar="FILE")]
Verbose = Annotated[bool, flag("--verbose", "-v", help="Print the whole list.")]

_MOST_ROWS = 9  # of traces; each may take two lines
_MOST_NAMES = 23

cache = typer.Typer(cls=Group, help="List or clear cached traces.", no_args_is_help=True)


def _show(
    format: Plain, output: "access.Output | None", values: dict[str, object], content: Iterable["Block"] = ()
) -> None:
    import io

    from rich.console import Console

    from eaglekit.report.formats.render import write_report
    from eaglekit.report.formats.text import SCREEN_COLUMNS, print_blocks

    stream = io.StringIO() if output else sys.stdout
    if format is Plain.json:
        stream.write(json.dumps(values, indent=2) + "\n")
    else:
        width = 160 if output else None if stream.isatty() else SCREEN_COLUMNS
        print_blocks(Console(file=stream, width=width), content, wraps=not output)
    if output and isinstance(stream, io.StringIO):
        write_report(output, stream.getvalue(), format)


def _permitted(path: Path | None, overwrite: bool) -> "access.Output | None":
    if path is None:
        return None
    from eaglekit.io import access

    output = access.Output(path, access.Kind.REPORT, overwrite)
    access.permit(access.Access(outputs=(output,)))
    return output


def _passed(**values: object) -> dict[str, object]:
    return {"schema_version": 1, "passed": True, "findings": [], **values}


def _by_topic(rules: list["Rule"]) -> Iterator["Block"]:
    from eaglekit.report.formats.blocks import Line
    from eaglekit.rules import TOPICS

    for prefix, topic in TOPICS.items():
        if codes := [rule.code for rule in rules if rule.code.startswith(prefix)]:
            yield Line(f"{topic}: {' '.join(codes)}")
    yield Line("Give one code to have it explained, or --verbose for all their meanings.")


def explain(
    code: Annotated[str, typer.Argument(help="A code, a prefix such as EK4, or a name.", metavar="CODE")] = "",
    format: Format = Plain.text,
    output: Output = None,
    verbose: Verbose = False,
    overwrite: Overwrite = False,
) -> None:
    """Explain a finding's code, or list them all."""
    from eaglekit.report.formats.blocks import Line, Table

    destination = _permitted(output, overwrite)
    rules = eaglekit.explain(code)
    content: list[Block] = [
        Table(("Code", "Name", "Meaning"), [(rule.code, rule.name, rule.meaning) for rule in rules])
    ]
    if not (verbose or output):
        names = [Line(f"{rule.code} {rule.name}") for rule in rules]
        content = list(names if len(rules) <= _MOST_NAMES else _by_topic(rules))
    if len(rules) == 1:
        (rule,) = rules
        lines = (rule.meaning, f"Consequence: {rule.consequence}", f"Fix: {rule.fix}")
        content = [Line(f"{rule.code} {rule.name}", strong=True), *map(Line, lines)]
    _show(format, destination, _passed(rules=[asdict(rule) for rule in rules]), content)


def schema(
    name: Annotated[SchemaName, typer.Argument(metavar="recipe|report")],
    output: Output = None,
    overwrite: Overwrite = False,
) -> None:
    """Print the JSON Schema of recipes or of JSON reports."""
    destination = _permitted(output, overwrite)
    _show(Plain.json, destination, eaglekit.schema("recipe" if name is SchemaName.recipe else "report"))


@cache.command("list", cls=Command)
def list_cache(
    format: Format = Plain.text, output: Output = None, verbose: Verbose = False, overwrite: Overwrite = False
) -> None:
    """List cached traces, the most recently used first."""
    from eaglekit.report.formats.blocks import Line, Table
    from eaglekit.trace.cache import list_traces, size_limit, trace_folder

    destination = _permitted(output, overwrite)
    traces, limit = list_traces(), size_limit()
    is_whole = verbose or output
    rows = [
        (
            Path(t.path).name if is_whole else Path(t.path).name[:8],
            t.target or "unfinished",
            str(t.prompts),
            f"{t.bytes / 1e6:.0f}",
            time.strftime("%F %R", time.localtime(t.last_used)),
        )
        for t in (traces if is_whole else traces[:_MOST_ROWS])
    ]
    total = f"{len(traces)} traces in {trace_folder()}: {sum(t.bytes for t in traces) / 1e9:.2f} of {limit / 1e9:g} GB."
    content: list[Block] = [
        *([Table(("Trace", "Target", "Prompts", "MB", "Last used"), rows)] if rows else []),
        Line(total),
    ]
    _show(format, destination, _passed(traces=[asdict(trace) for trace in traces], limit=limit), content)


@cache.command("clear", cls=Command)
def clear_cache(format: Format = Plain.text, output: Output = None, overwrite: Overwrite = False) -> None:
    """Remove every cached trace that is not in use."""
    from eaglekit.report.formats.blocks import Line
    from eaglekit.trace.cache import shrink

    destination = _permitted(output, overwrite)
    removed = [str(path) for path in shrink(0)]
    _show(format, destination, _passed(removed=removed), [Line(f"Removed {len(removed)} traces.")])
