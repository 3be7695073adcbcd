"""The commands that give a report. Each only hands its arguments to the function of the same name."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import eaglekit
from eaglekit.cli import options
from eaglekit.cli.command import reporting
from eaglekit.cli.options import Engines, Trust, flag, recorded_taps
from eaglekit.findings import Code, EaglekitError
from eaglekit.recipe.options import Conversion, Decoding, Gates, Overrides, Prompts, Runtime, Serving, require
from eaglekit.recipe.unused import unused

if TYPE_CHECKING:
    from eaglekit.progress import Progress
    from eaglekit.report.record import Report

_MODEL = "A folder or a Hub id, optionally /subfolder and @revision."
_MEASURING: dict[str, Callable[..., object]] = {
    "serving": options.serving,
    "prompts": options.prompts,
    "decoding": options.decoding,
    "runtime": options.runtime,
}

Draft = Annotated[str, typer.Argument(help=_MODEL, metavar="DRAFT", show_default=False)]
Target = Annotated[str, flag("--target", help=_MODEL, metavar="TARGET")]
OptionalTarget = Annotated[str | None, flag("--target", help=_MODEL, metavar="TARGET")]
Trace = Annotated[Path | None, flag(help="Replay this trace; needs no target.", metavar="FILE")]


@reporting(overrides=options.overrides)
def inspect(draft: Draft, overrides: Overrides) -> "Report":
    """Say what a checkpoint is, and where each value came from."""
    return eaglekit.inspect(draft, overrides=overrides)


@reporting(overrides=options.overrides, serving=options.serving)
def check(
    draft: Draft,
    target: Target,
    overrides: Overrides,
    serving: Serving,
    engines: Engines = None,
    source: Annotated[str | None, flag(help="The drafter that it was made from, to compare.", metavar="DRAFT")] = None,
) -> "Report":
    """Say what each engine would get wrong, from configs and tensor headers."""
    return eaglekit.check(draft, target, engines=engines or (), overrides=overrides, serving=serving, source=source)


@reporting(conversion=options.conversion, overrides=options.overrides, serving=options.serving, prompts=options.prompts)
def convert(
    draft: Draft,
    out: Annotated[Path, typer.Argument(help="A new folder, or FILE.gguf.", metavar="OUT", show_default=False)],
    conversion: Conversion,
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    progress: "Progress",
    target: OptionalTarget = None,
    recipe: Annotated[Path | None, flag(help="Take options from a recipe; flags win.", metavar="FILE")] = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace an earlier output of eaglekit.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Print the plan and write nothing.")] = False,
) -> "Report":
    """Write a checkpoint that the chosen engines read correctly (vLLM by default)."""
    from eaglekit.recipe.file import Job, overlaid, read_recipe

    job, *others = read_recipe(recipe) if recipe else [Job()]
    require(not others, "convert takes a recipe of one drafter; `eaglekit run` takes a fleet.")
    if not (target := target or job.target):
        raise EaglekitError(Code.BAD_OPTION, "The target is not named.", "Pass --target.")
    averaging = job.convert.average_kv_heads or conversion.average_kv_heads
    report = eaglekit.convert(
        draft,
        out,
        target,
        options=overlaid(job.convert, conversion),
        overrides=overlaid(job.overrides, overrides),
        serving=overlaid(job.serving, serving),
        overwrite=overwrite,
        dry_run=dry_run,
        prompts=overlaid(job.prompts, prompts) if averaging else prompts,
        decoding=job.decoding,
        runtime=job.runtime,
        progress=progress,
    )
    if job.gates != Gates():
        return report.with_findings([unused("The recipe's gates are not applied: `eaglekit run` does that.")])
    return report


@reporting(gates=options.gates, **_MEASURING, overrides=options.overrides)
def validate(
    drafts: Annotated[list[str], flag("--draft", help=f"{_MODEL} Repeat it to rank several.", metavar="DRAFT")],
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    gates: Gates,
    progress: "Progress",
    target: OptionalTarget = None,
    engine: Annotated[str | None, flag("--engine", help="Measure this engine's reading.", metavar="ENGINE")] = None,
    live: Annotated[bool, flag("--live", help="Really decode, with and without the drafter.")] = False,
    trace: Trace = None,
    server: Annotated[str | None, flag(help="Compare with a running vLLM or SGLang.", metavar="URL")] = None,
) -> "Report":
    """Measure acceptance with the reference decoder, and gate on it."""
    return eaglekit.validate(
        target,
        drafts,
        engine=engine,
        live=live,
        trace=trace,
        server=server,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=decoding,
        runtime=runtime,
        gates=gates,
        progress=progress,
    )


@reporting(**_MEASURING, overrides=options.overrides_but_taps)
def record(
    target: Target,
    out: Annotated[Path, flag(help="The trace to write.", metavar="FILE")],
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    progress: "Progress",
    drafts: Annotated[list[str] | None, flag("--draft", help="Keep what this drafter reads.", metavar="DRAFT")] = None,
    taps: Annotated[str | None, flag(help="Boundaries to keep; `final` is EAGLE-1's.", metavar="IDS|all")] = None,
    server: Annotated[
        str | None, flag(help="Record through vLLM; if none runs, print its command.", metavar="URL")
    ] = None,
) -> "Report":
    """Record the target once, for any number of replays without it."""
    return eaglekit.record(
        target,
        out,
        drafts=drafts or (),
        taps=recorded_taps(taps),
        server=server,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=decoding,
        runtime=runtime,
        progress=progress,
    )


@reporting(**_MEASURING, overrides=options.overrides)
def diagnose(
    draft: Annotated[str, flag("--draft", help=_MODEL, metavar="DRAFT")],
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    progress: "Progress",
    target: OptionalTarget = None,
    trace: Trace = None,
    write_recipe: Annotated[Path | None, flag(help="Write the repair, for convert --recipe.", metavar="FILE")] = None,
) -> "Report":
    """Find out why acceptance is low, by replaying other readings of the same weights."""
    return eaglekit.diagnose(
        target,
        draft,
        trace=trace,
        write_recipe=write_recipe,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=decoding,
        runtime=runtime,
        progress=progress,
    )


@reporting()
def run(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.", metavar="RECIPE", show_default=False)],
    progress: "Progress",
    trust_remote_code: Trust = False,
) -> "Report":
    """Convert, check, validate and gate; put the output in place only if all pass."""
    return eaglekit.run(recipe, trust_remote_code=trust_remote_code, progress=progress)
