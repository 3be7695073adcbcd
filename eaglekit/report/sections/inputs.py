"""The parts of a report that describe its inputs, and what each engine makes of them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial

from eaglekit.drafters.alternatives import Alternative, Lookup
from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.mtp.assistant import Assistant
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT, FROM_TENSORS
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD
from eaglekit.engines.alternatives import alternative_command
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.model_refs import Launch, ModelRef, launch_of, launch_of_alternative
from eaglekit.engines.mtp.launch import head_command
from eaglekit.engines.mtp.maths import served_maths
from eaglekit.engines.readers import launch_command
from eaglekit.engines.reading import EngineReading, Verdict
from eaglekit.engines.releases.release import Release
from eaglekit.io.privacy import in_hub_cache, public_name
from eaglekit.io.source import ModelName
from eaglekit.io.tensors import NAMES
from eaglekit.nn.patterns import full_attention, shown_causality
from eaglekit.report.record import DrafterSummary, EngineVerdict, Sections, TargetSummary, Value
from eaglekit.version import versions


def _aux_layers(drafter: Drafter) -> object:
    if not drafter.method.num_aux_layers:
        return "the target's final state"
    return list(drafter.method.aux_layers) or f"{drafter.method.default_aux_rule} for N target layers"


def _attention(drafter: Drafter) -> object:
    patterns = drafter.attention.patterns
    if isinstance(drafter.method, DFlash):
        windows = drafter.attention.windows
        return f"{f'windows {windows}' if any(windows) else 'full'}; blocks are {shown_causality(patterns)}"
    return "full" if patterns == full_attention(drafter.num_layers) else list(map(asdict, patterns))


def _owner(drafter: Drafter, table: str) -> str:
    return "own" if table in drafter.weights else "the target's"


def drafter_values(drafter: Drafter) -> dict[str, object]:
    values = drafter.values() | {
        "taps": _aux_layers(drafter),
        "rope": str(drafter.attention.rope),
        "attention": _attention(drafter),
        "biases": sorted(bias.removesuffix("_bias") for bias in drafter.biases),
        "embedding": _owner(drafter, EMBEDDING),
        "head": _owner(drafter, HEAD),
        "dtype": NAMES[drafter.dtype],
        "quantization": drafter.quantization.method if drafter.quantization else "none",
    }
    if isinstance(drafter.method, DFlash):
        values["block_size"] = drafter.method.block_size
    return values


def drafter_summary(trained: Trained, name: ModelName, named_target: str | None = None) -> DrafterSummary:
    drafter, source = trained.drafter, trained.checkpoint.source
    values = drafter_values(drafter)
    return DrafterSummary(
        name=os.fspath(name),
        revision=source.revision if source else None,
        layout=trained.layout.name,
        kind=drafter.method.kind,
        method=drafter.method.name,
        target=named_target,
        values={key: Value(value, drafter.sources.get(key, FROM_TENSORS)) for key, value in values.items()},
    )


def target_summary(target: Target) -> TargetSummary:
    return TargetSummary(
        name=target.name,
        revision=target.revision,
        model_type=target.model_type,
        layers=target.num_layers,
        width=target.hidden_size,
        vocabulary=target.vocab_size,
        quantization=target.quantization.method if target.quantization else None,
    )


def public_target(target: Target) -> TargetSummary:
    summary, cached = target_summary(target), in_hub_cache(target.name)
    return replace(summary, name=public_name(target.name), revision=cached[1] if cached else summary.revision)


def _engine_verdict(reading: EngineReading, command: Callable[[Release], str]) -> EngineVerdict:
    return EngineVerdict(
        engine=reading.release.name,
        verdict=reading.verdict.value,
        codes=tuple(dict.fromkeys(finding.code.value for finding in reading.findings)),
        launch=command(reading.release) if reading.verdict is Verdict.FINE else None,
    )


def engine_verdicts(
    readings: Iterable[EngineReading], drafter: Drafter, deployment: Deployment, launch: Launch
) -> tuple[EngineVerdict, ...]:
    command = partial(launch_command, drafter=drafter, deployment=deployment, launch=launch)
    return tuple(_engine_verdict(reading, command) for reading in readings)


def head_verdicts(
    readings: Iterable[EngineReading],
    head: Head,
    deployment: Deployment,
    model: ModelRef,
    best: Deployment | None = None,
) -> tuple[EngineVerdict, ...]:
    """The `best` deployment's k stands where a release takes it. A schedule could leave a head's modules uneven."""

    def command(release: Release) -> str:
        chosen = best if best and served_maths(release, head, best.k) else deployment
        chosen = replace(chosen, schedule=()) if head.layer_count > 1 else chosen
        return head_command(release, head, chosen, launch_of(deployment.target, model, model))

    return tuple(_engine_verdict(reading, command) for reading in readings)


def alternative_verdicts(
    readings: Iterable[EngineReading], alternative: Alternative, deployment: Deployment
) -> tuple[EngineVerdict, ...]:
    launch = launch_of_alternative(deployment.target, alternative)
    command = partial(alternative_command, alternative=alternative, deployment=deployment, launch=launch)
    return tuple(_engine_verdict(reading, command) for reading in readings)


def alternative_summary(alternative: Alternative) -> DrafterSummary:
    kind = alternative.name
    if isinstance(alternative, Lookup):
        values = {name: Value(length, "an option, or vLLM's default") for name, length in alternative.lengths.items()}
        return DrafterSummary(kind, None, layout="", kind=kind, values=values, method=kind)
    model = alternative.model
    values = {"layers": Value(model.num_layers, "its config"), "width": Value(model.hidden_size, "its config")}
    kind = "mtp" if isinstance(alternative, Assistant) else kind
    return DrafterSummary(model.name, model.revision, "transformers", kind=kind, values=values, method=alternative.name)


def head_summary(head: Head, maths: Maths | None = None, release: Release | None = None) -> DrafterSummary:
    """The `maths` are those of the `release`."""
    quantized = sum(head.modules.values())
    values = {
        "layers": Value(head.layer_count, next((f"config field {key}" for key in head.declared), FROM_DEFAULT)),
        "tensors": Value(len(head.tensors), FROM_TENSORS),
        "files": Value(head.shards, FROM_TENSORS),
        "quantized": Value(f"{quantized} of {len(head.modules)} modules", FROM_TENSORS),
    }
    if maths and release:
        values |= {flag: Value(is_on, f"as {release.name} runs it") for flag, is_on in asdict(maths).items()}
    layout = head.family.title if head.family else head.model.model_type
    return DrafterSummary(head.model.name, head.model.revision, layout, kind="mtp", values=values, method="mtp")


def head_sections(head: Head) -> Sections:
    return Sections(drafter=head_summary(head), target=target_summary(head.model), versions=versions())
