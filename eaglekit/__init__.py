"""Convert and validate speculative drafters. Names load on first use, so that importing this costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

from eaglekit.version import __version__

if TYPE_CHECKING:
    from eaglekit.api.conversion import convert
    from eaglekit.api.diagnosing import diagnose
    from eaglekit.api.recording import record
    from eaglekit.api.running import run
    from eaglekit.api.schemas import schema
    from eaglekit.api.static import check, explain, inspect
    from eaglekit.api.validation import validate
    from eaglekit.findings import Code, EaglekitError, Finding
    from eaglekit.measure.counters import Acceptance
    from eaglekit.recipe.options import Conversion, Decoding, Gates, Overrides, Prompts, Runtime, Serving, Tree
    from eaglekit.report.formats import render
    from eaglekit.report.record import Report

_HOMES = {
    "api.conversion": ("convert",),
    "api.diagnosing": ("diagnose",),
    "api.recording": ("record",),
    "api.running": ("run",),
    "api.schemas": ("schema",),
    "api.static": ("check", "explain", "inspect"),
    "api.validation": ("validate",),
    "findings": ("Code", "EaglekitError", "Finding"),
    "measure.counters": ("Acceptance",),
    "recipe.options": ("Conversion", "Decoding", "Gates", "Overrides", "Prompts", "Runtime", "Serving", "Tree"),
    "report.formats": ("render",),
    "report.record": ("Report",),
}

__all__ = [
    "Acceptance", "Code", "Conversion", "Decoding", "EaglekitError", "Finding", "Gates", "Overrides", "Prompts",
    "Report", "Runtime", "Serving", "Tree", "__version__", "check", "convert", "diagnose", "explain", "inspect",
    "record", "render", "run", "schema", "validate",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"eaglekit.{home}"), name)
    raise AttributeError(f"module 'eaglekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
