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
    local_paths,
    target_summary,
    versions,
)
from eaglekit.conversion.apply import MANIFEST, MANIFEST_VERSION, is_ours, write_drafter, write_overlay
from eaglekit.conversion.plan import Plan, confirm, plan_conversion
from eaglekit.conversion.work import Refusal
from eaglekit.decode.counters import length_of
from eaglekit.decode.settings import Progress, silent
from eaglekit.engines.profiles import select_profiles
from eaglekit.engines.reading import Profile
from eaglekit.files.atomic import Stage, refuse_overlap, remove, staged
from eaglekit.files.text import json_bytes
from eaglekit.findings import Code, EaglekitError, Finding, errors
from eaglekit.layouts.read import Trained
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


def _check_free(place: Path, *, overwrite: bool) -> None:
    if not os.path.lexists(place):
        return
    if not overwrite:
        fix = "Choose a new path, or pass --overwrite to replace an earlier output of eaglekit."
        raise EaglekitError(Code.BAD_OUTPUT, f"The output {place} already exists.", fix)
    if not is_ours(place):
        message = f"The output {place} already exists, and eaglekit did not write it, so it is not overwritten."
        raise EaglekitError(Code.BAD_OUTPUT, message, "Choose a new path, or remove it yourself.")


def _check_places(request: Request, profiles: tuple[Profile, ...], manifest: bytes | None = None) -> None:
    """An overlay with this very `manifest` may stand already: a run was killed before its drafter was in place."""
    inputs = local_paths(request.draft, request.target, request.overrides.config)
    overlay = request.options.target_out
    for place, other in ((request.out, overlay), (overlay, request.out)):
        if place:
            refuse_overlap(place, [*inputs, *filter(None, [other])])
            left = (
                place is overlay
                and (place / MANIFEST).is_file()
                and manifest in (None, (place / MANIFEST).read_bytes())
            )
            _check_free(place, overwrite=request.overwrite or left)
    only_gguf = [profile.engine for profile in profiles] == ["llamacpp"] and not request.options.layout
    require(only_gguf or request.out.suffix != ".gguf", "An output named *.gguf needs --engine llamacpp alone.")


def _manifest(request: Request, trained: Trained, target: Target, plan: Plan, findings: tuple[Finding, ...]) -> bytes:
    """Its launch commands run from inside the folder, so that equal inputs give equal bytes wherever they go."""
    source, overlay = trained.checkpoint.source, request.options.target_out
    target_path = target.name if target.source and target.source.revision else os.path.abspath(target.name)
    target_path = os.path.relpath(overlay, request.out) if overlay and plan.target_changes else target_path
    launches = engine_verdicts(plan.readings, plan.deployment, target_path, ".", request.k)
    options = {
        "overrides": request.overrides,
        "serving": request.serving,
        "convert": replace(request.options, target_out=None),
    }
    return json_bytes(
        {
            "version": MANIFEST_VERSION,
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
    )


def _write(
    request: Request, trained: Trained, plan: Plan, manifest: bytes, stage: Stage, overlay: Stage | None
) -> list[Finding]:
    """Write, then read the files back as trained and as each engine would. Gives whatever error that shows."""
    write_drafter(stage.path, plan.output, trained.checkpoint.source, request.options.max_shard_bytes)
    (stage.path / MANIFEST).write_bytes(manifest)
    target = plan.deployment.target
    if overlay and target.source:
        write_overlay(overlay.path, target.source, plan.target_changes)
        (overlay.path / MANIFEST).write_bytes(manifest)
        target = open_target(overlay.path, request.serving.hf_overrides)
    written, findings = open_drafter(stage.path, Overrides(), target)
    deployment = replace(plan.deployment, trained=written.drafter, target=target)
    findings += confirm(written.checkpoint, deployment, [reading.profile for reading in plan.readings], sample=True)[1]
    if request.out.suffix == ".gguf":
        single = (stage.path / "model.gguf").rename(stage.work / "single")
        remove(stage.path)
        single.rename(stage.path)
    return errors(findings)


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
    profiles, notes = select_profiles(options.engines or (() if options.layout else ("vllm",)))
    _check_places(request, profiles)
    target = open_target(request.target, request.serving.hf_overrides)
    trained, findings = open_drafter(request.draft, request.overrides, target, download=not request.dry_run)
    report = Report(
        command="convert",
        name=str(request.draft),
        findings=tuple(f for f in findings if unrepaired(findings) or f.code not in _SETTLED),
        drafter=drafter_summary(trained, request.draft),
        target=target_summary(target),
        notes=tuple(notes),
        versions=versions(),
    )
    with ExitStack() as stack:
        try:
            plan = plan_conversion(trained, target, profiles, options, request.serving) if report.passed else None
            report = _planned(request, plan, report) if plan else report
            stages = []
            if plan and report.passed and not request.dry_run:
                places = [request.out, *([options.target_out] if options.target_out and plan.target_changes else [])]
                locked = {place: stack.enter_context(staged(place)) for place in sorted(places, key=os.path.abspath)}
                stages = [locked[place] for place in places]
                manifest = _manifest(request, trained, target, plan, report.findings)
                _check_places(request, profiles, manifest)  # again: another run may have finished while this one waited
                failures = _write(request, trained, plan, manifest, stages[0], next(iter(stages[1:]), None))
                report = replace(report, findings=(*report.findings, *failures))
        except Refusal as refusal:
            report = replace(report, findings=(*report.findings, refusal.finding), engines=None)
        except EaglekitError as error:
            if error.finding.code is not Code.NOT_FINITE:
                raise
            report = replace(report, findings=(*report.findings, error.finding), engines=None)

        def commit() -> Report:
            for stage in reversed(stages):  # the drafter last: once it is there, so is its overlay
                stage.commit()
            return replace(report, conversion=report.conversion and replace(report.conversion, written=True))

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
    request = Request(draft, Path(out), target, options, overrides, serving, overwrite, dry_run, decoding.k)
    with staged_conversion(request) as converted:
        if not converted.commit or not converted.draft:
            return converted.report
        lengths: dict[str, float | None] = {}
        if options.average_kv_heads and any(finding.code is Code.LOSSY for finding in converted.report.findings):
            from eaglekit.api.validation import validate

            for when, model, given in (("before", draft, overrides), ("after", converted.draft, Overrides())):
                measured = validate(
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
