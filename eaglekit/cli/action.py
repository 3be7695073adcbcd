"""The GitHub Action's one step: `validate`, or a recipe, with the inputs as its options.

Whatever fails, the reports and the summary are this run's.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import eaglekit
from eaglekit.cli.command import Parsed, run_reporting
from eaglekit.cli.options import recorded_taps, tree_of
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.options import overlaid, require
from eaglekit.progress import Progress

if TYPE_CHECKING:
    from eaglekit.recipe import Job
    from eaglekit.report.record import Report

_SUFFIXES = ("json", "md", "xml", "sarif", "html")
_FLAGS = (
    "draft",
    "target",
    "trace",
    "engine",
    "prompts",
    "limit",
    "max-new-tokens",
    "min-acceptance-length",
    "baseline",
)
_RECORDING_GROUPS = ("overrides", "serving", "prompts", "decoding", "runtime")
_UsageError: Any = typer.BadParameter.__base__  # click's, or that of typer's own copy of click

Given = dict[str, Any]  # the arguments of the `validate` command, with each group of options as its record


def _input(name: str) -> str | None:
    """GitHub passes an input that was left out as empty text."""
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}") or None


def _append(variable: str, text: str) -> None:
    """GitHub names a file for each thing that a step hands back."""
    with open(os.environ.get(variable) or os.devnull, "a", encoding="utf-8") as file:
        file.write(text)


def _parse(context: Any) -> Parsed:
    """By `validate`'s own parser, but without --help, which would pass the gate."""
    flags = {name: f"--{name}" for name in _FLAGS} | {"k": "-k"}
    words = [word for name, flag in flags.items() if (value := _input(name)) for word in (flag, value)]
    command = context.parent.command.get_command(context, "validate")
    try:
        words += shlex.split((_input("args") or "").replace("\\\n", ""))
        parsed: Parsed = command.invoke(command.make_context("validate", words, obj=Parsed, help_option_names=[]))
    except (ValueError, _UsageError) as error:
        reason = error.format_message() if isinstance(error, _UsageError) else f"In args: {error}."
        raise EaglekitError(Code.BAD_OPTION, reason, "Correct the Action's inputs.") from error
    return parsed


def _drafts(given: Given) -> list[str]:
    return [*(given["drafts"] or ()), *(given["draft_flags"] or ())]


def _record_taps(given: Given) -> "Report":
    """`validate` itself keeps only the layers that it reads."""
    from eaglekit.io.text import digest
    from eaglekit.trace.cache import trace_path

    require(len(given["target"] or ()) == 1, "The input taps needs one target.")
    require(not given["gates"].may_stop, "The input taps records every prompt, so the run cannot stop early.")
    path = trace_path(digest("taps"))
    recorded = eaglekit.record(
        given["target"][0],
        path,
        drafts=_drafts(given),
        taps=recorded_taps(_input("taps")),
        engine=given["engine"],
        baseline=given["gates"].baseline,
        overwrite=True,
        progress=given["progress"],
        **{name: given[name] for name in _RECORDING_GROUPS},
    )
    if recorded.trace:
        path.touch()  # as the cache marks a trace that it has used
    return recorded


def _validate(validate: "partial[Report]") -> "Report":
    given = validate.keywords
    require(given["target"] or given["trace"], "The inputs target, trace and recipe are all empty.")
    if not given["as_trained"]:
        validate = partial(validate, gates=replace(given["gates"], require_engine=True))
    if given["trace"] or not _input("taps"):
        return validate()
    recorded = _record_taps(given)
    return validate(trace=[recorded.name]) if recorded.trace else recorded


def _only(values: list[str] | None, name: str) -> Any:
    require(len(values or ()) <= 1, f"A recipe takes one {name}.")
    return values[0] if values else None


def _with_options(job: "Job", given: Given) -> "Job":
    job = replace(job, **{name: overlaid(getattr(job, name), given[name]) for name in (*_RECORDING_GROUPS, "gates")})
    if tree := _only(given["trees"], "tree"):
        job = replace(job, decoding=replace(job.decoding, tree=tree_of(tree)))
    if given["engine"]:
        job = replace(job, convert=replace(job.convert, engines=(given["engine"],)))
    trace = _only(given["trace"], "trace") or job.trace
    return replace(job, trace=trace, as_trained=given["as_trained"] or job.as_trained)


def _run_recipe(path: Path, given: Given, *, overwrite: bool) -> "Report":
    from eaglekit.api.run import run_jobs, with_models
    from eaglekit.recipe import read_recipe

    others = {"--live": given["live"], "--server": given["server"], "the input taps": _input("taps")}
    unsupported = listing(name for name, value in others.items() if value)
    require(not unsupported, f"A recipe does not take {unsupported}.")
    jobs = with_models(read_recipe(path), _only(_drafts(given), "drafter"), _only(given["target"], "target"))
    return run_jobs(
        path,
        [_with_options(job, given) for job in jobs],
        trust_remote_code=given["runtime"].trust_remote_code,
        samples=given["samples"],
        overwrite=overwrite,
        progress=given["progress"],
    )


@contextmanager
def _caching() -> Iterator[None]:
    """Tells the next step whether the cache has changed, and leaves in it only the traces that this run used."""
    from eaglekit.trace import cache

    def files() -> dict[str, int]:
        return {str(path): path.stat().st_ino for path in cache.trace_folder().glob("*.safetensors")}

    restored, restored_files = cache.list_traces(), files()
    try:
        yield
    finally:
        if used := [each for each in cache.list_traces() if each not in restored]:
            cache.shrink(sum(each.bytes for each in used))
            is_reused = all(each.target for each in used) and files().items() <= restored_files.items()
            _append("GITHUB_OUTPUT", f"reused={is_reused}\n")


def _measure(parsed: Parsed | EaglekitError, progress: Progress) -> "Report":
    if isinstance(parsed, EaglekitError):
        raise parsed
    validate = parsed.bind(progress)
    with _caching():
        if recipe := _input("recipe"):
            return _run_recipe(Path(recipe), validate.keywords, overwrite=any(parsed.arguments["overwrite"]))
        return _validate(validate)


def action(context: typer.Context, cache: Path) -> None:
    """Validate with the inputs of action.yml, and keep traces in this folder."""
    os.environ["EAGLEKIT_CACHE"] = str(cache)
    if token := _input("hf-token"):
        os.environ["HF_TOKEN"] = token
    parsed: Parsed | EaglekitError
    try:
        parsed = _parse(context)
        arguments = dict(parsed.arguments)
    except EaglekitError as error:
        parsed = error
        # Any word of args may name a baseline, which the report of this error must not replace.
        words = re.split(r"""[\s='"]+""", _input("args") or "")
        arguments = {"baseline": [_input("baseline"), *filter(os.path.isfile, words)]}
    recipe, reports = _input("recipe"), Path(_input("reports") or "eaglekit-reports")
    arguments["recipe"] = [Path(recipe)] if recipe else []
    arguments["overwrite"] = [True]
    arguments["report"] = [*arguments.get("report", ()), *(reports / f"report.{suffix}" for suffix in _SUFFIXES)]
    report = run_reporting("run" if recipe else "validate", arguments, partial(_measure, parsed))
    _append("GITHUB_STEP_SUMMARY", eaglekit.render(report, "markdown"))
    _append("GITHUB_OUTPUT", f"acceptance-length={report.acceptance.acceptance_length if report.acceptance else ''}\n")
    raise typer.Exit(report.exit_code)
