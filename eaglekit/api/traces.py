"""Getting a trace: from the user's file, from the cache, or by recording the target."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eaglekit.api.summaries import Model, versions
from eaglekit.decode import trace_cache
from eaglekit.decode.device import Place, choose_device, choose_dtype
from eaglekit.decode.record import parts_folder, record_parts
from eaglekit.decode.session import Session, open_session
from eaglekit.decode.settings import Identity, Settings, stated_settings
from eaglekit.decode.target_files import target_files
from eaglekit.decode.trace import Recording, Trace, mismatch, read_trace, write_trace
from eaglekit.decode.workers import Workers
from eaglekit.files.atomic import Stage, staged
from eaglekit.files.text import digest
from eaglekit.findings import Code, EaglekitError, Finding, listing, naming
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.prompts.read import read_prompts
from eaglekit.recipe.options import Decoding, Prompts, Runtime, Serving
from eaglekit.report.record import TraceSummary
from eaglekit.rules.drafter import check_target
from eaglekit.target import Target, open_target, overridden


@dataclass(frozen=True, slots=True)
class Ask:
    """Everything that the user said about what to run the target on, and how."""

    prompts: Prompts
    decoding: Decoding
    serving: Serving
    runtime: Runtime
    progress: Progress

    @property
    def stated(self) -> dict[str, object]:
        return stated_settings(self.prompts, self.decoding, self.serving, self.runtime.dtype)


@dataclass(frozen=True, slots=True)
class Recorder:
    """A target, prompts and settings, ready to record. Nothing is loaded until `session` is called."""

    ask: Ask
    target: Target
    conversations: Sequence[Conversation]
    identity: Identity
    place: Place

    def session(self) -> Session:
        self.ask.progress("Loading the target", 0, 1)
        session = open_session(self.target, self.identity.settings, self.place, self.ask.runtime)
        self.ask.progress("Loading the target", 1, 1)
        return session

    def details(self) -> dict[str, object]:
        file = self.ask.prompts.file
        return {
            "revision": self.target.source and self.target.source.revision,
            "prompts": os.path.basename(file) if file and os.path.exists(file) else str(file or "built-in"),
            "device": self.place.device.type,
            "versions": versions("torch", "transformers"),
        }

    def would_repeat(self, trace: Trace, boundaries: Sequence[int]) -> bool:
        """Whether the trace holds, undamaged at these boundaries, the answers that recording would give."""
        held, wanted = trace.identity, self.identity
        if held.files is None:  # recorded by 0.1.0
            if wanted.code or target_files(self.target).unknown_to_first_release():
                return False
            known = {(wanted.target, wanted.tokenizer), (wanted.aliases.get("target"), wanted.aliases.get("tokenizer"))}
            if (held.target, held.tokenizer) in known:
                held = replace(held, target=wanted.target, tokenizer=wanted.tokenizer, files=wanted.files)
        if held != wanted or trace.lacking(boundaries):
            return False
        try:
            trace.verify(boundaries)
        except EaglekitError:
            return False
        return True

    def record(
        self, stage: Stage, boundaries: tuple[int, ...], max_k: int, workers: Workers
    ) -> tuple[Path, list[Recording]]:
        """This worker's share, as parts in the stage's kept folder."""
        folder = parts_folder(stage.kept, self.identity, boundaries, max_k, asdict(workers))
        share = workers.share(self.conversations)
        return folder, record_parts(folder, share, self.session, boundaries, max_k, self.ask.progress)

    def trace(self, recordings: Sequence[Recording], boundaries: tuple[int, ...], max_k: int) -> Trace:
        ordered = tuple(sorted(recordings, key=lambda recording: recording.answer.key))
        return Trace(self.identity, boundaries, max_k, self.target, ordered, self.details())


def prepare(target: Target, ask: Ask) -> Recorder:
    conversations, device = read_prompts(ask.prompts), choose_device(ask.runtime.device)
    files = target_files(target)
    place = Place(device, choose_dtype(ask.runtime.dtype, device, target))
    settings = Settings(**{**ask.stated, "dtype": place.dtype_name})  # type: ignore[arg-type]
    identity = Identity(
        target=files.target_fingerprint(),
        tokenizer=files.tokenizer_fingerprint(),
        prompts=tuple(conversation.fingerprint() for conversation in conversations),
        settings=settings,
        files=files.other_fingerprints(),
        code=files.code_fingerprint(trusted=ask.runtime.trust_remote_code),
        aliases=files.xet_fingerprints(),
    )
    return Recorder(ask, target, conversations, identity, place)


def summary(trace: Trace, path: Path | None, *, reused: bool) -> TraceSummary:
    size = path.stat().st_size if path else 0
    return TraceSummary(str(path) if path else None, size, len(trace.recordings), trace.boundaries, trace.max_k, reused)


def _check_target(trace: Trace, given: Target) -> list[Finding]:
    """Of a bare config, only that can be compared."""
    recorded = trace.identity
    if not given.weight_files():
        if given.source:
            given.source.raise_if_unlisted(even_offline=False)
        if overridden(given.config.values, recorded.settings.hf_overrides) != trace.target.config.values:
            raise mismatch("target", f"the config of {trace.target.name}", f"that of {given.name}")
        return []
    files = target_files(given)
    if recorded.target != files.target_fingerprint() and recorded.target != files.xet_fingerprints().get("target"):
        raise mismatch("target", f"other weights or another config, those of {trace.target.name}", given.name)
    tokenizer = recorded.tokenizer
    if tokenizer != files.tokenizer_fingerprint() and tokenizer != files.xet_fingerprints().get("tokenizer"):
        raise mismatch("tokenizer", "another tokenizer or chat template", f"that of {given.name}")
    if recorded.files is not None and (changed := recorded.files.items() ^ files.other_fingerprints().items()):
        names = listing(sorted({name for name, _ in changed}))
        raise mismatch("target", f"another version of {names}", f"that of {given.name}")
    findings = check_target(given)
    if recorded.files is None and (unknown := files.unknown_to_first_release()):
        message = f"eaglekit 0.1.0 recorded this trace, and kept no fingerprint of the target's {listing(unknown)}."
        findings.append(Finding(Code.TRACE_MISMATCH, message, "warning", fix="Record it again if that has changed."))
    return findings


def _open_trace(path: Path, ask: Ask) -> Trace:
    """Whatever the user states must be what it was recorded with."""
    trace = read_trace(path)
    identity = trace.identity
    for name, value in ask.stated.items():
        if (recorded := getattr(identity.settings, name)) != value:
            raise mismatch(f"setting {name}", repr(recorded), repr(value))
    count = len(identity.prompts)
    if ask.prompts.file is not None:
        given = [c.fingerprint() for c in read_prompts(replace(ask.prompts, all_turns=identity.settings.all_turns))]
        if given != list(identity.prompts[: ask.prompts.limit]):
            raise mismatch("prompts", f"{count} from {trace.details.get('prompts')}", f"these {len(given)}")
    elif (ask.prompts.limit or 0) > count:
        raise mismatch("prompts", count, ask.prompts.limit)
    return trace.first(ask.prompts.limit or count)


def open_inputs(
    target: Model | None, trace: str | os.PathLike[str] | None, ask: Ask
) -> tuple[Target, Trace | None, list[Finding]]:
    """The target, which with a trace is as that describes it; the trace; and any doubt about the two together."""
    if trace is not None:
        with naming(trace, ask.prompts.file):
            opened = _open_trace(Path(trace), ask)
        return opened.target, opened, [] if target is None else _check_target(opened, open_target(target))
    if target is None:
        raise EaglekitError(Code.BAD_OPTION, "There is nothing to measure on.", "Give --target, or a --trace.")
    return open_target(target, ask.serving.hf_overrides), None, []


def measured_versions(details: Mapping[str, object]) -> dict[str, str]:
    """Ours, and the transformers that ran the target."""
    ran = details.get("versions")
    return versions("torch") | ({"transformers": str(ran.get("transformers"))} if isinstance(ran, dict) else {})


def replay_place(trace: Trace, runtime: Runtime) -> Place:
    device = choose_device(runtime.device)
    name = "float32" if device.type == "cpu" and runtime.dtype == "auto" else trace.identity.settings.dtype
    return Place(device, choose_dtype(name, device, trace.target))


def _shrink_cache(limit: int) -> None:
    with suppress(EaglekitError):  # it is read-only
        trace_cache.shrink(limit)


def _cache_stage(stack: ExitStack, recorder: Recorder) -> Stage | None:
    """None when the cache is off or cannot be written."""
    key = digest([recorder.identity.key, recorder.place.device.type])
    if recorder.ask.runtime.cache:
        stack.callback(_shrink_cache, trace_cache.size_limit())
        with suppress(EaglekitError):
            return stack.enter_context(staged(trace_cache.trace_path(key)))
    return None


def _cached(stage: Stage | None, identity: Identity) -> Trace | None:
    with suppress(EaglekitError):  # absent or damaged
        if stage and (held := read_trace(stage.destination)).identity == identity:
            with suppress(OSError):  # another user's, in a shared cache
                os.utime(stage.destination)
            return held
    return None


@contextmanager
def recorded(
    recorder: Recorder, boundaries: Sequence[int], max_k: int, workers: Workers
) -> Iterator[tuple[Trace, TraceSummary]]:
    """This worker's share of a trace, valid inside the block. The cache keeps only whole traces."""
    with ExitStack() as stack:
        cache = _cache_stage(stack, recorder) if workers.size == 1 else None
        held = _cached(cache, recorder.identity)
        if cache and held and held.max_k >= max_k and recorder.would_repeat(held, boundaries):
            yield replace(held, target=recorder.target), summary(held, cache.destination, reused=True)
            return
        kept = tuple(sorted({*boundaries, *(held.boundaries if held else ())}))
        max_k = max(max_k, held.max_k if held else 0)
        stage = cache or stack.enter_context(staged(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "trace"))
        trace = recorder.trace(recorder.record(stage, kept, max_k, workers)[1], kept, max_k)
        if cache:
            write_trace(cache.path, trace)
            cache.commit()
            trace = replace(read_trace(cache.destination), target=recorder.target)
        yield trace, summary(trace, cache.destination if cache else None, reused=False)
