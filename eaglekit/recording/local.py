"""A trace from the target on this machine, which generates its answers or reads logged ones; or from the cache."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from eaglekit.drafters.spec.cost import target_cost
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.atomic import Stage, remove, staged
from eaglekit.io.text import digest
from eaglekit.nn.device import Placement, choose_dtype, device_for, place, release_memory
from eaglekit.options import CACHE_DTYPES, Options
from eaglekit.progress import Progress
from eaglekit.recording.recorder import Recorder
from eaglekit.recording.sizing import Sizer
from eaglekit.recording.source import OpenTrace
from eaglekit.recording.workers import Workers
from eaglekit.target.check.sample import Differs
from eaglekit.target.encode.tokenizer import loaded_fingerprint
from eaglekit.target.session import Assignment, OpenFiles, Session, open_files, open_session
from eaglekit.trace import cache
from eaglekit.trace.format import read_trace, write_trace
from eaglekit.trace.records import Recording, Trace

_CHECKED = "self-checked"  # in a cached trace's key, since earlier releases left some there that are wrong


class LocalTarget(Recorder):
    def __init__(self, deployment: Deployment, options: Options, progress: Progress) -> None:
        super().__init__(deployment, options, progress)
        self._is_plain = False
        self._of_fallback: list[Finding] = []
        self._session: Session | None = None

    @cached_property
    def placement(self) -> Placement:
        runtime = self.options.runtime
        device = device_for(runtime)
        is_streamed = self.options.prompts.is_logged  # logged answers need only one layer at a time
        parameters = self.target.parameter_count() or int(target_cost(self.target).parameters)  # or only its config
        return place(runtime, choose_dtype(runtime.dtype, device, 0 if is_streamed else parameters), parameters)

    @cached_property
    def files(self) -> OpenFiles:
        return open_files(self.target, self.settings, self.options)

    @cached_property
    def loaded_tokenizer(self) -> str | None:
        return loaded_fingerprint(self.files.encoder.tokenizer, self.files.folder)

    @cached_property
    def sizer(self) -> Sizer:  # type: ignore[override]
        return Sizer(
            target=self.target,
            options=self.options,
            placement=self.placement,
            dtype=self.dtype_name,
            encoder=lambda: self.files.encoder,
            budget=self.budget,
        )

    @property
    def dtype_name(self) -> str:
        return self.placement.dtype_name

    def load(self) -> Session:
        settings = self.identity.settings
        if settings.kv_cache_dtype not in (None, *CACHE_DTYPES):
            message = f"eaglekit cannot model a KV cache in {settings.kv_cache_dtype}."
            fix = "Record through a server, or measure another type, as with --kv-cache-dtype fp8."
            raise EaglekitError(Code.UNSUPPORTED, message, fix)
        self.progress("Loading the target", 0, 1)
        session = open_session(
            self.target,
            settings,
            placement=self.sizer.for_target(),
            options=self.options,
            is_plain=self._is_plain,
            files=self.files,
        )
        self.progress("Loading the target", 1, 1)
        return session

    def answer(self, assignment: Assignment) -> None:
        if self._session and not self.sizer.has_room_beside(self._session.model.placement):
            self._session = None  # a longer request has come, so less of the target may stay
        session = self._session or self.load()
        self._session = session if len(self.conversations) < self.prompt_count else None  # for the next stage
        self.self_check_findings = [*self._of_fallback, *session.record(assignment)]

    def complete(self, folder: Path, *, layer_ids: tuple[int, ...], max_k: int, workers: Workers) -> list[Recording]:
        """If any worker's self-check fails, all discard their parts and raise `Differs`."""
        recordings, own_difference = [], None
        try:
            recordings = super().complete(folder, layer_ids=layer_ids, max_k=max_k, workers=workers)
        except Differs as error:
            own_difference = error.finding.message
            remove(folder)  # at once: the others may take hours
        if difference := next(filter(None, workers.gather(own_difference)), None):
            remove(folder)
            raise Differs(difference)
        return recordings

    def record(self, stage: Stage, *, layer_ids: tuple[int, ...], max_k: int, workers: Workers) -> Trace:
        """After a difference, it starts again on the plain path."""
        try:
            return super().record(stage, layer_ids=layer_ids, max_k=max_k, workers=workers)
        except Differs as error:
            difference = error.finding.message
        finally:
            self._session = None
        if self._is_plain:
            message = f"{difference} That is on its own attention and cache, one request at a time."
            raise Differs(message, "Upgrade transformers, or record through a server.")
        message = f"{difference} All was recorded again on transformers' own path, one request at a time."
        self.self_check_findings = self._of_fallback = [Finding(Code.SELF_CHECK, message, "warning")]
        self._is_plain, self.earlier = True, ()
        release_memory(self.placement.device)
        return self.record(stage, layer_ids=layer_ids, max_k=max_k, workers=workers)


def _shrink(limit: int) -> None:
    with suppress(EaglekitError):  # the cache is read-only
        cache.shrink(limit)


class CachedTarget(LocalTarget):
    """The cache keeps only whole traces, so several workers do without it. So does a run that cannot write there."""

    def _read(self, path: Path) -> Trace | None:
        """It is stored without the target's embedding and LM head, since the target is at hand."""
        try:
            trace = read_trace(path)
        except (EaglekitError, PermissionError):  # absent, damaged or another user's
            return None
        with suppress(OSError):  # another user's, in a shared cache
            os.utime(path)
        return replace(trace, target=self.target) if self.has_inputs_of(trace) else None

    def _current_trace(self, stage: Stage, layer_ids: Sequence[int], max_k: int) -> OpenTrace | None:
        """None if it must be recorded again, while another run is reading it."""
        held = self._read(stage.destination)
        if held and held.max_k >= max_k and (trace := self.served_by(held, layer_ids)):
            return OpenTrace(trace=trace, path=stage.destination, requests=len(trace.recordings), reused=True)
        if cache.has_readers(stage.destination):
            return None
        if held:  # whatever it served before, it still does
            layer_ids = [*layer_ids, *held.layer_ids]
            max_k = max(max_k, held.max_k)
            self.earlier = held.recordings if held.max_k == max_k and self.is_sound(held, layer_ids) else ()
        recorded = self.record(stage, layer_ids=tuple(sorted(set(layer_ids))), max_k=max_k, workers=Workers())
        write_trace(stage.path, recorded, with_weights=False)
        stage.commit()
        trace = replace(read_trace(stage.destination), target=self.target)
        return OpenTrace(trace=trace, path=stage.destination, requests=len(trace.recordings), reused=False)

    def _open_cached(self, while_reading: ExitStack, layer_ids: Sequence[int], max_k: int) -> OpenTrace | None:
        """The trace's lock is held only while it is checked or recorded."""
        path = cache.trace_path(digest([self.key, self.placement.device.type, _CHECKED]))
        self.place, limit = "cache", cache.size_limit()
        with ExitStack() as while_writing:
            try:
                stage = while_writing.enter_context(staged(path))
            except EaglekitError:
                return None
            opened = self._current_trace(stage, layer_ids, max_k)
            while_reading.callback(_shrink, limit)  # not sooner: it would remove what an interruption has left
            if opened:
                while_reading.enter_context(cache.being_read(stage.destination))
            return opened

    @contextmanager
    def open(self, layer_ids: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        with ExitStack() as stack:
            cached = self._open_cached(stack, layer_ids, max_k) if workers.size == 1 else None
            yield cached or stack.enter_context(super().open(layer_ids, max_k, workers))
