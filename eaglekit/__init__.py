"""Convert and validate speculative drafters. Names load on first use, so that importing this costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

from eaglekit.version import __version__

if TYPE_CHECKING:
    from eaglekit.api.check import check
    from eaglekit.api.convert import convert
    from eaglekit.api.diagnose import diagnose
    from eaglekit.api.estimate import estimate
    from eaglekit.api.inspect import inspect
    from eaglekit.api.record import record
    from eaglekit.api.reference import explain, schema
    from eaglekit.api.run import run
    from eaglekit.api.validate import validate
    from eaglekit.findings import Code, EaglekitError, Finding
    from eaglekit.measure.metrics import Acceptance
    from eaglekit.options import Conversion, Decoding, Gates, Overrides, Prompts, Runtime, Serving, Tree
    from eaglekit.report.formats.render import render
    from eaglekit.report.record import Report

_COMMANDS = ("check", "convert", "diagnose", "estimate", "inspect", "record", "run", "validate")
_HOMES = {
    **{f"api.{name}": (name,) for name in _COMMANDS},
    "api.reference": ("explain", "schema"),
    "findings": ("Code", "EaglekitError", "Finding"),
    "measure.metrics": ("Acceptance",),
    "options": ("Conversion", "Decoding", "Gates", "Overrides", "Prompts", "Runtime", "Serving", "Tree"),
    "report.formats.render": ("render",),
    "report.record": ("Report",),
}

__all__ = [
    "Acceptance", "Code", "Conversion", "Decoding", "EaglekitError", "Finding", "Gates", "Overrides", "Prompts",
    "Report", "Runtime", "Serving", "Tree", "__version__", "check", "convert", "diagnose", "estimate", "explain",
    "inspect", "record", "render", "run", "schema", "validate",
]  # fmt: skip


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"eaglekit.{home}"), name)
    raise AttributeError(f"module 'eaglekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
