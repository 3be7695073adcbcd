"""Is this file one that eaglekit wrote? A seal settles it where the file has one. Otherwise its shape must."""

import json
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from eaglekit.files import limits
from eaglekit.files.checksums import is_intact, is_intact_file
from eaglekit.files.gguf import read_gguf
from eaglekit.files.source import Folder
from eaglekit.files.text import read_text
from eaglekit.findings import EaglekitError
from eaglekit.layouts.gguf import GGUF_KEY
from eaglekit.recipe.file import is_plain_repair
from eaglekit.report.record import Report

_VERDICT = r"\w+: (passed|failed|could not run or decide)"
# Each kind of text that --output or --report writes: how it begins, and how it ends.
_SHAPES = (
    (r"", _VERDICT),
    (rf"## eaglekit {_VERDICT}\n", r"(Versions|  - Fix): .*"),
    (rf"<!doctype html>\n.*<title>eaglekit {_VERDICT}<", r"</body></html>"),
    (r'<\?xml .*\n<testsuites name="eaglekit ', r"</testsuites>"),
    (r"EK\d{3} [a-z-]+\n", r"Fix: .*"),
    (r"\nCode +Name +Meaning", r"(EK\d{3}| {5}) .*"),
    (r"", r"\d+ traces in .* GB\.|Removed \d+ traces\."),
)
_REQUIRED_KEYS = {"schema_version", "passed", "findings"}
_KNOWN_KEYS = {*(each.name for each in fields(Report)), "rules", "traces", "limit", "removed"}


def _text(path: Path, limit: int) -> str:
    """Empty for a file that is not text."""
    with suppress(EaglekitError):
        return read_text(path, limit)
    return ""


def _is_our_json(text: str) -> bool:
    """A report, SARIF or one of our schemas."""
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        values = json.loads(text)
        if "runs" in values:
            return [run["tool"]["driver"]["name"] for run in values["runs"]] == ["eaglekit"]
        if "$defs" in values:
            return "Overrides" in values["$defs"] or "EngineVerdict" in values["$defs"]
        return isinstance(values, dict) and _REQUIRED_KEYS <= values.keys() <= _KNOWN_KEYS
    return False


def is_report(path: Path) -> bool:
    text = _text(path, limits.DATA_BYTES)
    if text.startswith("## eaglekit") and (intact := is_intact(text)) is not None:
        return intact
    last_line = text.rstrip("\n").rpartition("\n")[2]
    return _is_our_json(text) or any(re.match(start, text) and re.fullmatch(end, last_line) for start, end in _SHAPES)


def is_repair(path: Path) -> bool:
    text = _text(path, limits.RECIPE_BYTES)
    intact = is_intact(text)
    return is_plain_repair(path, text) if intact is None else intact


def is_trace(path: Path) -> bool:
    """Also one whose values are damaged: recording it again is the remedy."""
    from eaglekit.trace.format import has_trace_header

    return has_trace_header(path)


def is_gguf_drafter(path: Path) -> bool:
    with suppress(EaglekitError):
        _, metadata = read_gguf(Folder(path.parent, (path.name,)), path.name)
        return GGUF_KEY in metadata and is_intact_file(path) is not False
    return False
