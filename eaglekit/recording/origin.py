"""Choose where a trace comes from."""

from dataclasses import asdict, dataclass

from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.source import ModelName
from eaglekit.options import Options
from eaglekit.progress import Progress
from eaglekit.recording.local import CachedTarget, LocalTarget
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.source import TraceSource
from eaglekit.recording.trace_file import TraceFile
from eaglekit.sampling import RANGES
from eaglekit.trace.identity import recorded_flags
from eaglekit.trace.records import Trace


@dataclass(frozen=True, slots=True)
class Origin:
    """A target, or a given trace of it. Nothing has run yet, so that drafters can be checked against it first."""

    target: Target
    file: TraceFile | None = None

    @property
    def trace(self) -> Trace | None:
        return self.file.trace if self.file else None

    def source(self, deployment: Deployment, options: Options, progress: Progress) -> TraceSource:
        if self.file:
            return self.file
        recorder = CachedTarget if options.runtime.cache else LocalTarget
        return recorder(deployment, options, progress)


def open_origin(target: ModelName | None, trace: ModelName | None, options: Options) -> Origin:
    if trace is not None:
        file = TraceFile(trace, target, options)
        return Origin(file.target, file)
    if target is None:
        raise EaglekitError(Code.BAD_OPTION, "There is nothing to measure on.", "Give --target, or a --trace.")
    return Origin(open_target(target, options.serving.hf_overrides))


def share_prompts(first: TraceSource, other: TraceSource) -> None:
    """A pipe can be read only once."""
    if isinstance(first, Recorder) and isinstance(other, Recorder):
        other.prompts = first.prompts


def _unflagged(source: TraceSource) -> set[str]:
    flags = recorded_flags(source.details)
    return set() if flags is None else RANGES.keys() - flags


def pair_sources(first: TraceSource, other: TraceSource) -> None:
    """Two targets' answers differ, but can be paired by their prompts. Raises unless those are the same."""
    share_prompts(first, other)
    part_of_the_target = {"dtype", "hf_overrides", "chat_template", "kv_cache_dtype", "as_sglang", "request_settings"}
    part_of_the_target |= _unflagged(first) & _unflagged(other)  # each samples by its own generation config
    ours, theirs = asdict(first.identity.settings), asdict(other.identity.settings)
    differing = [name for name in ours if ours[name] != theirs[name] and name not in part_of_the_target]
    if first.identity.prompts != other.identity.prompts:
        differing.insert(0, "the prompts")
    elif first.identity.requests != other.identity.requests and ours == theirs:
        differing.append("the records' own sampling")
    if differing:
        message = f"The traces cannot be paired: they differ in {listing(differing)}."
        raise EaglekitError(Code.TRACE_MISMATCH, message, "Record them with the same prompts and settings.")
