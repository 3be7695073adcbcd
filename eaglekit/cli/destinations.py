"""The files that --report and --output name, held against everything else that the command reads and writes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from eaglekit.findings import EaglekitError
from eaglekit.io import limits
from eaglekit.io.access import Access, Kind, Output, drafter_kind, input_access, output_access, permit
from eaglekit.io.atomic import real_path
from eaglekit.io.text import read_text
from eaglekit.recipe import job_inputs, read_recipe, recipe_access
from eaglekit.report.formats.render import format_of, render, write_report
from eaglekit.report.record import Report

# The role of every parameter that names a path.
MODELS = ("draft", "drafts", "draft_flag", "draft_flags", "source", "target")
FILES = ("trace", "recipe", "prompt_file", "chat_template", "draft_config", "baseline")
OUTPUTS = ("out", "out_flag", "target_out", "write_recipe")
_MEASURING = ("validate", "diagnose", "run")

Arguments = Mapping[str, list[Any]]  # by parameter, every value that was given


def _recipe_access(command: str, recipe: Path, reports: list[Path]) -> Access:
    try:
        jobs = read_recipe(recipe)
    except EaglekitError:
        # The command will fail on it, and its report must not replace a baseline that the recipe names.
        with suppress(EaglekitError):
            text = read_text(recipe, limits.RECIPE_BYTES)
            return input_access(files=[path for path in reports if path.name in text])
        return Access()
    if command == "run":
        return recipe_access(recipe, jobs)
    access = Access()
    for job in jobs:
        access += job_inputs(job) + output_access(job.convert.target_out, Kind.FOLDER)
    return access


def command_access(command: str, arguments: Arguments, reports: list[Path]) -> Access:
    if command == "convert" and arguments.get("draft_flag") and not (arguments.get("out") or arguments.get("out_flag")):
        arguments = {**arguments, "draft": [], "out": arguments.get("draft", [])}  # the one word is the output

    def given(names: tuple[str, ...]) -> list[Any]:
        return [value for name in names for value in arguments.get(name, ())]

    set_values = [item.partition("=")[2] for item in given(("set_",))]  # a token list is named there
    access = input_access(models=given(MODELS), files=[*given(FILES), *filter(os.path.isfile, set_values)])
    for path in given(OUTPUTS):
        access += output_access(path, drafter_kind(path))
    for recipe in arguments.get("recipe", ()):
        if os.path.isfile(recipe):  # a pipe can be read only once
            access += _recipe_access(command, recipe, reports)
    return access


@dataclass(slots=True)
class Destinations:
    """Those that may be written get the report, even when it only says that another was refused."""

    permitted: list[tuple[Output, str]] = field(default_factory=list)
    refusals: list[EaglekitError] = field(default_factory=list)

    def write(self, report: Report) -> list[EaglekitError]:
        """Gives the refusal for each file that is kept after all, such as a measurement where this run has none."""
        is_measured = any(each.acceptance for each in (report, *(report.reports or ())))
        kept = []
        for output, format in self.permitted:
            output = replace(output, kind=Kind.MEASUREMENT if is_measured else Kind.REPORT)
            try:
                write_report(output, render(report, format), format)
            except EaglekitError as error:
                kept.append(error)
        return kept


def plan_destinations(command: str, arguments: Arguments) -> Destinations:
    destinations = Destinations()
    format = next((each.value for each in arguments.get("format", ())), "text")
    asked = [(path, format) for path in arguments.get("output", ())]
    for path in arguments.get("report", ()):
        try:
            asked.append((path, format_of(path)))
        except EaglekitError as error:
            destinations.refusals.append(error)
    asked = list({(real_path(path), format): (path, format) for path, format in asked}.values())
    access = command_access(command, arguments, [path for path, _ in asked])
    kind = Kind.MEASUREMENT if command in _MEASURING else Kind.REPORT
    outputs = [(Output(path, kind, overwrite=any(arguments.get("overwrite", ()))), format) for path, format in asked]
    access += Access(outputs=tuple(output for output, _ in outputs))
    for output, format in outputs:
        try:
            permit(access, only=output)
        except EaglekitError as error:
            destinations.refusals.append(error)
        else:
            destinations.permitted.append((output, format))
    return destinations
