"""The parts of a report that describe its inputs, and what each engine makes of them."""

import os
from collections.abc import Iterable
from dataclasses import asdict

from eaglekit.engines.readers import launch_command
from eaglekit.engines.reading import Deployment, EngineReading, Launch, Verdict
from eaglekit.files.checkpoint import COMPANION_FILES
from eaglekit.files.dtypes import NAMES
from eaglekit.files.source import ModelName
from eaglekit.files.text import digest
from eaglekit.layouts.read import Trained
from eaglekit.report.record import DrafterSummary, EngineVerdict, TargetSummary, Value
from eaglekit.spec.attention import full_attention
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.stored import FROM_TENSORS
from eaglekit.spec.target import Target
from eaglekit.spec.weights import EMBEDDING, HEAD


def _taps(drafter: Drafter) -> object:
    if not drafter.method.tap_count:
        return "the target's final state"
    return list(drafter.method.taps) or "(2, N//2, N-3) for N target layers"


def _attention(drafter: Drafter) -> object:
    patterns = drafter.attention.patterns
    return "full" if patterns == full_attention(drafter.num_layers) else list(map(asdict, patterns))


def _owner(drafter: Drafter, table: str) -> str:
    return "own" if table in drafter.weights else "the target's"


def drafter_summary(trained: Trained, name: ModelName) -> DrafterSummary:
    drafter, source = trained.drafter, trained.checkpoint.source
    values = drafter.values() | {
        "taps": _taps(drafter),
        "rope": str(drafter.attention.rope),
        "attention": _attention(drafter),
        "biases": sorted(bias.removesuffix("_bias") for bias in drafter.biases),
        "embedding": _owner(drafter, EMBEDDING),
        "head": _owner(drafter, HEAD),
        "dtype": NAMES[drafter.dtype],
        "quantization": drafter.quantization.method if drafter.quantization else "none",
    }
    return DrafterSummary(
        name=os.fspath(name),
        revision=source.revision if source else None,
        layout=trained.layout.name,
        kind=drafter.method.kind,
        values={key: Value(value, drafter.sources.get(key, FROM_TENSORS)) for key, value in values.items()},
    )


def drafter_fingerprint(trained: Trained) -> str:
    source, checkpoint = trained.checkpoint.source, trained.checkpoint
    if source is None:
        return digest([checkpoint.config.values, None])
    companions = [file for file in COMPANION_FILES if file in source.files and file != "config.json"]
    return digest([checkpoint.config.values, [source.sha256(file) for file in (*checkpoint.files, *companions)]])


def target_summary(target: Target, recorded_revision: object = None) -> TargetSummary:
    revision = target.revision or recorded_revision
    return TargetSummary(
        name=target.name,
        revision=str(revision) if revision else None,
        model_type=target.model_type,
        layers=target.num_layers,
        width=target.hidden_size,
        vocabulary=target.vocab_size,
        quantization=target.quantization.method if target.quantization else None,
    )


def engine_verdicts(
    readings: Iterable[EngineReading], deployment: Deployment, launch: Launch
) -> tuple[EngineVerdict, ...]:
    def verdict_of(reading: EngineReading) -> EngineVerdict:
        is_fine = reading.verdict is Verdict.FINE
        return EngineVerdict(
            engine=reading.release.name,
            verdict=reading.verdict.value,
            codes=tuple(dict.fromkeys(finding.code.value for finding in reading.findings)),
            launch=launch_command(reading.release, deployment, launch) if is_fine else None,
        )

    return tuple(map(verdict_of, readings))
