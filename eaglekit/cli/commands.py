"""The commands that give a report. Each only hands its arguments to the function of the same name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

import eaglekit
from eaglekit.cli import options
from eaglekit.cli.command import reporting
from eaglekit.cli.options import Engines, Overwrite, Samples, Trust, flag, recorded_taps
from eaglekit.findings import Code, EaglekitError
from eaglekit.options import (
    ANSWER_TOKENS,
    PROMPT_TOKENS,
    Conversion,
    Decoding,
    Gates,
    Overrides,
    Prompts,
    Runtime,
    Serving,
    require,
    unused,
)

if TYPE_CHECKING:
    from eaglekit.progress import Progress
    from eaglekit.report.record import Report

T = TypeVar("T")

_MODEL = "A folder or a Hub id, optionally /subfolder and @revision."
_MEASURING: dict[str, Callable[..., object]] = {
    "serving": options.serving_under_load,
    "prompts": options.prompts,
    "decoding": options.decoding,
    "runtime": options.runtime,
}

_TARGET = "A folder or a Hub id. Default: the one that the drafter names."
_TRACE = "Replay this file, or hf://OWNER/NAME/FILE; needs no target."

Draft = Annotated[str | None, typer.Argument(help=_MODEL, metavar="DRAFT", show_default=False)]
Drafts = Annotated[
    list[str] | None,
    typer.Argument(
        help=f"{_MODEL} Or a training run's folder, a draft model, or ngram.", metavar="DRAFT", show_default=False
    ),
]
DraftFlag = Annotated[str | None, flag("--draft", help="The drafter, if not given by position.", metavar="DRAFT")]
DraftFlags = Annotated[list[str] | None, flag("--draft", help="The same, as a flag. Repeatable.", metavar="DRAFT")]
Target = Annotated[str | None, flag("--target", help=_TARGET, metavar="TARGET")]
OneTree = Annotated[str | None, options.tree_flag("")]


def _either(by_position: T | None, by_flag: T | None, name: str) -> T | None:
    given = {each for each in (by_position, by_flag) if each is not None}
    require(len(given) < 2, f"Two are given, {by_position} and {name} {by_flag}, but this command takes one.")
    return given.pop() if given else None


def _drafter(by_position: str | None, by_flag: str | None) -> str:
    draft = _either(by_position, by_flag, "--draft")
    if draft is None:
        raise EaglekitError(Code.BAD_OPTION, "The drafter is not named.", "Give its folder or Hub id, or --draft.")
    return draft


def _with_tree(decoding: Decoding, tree: str | None) -> Decoding:
    return decoding if tree is None else replace(decoding, tree=options.tree_of(tree))


@reporting(overrides=options.overrides)
def inspect(overrides: Overrides, draft: Draft = None, draft_flag: DraftFlag = None) -> "Report":
    """Say what a checkpoint is, and where each value came from."""
    return eaglekit.inspect(_drafter(draft, draft_flag), overrides=overrides)


@reporting(overrides=options.overrides, serving=options.serving)
def check(
    overrides: Overrides,
    serving: Serving,
    drafts: Annotated[
        list[str] | None, typer.Argument(help=f"{_MODEL} Or several.", metavar="DRAFT", show_default=False)
    ] = None,
    draft_flags: DraftFlags = None,
    target: Target = None,
    engines: Engines = None,
    source: Annotated[str | None, flag(help="The drafter that it was made from, to compare.", metavar="DRAFT")] = None,
    k: Annotated[int | None, flag("-k", help=options.K_HELP)] = None,
) -> "Report":
    """Say what each engine would get wrong, or an upgrade would change, from configs and headers."""
    return eaglekit.check(
        [*(drafts or ()), *(draft_flags or ())] or _drafter(None, None),
        target,
        engines=engines or (),
        overrides=overrides,
        serving=serving,
        source=source,
        k=k,
    )


@reporting(conversion=options.conversion, overrides=options.overrides, serving=options.serving, prompts=options.prompts)
def convert(
    conversion: Conversion,
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    progress: "Progress",
    draft: Draft = None,
    out: Annotated[Path | None, typer.Argument(help="A new folder, or FILE.gguf.", metavar="OUT")] = None,
    draft_flag: DraftFlag = None,
    out_flag: Annotated[Path | None, flag("--out", help="The output, if not given by position.", metavar="OUT")] = None,
    target: Target = None,
    recipe: Annotated[Path | None, flag(help="Take options from a recipe; flags win.", metavar="FILE")] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Print the plan and write nothing.")] = False,
) -> "Report":
    """Write a checkpoint that the chosen engines read correctly (vLLM by default)."""
    from eaglekit.options import overlaid
    from eaglekit.recipe import Job, read_recipe

    job, *others = read_recipe(recipe) if recipe else [Job()]
    require(not others, "convert takes a recipe of one drafter; `eaglekit run` takes a fleet.")
    if draft_flag and draft and not (out or out_flag):  # the one word that is given by position
        out = Path(draft)
        draft = None
    averaging = job.convert.average_kv_heads or conversion.average_kv_heads
    report = eaglekit.convert(
        _drafter(draft, draft_flag),
        _either(out, out_flag, "--out"),
        job.target if target is None else target,
        options=overlaid(job.convert, conversion),
        overrides=overlaid(job.overrides, overrides),
        serving=overlaid(job.serving, serving),
        overwrite=overwrite or job.overwrite,
        dry_run=dry_run,
        prompts=overlaid(job.prompts, prompts) if averaging else prompts,
        decoding=job.decoding,
        runtime=job.runtime,
        progress=progress,
    )
    if job.gates != Gates():
        ignored = unused("The recipe's gates are not applied: `eaglekit run` does that.")
        return replace(report, findings=(*report.findings, ignored))
    return report


@reporting(gates=options.gates, **_MEASURING, overrides=options.overrides)
def validate(
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    gates: Gates,
    progress: "Progress",
    drafts: Drafts = None,
    draft_flags: DraftFlags = None,
    target: Annotated[list[str] | None, flag(help=f"{_TARGET} Repeat it to compare.", metavar="TARGET")] = None,
    engine: Annotated[str | None, flag("--engine", help="Measure this engine's reading.", metavar="ENGINE")] = None,
    as_trained: Annotated[bool, flag("--as-trained", help="Do not ask whether an engine serves the files.")] = False,
    live: Annotated[bool, flag("--live", help="Really decode, with and without the drafter.")] = False,
    trace: Annotated[list[str] | None, flag(help=f"{_TRACE} Repeat it to compare.", metavar="FILE")] = None,
    trees: Annotated[list[str] | None, options.tree_flag("Repeat it to compare.")] = None,
    server: Annotated[str | None, flag(help="Compare with a running vLLM or SGLang.", metavar="URL")] = None,
    samples: Samples = False,
) -> "Report":
    """Measure acceptance and gate on it, or compare checkpoints, targets or trees."""
    return eaglekit.validate(
        list(dict.fromkeys(target or ())) if len(trace or ()) < 2 else target,
        [*(drafts or ()), *(draft_flags or ())],
        engine=engine,
        as_trained=as_trained,
        live=live,
        samples=samples,
        trace=list(dict.fromkeys(trace or ())),
        trees=[options.tree_of(tree) for tree in trees or ()],
        server=server,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=decoding,
        runtime=runtime,
        gates=gates,
        distribute=True,
        progress=progress,
    )


@reporting(serving=options.serving_under_load)
def estimate(
    acceptance_length: Annotated[float, flag(help="The tokens that a pass of the target gives.")],
    serving: Serving,
    draft: Annotated[
        str | None,
        typer.Argument(
            help="A drafter, a draft model, ngram, or a model with an MTP head.", metavar="DRAFT", show_default=False
        ),
    ] = None,
    draft_flag: DraftFlag = None,
    target: Target = None,
    k: Annotated[int | None, flag("-k", help="The drafts in a round that gave that length.")] = None,
    tree: OneTree = None,
    prompt_tokens: Annotated[int, flag(help=f"In a typical prompt. Default: {PROMPT_TOKENS}.")] = PROMPT_TOKENS,
    answer_tokens: Annotated[int, flag(help=f"In a typical answer. Default: {ANSWER_TOKENS}.")] = ANSWER_TOKENS,
    min_speedup: options.MinSpeedup = None,
) -> "Report":
    """Estimate the speed-up on a GPU server under load, from configs and an acceptance length."""
    return eaglekit.estimate(
        _drafter(draft, draft_flag),
        target,
        acceptance_length=acceptance_length,
        k=k,
        tree=None if tree is None else options.tree_of(tree),
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        serving=serving,
        min_speedup=min_speedup,
    )


@reporting(**_MEASURING | {"serving": options.serving}, overrides=options.overrides_but_taps)
def record(
    out: Annotated[Path, flag(help="The trace to write.", metavar="FILE")],
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    progress: "Progress",
    drafts: Drafts = None,
    draft_flags: DraftFlags = None,
    target: Target = None,
    tree: OneTree = None,
    taps: Annotated[str | None, flag(help="Layer ids to keep; `final` is EAGLE-1's.", metavar="IDS|all")] = None,
    server: Annotated[
        str | None, flag(help="Record through vLLM; if none runs, print its command.", metavar="URL")
    ] = None,
    engine: Annotated[str | None, flag("--engine", help="Sample as it does. Default: vllm.", metavar="ENGINE")] = None,
    baseline: Annotated[Path | None, flag(help="Take the sampling of this JSON report.", metavar="REPORT")] = None,
    precision: options.Precision = None,
    dry_run: Annotated[bool, flag("--dry-run", help="Print the trace's size and the memory needed.")] = False,
    overwrite: Overwrite = False,
) -> "Report":
    """Record the target once, for any number of replays without it. It keeps what the drafters read."""
    return eaglekit.record(
        target,
        out,
        drafts=[*(drafts or ()), *(draft_flags or ())],
        taps=recorded_taps(taps),
        overwrite=overwrite,
        server=server,
        engine=engine,
        baseline=baseline,
        precision=precision,
        dry_run=dry_run,
        distribute=True,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=_with_tree(decoding, tree),
        runtime=runtime,
        progress=progress,
    )


@reporting(**_MEASURING, overrides=options.overrides)
def diagnose(
    overrides: Overrides,
    serving: Serving,
    prompts: Prompts,
    decoding: Decoding,
    runtime: Runtime,
    progress: "Progress",
    draft: Draft = None,
    draft_flag: DraftFlag = None,
    target: Target = None,
    trace: Annotated[str | None, flag(help=_TRACE, metavar="FILE")] = None,
    tree: OneTree = None,
    write_recipe: Annotated[Path | None, flag(help="Write the repair, for convert --recipe.", metavar="FILE")] = None,
    overwrite: Overwrite = False,
) -> "Report":
    """Find out why acceptance is low, by replaying other readings of the same weights."""
    return eaglekit.diagnose(
        target,
        _drafter(draft, draft_flag),
        trace=trace,
        write_recipe=write_recipe,
        overwrite=overwrite,
        overrides=overrides,
        serving=serving,
        prompts=prompts,
        decoding=_with_tree(decoding, tree),
        runtime=runtime,
        progress=progress,
    )


@reporting()
def run(
    recipe: Annotated[Path, typer.Argument(help="A YAML recipe.", metavar="RECIPE", show_default=False)],
    progress: "Progress",
    draft: Annotated[
        str | None, typer.Argument(help="In place of the recipe's.", metavar="DRAFT", show_default=False)
    ] = None,
    draft_flag: DraftFlag = None,
    target: Annotated[str | None, flag(help="In place of the recipe's.", metavar="TARGET")] = None,
    trust_remote_code: Trust = False,
    samples: Samples = False,
    overwrite: Overwrite = False,
) -> "Report":
    """Convert, check, validate and gate; if all pass, leave a folder that is ready for the Hub."""
    draft = _either(draft, draft_flag, "--draft")
    return eaglekit.run(
        recipe,
        draft=draft,
        target=target,
        trust_remote_code=trust_remote_code,
        samples=samples,
        overwrite=overwrite,
        progress=progress,
    )
