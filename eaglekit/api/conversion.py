"""The convert command, and the staged conversion that `run` measures before putting it in place."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eaglekit.api.static import open_drafter
from eaglekit.api.summaries import (
    Model,
    as_argument,
    drafter_summary,
    engine_verdicts,
    target_summary,
    versions,
)
from eaglekit.api.unused import unused_in_converting
from eaglekit.conversion.apply import MANIFEST, write_drafter, write_overlay
from eaglekit.conversion.plan import Plan, confirm, plan_conversion
from eaglekit.conversion.work import Refusal
from eaglekit.decode.counters import length_of
from eaglekit.engines.profiles import select_profiles
from eaglekit.engines.reading import Profile
from eaglekit.files.atomic import Stage, real_path, remove, staged
from eaglekit.files.text import Json
from eaglekit.findings import Code, EaglekitError, Finding, errors, naming
from eaglekit.layouts.read import Trained
from eaglekit.outputs.access import (
    Access,
    Kind,
    Output,
    drafter_kind,
    permit,
    reading,
    refuse_conflicts,
    refuse_loss,
    writing,
)
from eaglekit.outputs.folders import has_same_manifest, make_way, write_manifest
from eaglekit.progress import Progress, silent
from eaglekit.prompts.read import prompt_file
from eaglekit.recipe.file import changed_values
from eaglekit.recipe.options import Conversion, Decoding, Overrides, Prompts, Runtime, Serving, require
from eaglekit.report.record import ConversionSummary, Report
from eaglekit.rules.drafter import REPAIRED, unrepaired
from eaglekit.target import Target, open_target
from eaglekit.version import __version__

_SETTLED = (*REPAIRED, Code.LAYER_COUNT, Code.TIED_HEAD, Code.VOCABULARY_PADDED)  # the plan's steps put these right


@dataclass(frozen=True, slots=True)
class Converted:
    """A conversion that is written but not yet in place. `draft` is None when there is nothing to put there."""

    report: Report
    draft: Path | None = None
    target: Path | None = None
    commit: Callable[[], Report] | None = None


@dataclass(frozen=True, slots=True)
class Request:
    draft: Model
    out: Path
    target: Model
    options: Conversion
    overrides: Overrides
    serving: Serving
    overwrite: bool
    dry_run: bool = False
    k: int = 3
    prompts: Prompts = Prompts()


def _profiles(options: Conversion) -> tuple[tuple[Profile, ...], list[str]]:
    return select_profiles(options.engines or (() if options.layout else ("vllm",)))


def _is_only_gguf(options: Conversion) -> bool:
    return [profile.engine for profile in _profiles(options)[0]] == ["llamacpp"] and not options.layout


def _access(request: Request) -> Access:
    overlay = request.options.target_out
    access = reading(models=(request.draft, request.target), files=[request.overrides.config])
    access += writing(request.out, drafter_kind(request.out), overwrite=request.overwrite)
    # A killed run may have left its overlay. Whether that is this very one shows once it is written again.
    is_ours = bool(overlay) and os.path.isfile(Path(overlay or "", MANIFEST))
    return access + writing(overlay, Kind.FOLDER, overwrite=request.overwrite or is_ours)


def _manifest(request: Request, trained: Trained, target: Target, plan: Plan, findings: tuple[Finding, ...]) -> Json:
    """Its launch commands run from inside the folder, so that equal inputs give equal bytes wherever they go."""
    source, overlay = trained.checkpoint.source, request.options.target_out
    target_path = target.name if target.source and target.source.revision else os.path.abspath(target.name)
    if overlay and plan.target_changes:
        target_path = os.path.relpath(real_path(overlay), real_path(request.out))
    launches = engine_verdicts(plan.readings, plan.deployment, target_path, ".", request.k)
    options = {
        "overrides": request.overrides,
        "serving": request.serving,
        "convert": replace(request.options, target_out=None),
    }
    return {
        "eaglekit": __version__,
        "source": {
            "name": source and source.name,
            "revision": source and source.revision,
            "layout": trained.layout.name,
        },
        "target": asdict(target_summary(target)),
        "recipe": {name: changed_values(record) for name, record in options.items()},
        "changes": [asdict(step) for step in plan.steps],
        "tensors": plan.tensors,
        "warnings": [f"{finding.code} {finding.message}" for finding in findings if finding.severity == "warning"],
        "launch": {verdict.engine: verdict.launch for verdict in launches},
    }


def _write(
    request: Request, trained: Trained, plan: Plan, manifest: Json, stage: Stage, overlay: Stage | None
) -> list[Finding]:
    """Write, then read the files back as trained and as each engine would. Gives whatever error that shows."""
    checksums = write_drafter(stage.path, plan.output, trained.checkpoint.source, request.options.max_shard_bytes)
    write_manifest(stage.path, manifest, checksums)
    target = plan.deployment.target
    if overlay and target.source:
        write_overlay(overlay.path, target.source, target, plan.target_changes)
        write_manifest(overlay.path, manifest, {})
        target = open_target(overlay.path, request.serving.hf_overrides)
    written, findings = open_drafter(stage.path, Overrides(), target)
    deployment = replace(plan.deployment, trained=written.drafter, target=target)
    findings += confirm(written.checkpoint, deployment, [reading.profile for reading in plan.readings], sample=True)[1]
    if request.out.suffix == ".gguf":
        single = (stage.path / "model.gguf").rename(stage.work / "single")
        remove(stage.path)
        single.rename(stage.path)
    return errors(findings)


def _put_in_place(stages: list[Stage], *, overwrite: bool) -> list[str]:
    """The drafter's stage comes first. Gives a note for each of the user's files that stays in place of ours."""
    notes = []
    replaced: list[set[str]] = []
    for stage in stages:  # again, since another run or the user may have been there meanwhile
        kind = Kind.FOLDER if stage.path.is_dir() else Kind.GGUF
        left_by_a_kill = stage is not stages[0] and has_same_manifest(stage.path, stage.destination)
        if kind is Kind.GGUF or not (overwrite or left_by_a_kill):
            refuse_loss(Output(stage.destination, kind, overwrite))
        ours, theirs = make_way(stage.path, stage.destination) if kind is Kind.FOLDER else (set(), [])
        replaced.append(ours)
        notes += [f"{stage.destination / name} is kept as it is: it is not as eaglekit wrote it." for name in theirs]
    # The drafter goes last: once it is there, so is its overlay.
    for stage, ours in reversed(list(zip(stages, replaced, strict=True))):
        stage.commit(ours)
    return notes


def _planned(request: Request, plan: Plan, report: Report) -> Report:
    overlay = request.options.target_out if plan.target_changes else None
    target = replace(plan.deployment.target, source=None) if overlay else plan.deployment.target
    paths = as_argument(overlay or target.name), as_argument(request.out)
    unneeded = request.options.target_out and not overlay
    return replace(
        report,
        findings=(*report.findings, *plan.findings),
        engines=engine_verdicts(plan.readings, replace(plan.deployment, target=target), *paths, request.k) or None,
        conversion=ConversionSummary(
            str(request.out), str(overlay) if overlay else None, False, plan.steps, plan.tensors
        ),
        notes=(*report.notes, *(["The target needs no change, so no overlay is written."] if unneeded else [])),
    )


@contextmanager
def staged_conversion(request: Request) -> Iterator[Converted]:
    options = request.options
    profiles, notes = _profiles(options)
    permit(_access(request), dry_run=request.dry_run)
    require(
        _is_only_gguf(options) or request.out.suffix != ".gguf", "An output named *.gguf needs --engine llamacpp alone."
    )
    target = open_target(request.target, request.serving.hf_overrides)
    trained, findings = open_drafter(request.draft, request.overrides, target, download=not request.dry_run)
    unused = unused_in_converting(options, request.prompts, only_gguf=_is_only_gguf(options))
    report = Report(
        command="convert",
        name=str(request.draft),
        findings=(*(f for f in findings if unrepaired(findings) or f.code not in _SETTLED), *unused),
        drafter=drafter_summary(trained, request.draft),
        target=target_summary(target),
        notes=tuple(notes),
        versions=versions(),
    )
    with ExitStack() as stack:
        try:
            with naming(trained.checkpoint.name, target.name):
                plan = plan_conversion(trained, target, profiles, options, request.serving) if report.passed else None
            report = _planned(request, plan, report) if plan else report
            stages = []
            if plan and report.passed and not request.dry_run:
                places = [request.out, *([options.target_out] if options.target_out and plan.target_changes else [])]
                locked = {place: stack.enter_context(staged(place)) for place in sorted(places, key=real_path)}
                stages = [locked[place] for place in places]
                manifest = _manifest(request, trained, target, plan, report.findings)
                failures = _write(request, trained, plan, manifest, stages[0], next(iter(stages[1:]), None))
                report = replace(report, findings=(*report.findings, *failures))
        except Refusal as refusal:
            report = replace(report, findings=(*report.findings, refusal.finding), engines=None)
        except EaglekitError as error:
            if error.finding.code is not Code.NOT_FINITE:
                raise
            report = replace(report, findings=(*report.findings, error.finding), engines=None)

        def commit() -> Report:
            kept = _put_in_place(stages, overwrite=request.overwrite)
            conversion = report.conversion and replace(report.conversion, written=True)
            return replace(report, conversion=conversion, notes=(*report.notes, *kept))

        if report.passed and not request.dry_run:
            yield Converted(report, stages[0].path, stages[1].path if stages[1:] else None, commit)
        else:
            yield Converted(report)


def convert(
    draft: Model,
    out: str | os.PathLike[str],
    target: Model,
    *,
    options: Conversion = Conversion(),
    overrides: Overrides = Overrides(),
    serving: Serving = Serving(),
    overwrite: bool = False,
    dry_run: bool = False,
    prompts: Prompts = Prompts(),
    decoding: Decoding = Decoding(),
    runtime: Runtime = Runtime(),
    progress: Progress = silent,
) -> Report:
    """Write a checkpoint that every chosen engine reads as the drafter that was trained, or nothing at all.
    `prompts`, `decoding` and `runtime` serve the measurement around averaged kv heads."""
    request = Request(
        draft, Path(out), target, options, overrides, serving, overwrite, dry_run, decoding.depth, prompts
    )
    refuse_conflicts(_access(request) + reading(files=[prompt_file(prompts)]))
    with staged_conversion(request) as converted:
        if not converted.commit or not converted.draft:
            return converted.report
        lengths: dict[str, float | None] = {}
        if options.average_kv_heads and any(finding.code is Code.LOSSY for finding in converted.report.findings):
            from eaglekit.api.validation import validate_alone

            for when, model, given in (("before", draft, overrides), ("after", converted.draft, Overrides())):
                measured = validate_alone(
                    target,
                    model,
                    overrides=given,
                    serving=serving,
                    prompts=prompts,
                    decoding=decoding,
                    runtime=runtime,
                    progress=progress,
                ).acceptance
                lengths[f"acceptance_length_{when}"] = length_of(measured)
        report = converted.commit()
        return replace(report, conversion=report.conversion and replace(report.conversion, **lengths))  # type: ignore[arg-type]
