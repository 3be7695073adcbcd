"""Choose where a trace comes from."""

import os
from pathlib import Path

from eaglekit.drafters.spec.target import open_target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.source import ModelName
from eaglekit.options import Options
from eaglekit.progress import Progress
from eaglekit.recording.local import CachedTarget, LocalTarget
from eaglekit.recording.source import TraceSource
from eaglekit.recording.trace_file import TraceFile


def _local_target(target: ModelName | None, options: Options, progress: Progress) -> LocalTarget:
    if target is None:
        raise EaglekitError(Code.BAD_OPTION, "There is nothing to measure on.", "Give --target, or a --trace.")
    source = CachedTarget if options.runtime.cache else LocalTarget
    return source(open_target(target, options.serving.hf_overrides), options, progress)


def trace_source(
    target: ModelName | None, trace: str | os.PathLike[str] | None, *, options: Options, progress: Progress
) -> TraceSource:
    if trace is not None:
        return TraceFile(Path(trace), target, options)
    return _local_target(target, options, progress)
