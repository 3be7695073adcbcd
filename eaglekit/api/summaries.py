"""The parts of a report that describe its inputs."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace

from eaglekit.drafter import EMBEDDING, HEAD, Attention
from eaglekit.engines.reading import Deployment, Reading, Verdict
from eaglekit.files.checkpoint import COMPANION_FILES
from eaglekit.files.dtypes import NAMES
from eaglekit.files.source import Source
from eaglekit.files.text import digest
from eaglekit.findings import Finding
from eaglekit.layouts.geometry import TENSORS
from eaglekit.layouts.read import Trained
from eaglekit.report.record import DrafterSummary, EngineVerdict, TargetSummary, Value
from eaglekit.target import Target
from eaglekit.version import __version__

Model = str | os.PathLike[str]  # a folder or file, or a Hub id with an optional @revision

_COMMON = (
    *("layers", "width", "heads", "kv_heads", "head_dim", "intermediate", "vocabulary", "draft_vocabulary"),
    *("context", "eps", "activation", "logit_scale", "qk_norm"),
)
_EAGLE3 = ("target_width", "tap_count", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def versions(*packages: str) -> dict[str, str]:
    found = {"eaglekit": __version__, "python": platform.python_version()}
    for package in packages:
        from importlib import metadata

        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def drafter_summary(trained: Trained, name: Model) -> DrafterSummary:
    drafter, source = trained.drafter, trained.checkpoint.source
    values: dict[str, object] = {key: getattr(drafter, key) for key in _COMMON + _EAGLE3 * (drafter.kind == "eagle3")}
    extra = ("embedding_norm", "first_input_norm", "final_norm") if drafter.kind == "eagle" else ()
    values |= {key: True for key in extra if getattr(drafter, key)}
    taps = list(drafter.taps) or "(2, N//2, N-3) for N target layers"
    values |= {
        "taps": taps if drafter.tap_count else "the target's final state",
        "rope": str(drafter.rope),
        "attention": "full" if set(drafter.attention) == {Attention()} else list(map(asdict, drafter.attention)),
        "biases": sorted(drafter.biases),
        "embedding": "own" if EMBEDDING in drafter.weights else "the target's",
        "head": "own" if HEAD in drafter.weights else "the target's",
        "dtype": NAMES[drafter.dtype],
        "quantization": drafter.quantization.method if drafter.quantization else "none",
    }
    described = {key: Value(value, drafter.sources.get(key, TENSORS)) for key, value in values.items()}
    revision = source.revision if source else None
    return DrafterSummary(os.fspath(name), revision, trained.layout.name, drafter.kind, described)


def drafter_fingerprint(trained: Trained) -> str:
    source, checkpoint = trained.checkpoint.source, trained.checkpoint
    if source is None:
        return digest([checkpoint.config.values, None])
    companions = [file for file in COMPANION_FILES if file in source.files and file != "config.json"]
    return digest([checkpoint.config.values, [source.sha256(file) for file in (*checkpoint.files, *companions)]])


def target_summary(target: Target, revision: object = None) -> TargetSummary:
    revision = target.source.revision if target.source else revision
    method = target.quantization.method if target.quantization else None
    sizes = (target.layers, target.width, target.vocabulary)
    return TargetSummary(target.name, str(revision) if revision else None, target.model_type, *sizes, method)


def as_argument(path: Model) -> str:
    """A path that a command will not take for an option."""
    text = os.fspath(path)
    return os.path.join(".", text) if text.startswith("-") else text


def served_name(source: Source | None, name: Model) -> str:
    return source.name if source and source.revision else as_argument(name)


def engine_verdicts(
    readings: Iterable[Reading], deployment: Deployment, target_path: str, draft_path: str, k: int = 3
) -> tuple[EngineVerdict, ...]:
    return tuple(
        EngineVerdict(
            reading.profile.name,
            reading.verdict.value,
            tuple(dict.fromkeys(finding.code.value for finding in reading.findings)),
            reading.profile.launch(deployment, target_path, draft_path, k) if reading.verdict is Verdict.FINE else None,
        )
        for reading in readings
    )


def tagged(findings: Iterable[Finding], name: str) -> list[Finding]:
    """A child report's findings, for its parent."""
    return [replace(finding, message=f"{name}: {finding.message}") for finding in findings]
