"""A trace recorded from the target on this machine."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from eaglekit.files.atomic import Stage, staged
from eaglekit.files.text import digest
from eaglekit.findings import EaglekitError
from eaglekit.models.device import Placement, choose_device, choose_dtype
from eaglekit.progress import Progress
from eaglekit.prompts.conversation import Conversation
from eaglekit.prompts.read import read_prompts
from eaglekit.recipe.options import Options
from eaglekit.runner.answers import Recording
from eaglekit.runner.session import Session, open_session
from eaglekit.runner.settings import Settings, stated_settings
from eaglekit.runner.target_files import target_files
from eaglekit.runner.workers import Workers
from eaglekit.spec.target import open_target
from eaglekit.trace.format import Trace
from eaglekit.trace.identity import Identity, holds_same_answers, identify
from eaglekit.trace.parts import parts_folder, record_parts
from eaglekit.trace.source import OpenTrace, TraceSource
from eaglekit.version import versions


class LocalTarget(TraceSource):
    """It records anew each time, and keeps nothing."""

    def __init__(self, target: str | os.PathLike[str], options: Options, progress: Progress) -> None:
        self.target = open_target(target, options.serving.hf_overrides)
        self.options = options
        self.progress = progress

    @cached_property
    def conversations(self) -> list[Conversation]:
        return read_prompts(self.options.prompts)

    @cached_property
    def placement(self) -> Placement:
        device = choose_device(self.options.runtime.device)
        return Placement(device, choose_dtype(self.options.runtime.dtype, device, self.target))

    @cached_property
    def identity(self) -> Identity:
        conversations = self.conversations
        files = target_files(self.target)
        settings = replace(Settings(**stated_settings(self.options)), dtype=self.placement.dtype_name)
        return identify(files, conversations, settings, trusted=self.options.runtime.trust_remote_code)

    @cached_property
    def details(self) -> Mapping[str, object]:
        file = self.options.prompts.file
        return {
            "revision": self.target.revision,
            "prompts": os.path.basename(file) if file and os.path.exists(file) else str(file or "built-in"),
            "device": choose_device(self.options.runtime.device).type,
            "versions": versions("torch", "transformers"),
        }

    def runnable(self) -> "LocalTarget":
        return self

    def load(self) -> Session:
        settings, runtime = self.identity.settings, self.options.runtime
        self.progress("Loading the target", 0, 1)
        session = open_session(self.target, settings, placement=self.placement, runtime=runtime)
        self.progress("Loading the target", 1, 1)
        return session

    def would_repeat(self, trace: Trace, boundaries: Sequence[int]) -> bool:
        """Whether the trace holds, undamaged at these boundaries, the answers that recording would give."""
        if trace.lacking(boundaries) or not holds_same_answers(
            trace.identity, self.identity, target_files(self.target)
        ):
            return False
        try:
            trace.verify(boundaries)
        except EaglekitError:
            return False
        return True

    def parts_folder(self, stage: Stage, *, boundaries: tuple[int, ...], max_k: int, workers: Workers) -> Path:
        return parts_folder(stage.kept, digest([self.identity.key, boundaries, max_k, asdict(workers)]))

    def record(self, stage: Stage, *, boundaries: tuple[int, ...], max_k: int, workers: Workers) -> Trace:
        """This worker's share. Its tensors lie in parts, in the stage's kept folder."""
        recordings = record_parts(
            self.parts_folder(stage, boundaries=boundaries, max_k=max_k, workers=workers),
            workers.share(self.conversations),
            load_target=self.load,
            boundaries=boundaries,
            max_k=max_k,
            progress=self.progress,
        )
        return Trace(
            identity=self.identity,
            boundaries=boundaries,
            max_k=max_k,
            target=self.target,
            recordings=_in_order(recordings),
            details=self.details,
        )

    @contextmanager
    def open(self, boundaries: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        with tempfile.TemporaryDirectory() as scratch, staged(Path(scratch, "trace")) as stage:
            trace = self.record(stage, boundaries=tuple(sorted(set(boundaries))), max_k=max_k, workers=workers)
            yield OpenTrace(trace=trace, path=None, requests=len(trace.recordings), reused=False)


def _in_order(recordings: Sequence[Recording]) -> tuple[Recording, ...]:
    return tuple(sorted(recordings, key=lambda recording: recording.answer.key))
