"""A source that records its trace, stage by stage and in parts."""

import os
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eaglekit.drafters.mtp.signature import recorded_signature
from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import EaglekitError
from eaglekit.io.atomic import Stage, staged
from eaglekit.io.text import digest
from eaglekit.nn.device import choose_device
from eaglekit.options import BUILT_IN, Options
from eaglekit.progress import Progress, announce
from eaglekit.prompts.conversation import Conversation
from eaglekit.recording.disk import Place
from eaglekit.recording.parts import add_part, parts_folder, read_parts, sound_parts
from eaglekit.recording.prompt_sets import DrawnSet, WholeSet
from eaglekit.recording.sizing import Sizer
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.stages import DRAWN
from eaglekit.recording.workers import Workers
from eaglekit.sampling import Sampling
from eaglekit.target.load.files import identify, target_files
from eaglekit.target.session import Assignment, open_tokenizer, require_answers, tokenizer_fingerprint, unanswered
from eaglekit.trace.identity import FLAGS, LOADED_TOKENIZER, Identity, Settings, own_samplings, sampling_flags
from eaglekit.trace.records import Recording, Trace
from eaglekit.version import versions


class Recorder(TraceSource):
    """It records anew each time, and keeps nothing."""

    earlier: Sequence[Recording] = ()  # of a trace that stopped sooner
    place: Place = "file"
    sizer: Sizer

    def __init__(self, deployment: Deployment, options: Options, progress: Progress) -> None:
        self.deployment = deployment
        self.target = deployment.target
        self.options = options
        self.progress = progress

    @cached_property
    def prompts(self) -> WholeSet | DrawnSet:
        return (DrawnSet if self.options.gates.may_stop else WholeSet)(self.options, self.deployment.settings)

    @cached_property
    def conversations(self) -> list[Conversation]:
        """Those of the stages so far."""
        return self.prompts.first(self.prompts.stage_ends[0])

    def _take(self, count: int) -> None:
        if count != len(self.conversations):
            self.conversations = self.prompts.first(count)
            self.identity = replace(
                self.identity,
                prompts=tuple(each.fingerprint() for each in self.conversations),
                requests=own_samplings([each.sampling for each in self.conversations], self.identity.settings),
            )

    @property
    def prompt_count(self) -> int:
        return self.prompts.stage_ends[-1]

    def place_of(self, conversation: int) -> int:
        return self.conversations[conversation].place

    @property
    def samplings(self) -> frozenset[Sampling]:
        return self.prompts.samplings

    @property
    def has_images(self) -> bool:
        return self.prompts.has_images

    @property
    @abstractmethod
    def dtype_name(self) -> str:
        """That in which the target computes."""

    @abstractmethod
    def answer(self, assignment: Assignment) -> None: ...

    @cached_property
    def settings(self) -> Settings:
        settings = replace(self.deployment.settings, dtype=self.dtype_name)
        if not any(each.filters_differ_by_engine or each.penalty_differs_by_engine for each in self.samplings):
            settings = replace(settings, as_sglang=None)  # one trace then serves both engines
        return settings

    @cached_property
    def identity(self) -> Identity:
        conversations, trusted = self.conversations, self.options.runtime.trust_remote_code
        return identify(target_files(self.target), conversations, self.settings, trusted=trusted)

    def input_fingerprints(self) -> dict[str, str]:
        return self.identity.fingerprints() | self.prompts.fingerprints

    @cached_property
    def key(self) -> str:
        """Of what it records. That of drawn prompts holds for any number of them."""
        of_all = self.prompts.fingerprints
        key = digest([self.identity.first(0).key, of_all]) if of_all else self.identity.key
        return key if self.features == "exact" else digest([key, self.features])

    @property
    def details(self) -> Mapping[str, object]:
        file = self.options.prompts.file
        return {
            "revision": self.target.revision,
            "prompts": os.path.basename(file) if file and os.path.exists(file) else str(file or BUILT_IN),
            "device": choose_device(self.options.runtime.device).type,
            FLAGS: sampling_flags(self.options),
            "versions": versions("torch", "transformers"),
        } | ({DRAWN: self.prompt_count} if self.options.gates.may_stop else {})

    @cached_property
    def loaded_tokenizer(self) -> str | None:
        return tokenizer_fingerprint(self.target, trusted=self.options.runtime.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        return open_tokenizer(self.target, trusted=self.options.runtime.trust_remote_code)

    def question(self, conversation: int) -> str | None:
        asked = self.conversations[conversation]
        return asked.messages[asked.asked[0]].text

    def has_inputs_of(self, trace: Trace) -> bool:
        """A server's answers are not the local target's: it rounds otherwise, and follows no seed."""
        is_same_kind = ("server" in trace.details) == ("server" in self.details)
        if (count := len(trace.identity.prompts)) not in self.prompts.stage_ends:
            return False
        self._take(count)
        return is_same_kind and trace.identity == self.identity

    def is_sound(self, trace: Trace, layer_ids: Sequence[int]) -> bool:
        """Whether the trace is of these inputs, and undamaged at these layers."""
        if trace.lacking(layer_ids) or not self.has_inputs_of(trace):
            return False
        try:
            trace.verify(layer_ids)
        except EaglekitError:
            return False
        return True

    def _ends_at(self, trace: Trace, workers: Workers) -> bool:
        count = len(trace.identity.prompts)
        return bool(self.is_enough and self.is_enough(trace, count, workers)) or count == self.prompt_count

    def served_by(self, trace: Trace, layer_ids: Sequence[int]) -> Trace | None:
        """The part of a trace that recording would give, if it holds that, undamaged at these layers."""
        if not self.is_sound(trace, layer_ids):
            return None
        for count in [end for end in self.prompts.stage_ends if end <= len(trace.identity.prompts)]:
            self._take(count)
            if self._ends_at(part := trace.first(count), Workers()):
                return part
        return None

    def parts_folder(self, stage: Stage, *, layer_ids: tuple[int, ...], max_k: int, workers: Workers) -> Path:
        share = {"rank": workers.rank, "size": workers.size}
        return parts_folder(stage.kept, digest([self.key, "server" in self.details, layer_ids, max_k, share]))

    def complete(self, folder: Path, *, layer_ids: tuple[int, ...], max_k: int, workers: Workers) -> list[Recording]:
        """Add the parts that this worker's share lacks."""
        conversations, recordings = workers.share(self.conversations), [*self.earlier, *sound_parts(folder)]
        recordings = self._of_stages(recordings)
        sizer, layer_count = self.sizer, len(layer_ids)
        if not (lengths := sizer.lengths(conversations, recordings)):
            return recordings
        disk = sizer.disk(lengths, recordings, layer_count=layer_count, path=folder, place=self.place, workers=workers)
        disk.require()
        if len(lengths) == len(recordings):
            return recordings
        forecast = sizer.forecast(lengths, disk, *sizer.require_memory(lengths, layer_count))
        resumed = [f"{len(recordings):,} requests are recorded already."] if recordings else []
        announce(self.progress, " ".join([*resumed, *forecast.sentences()]))

        def keep(new: Sequence[Recording]) -> None:
            add_part(folder, new, features=self.features)
            disk.note_stored(new)

        assignment = Assignment(
            conversations=conversations,
            layer_ids=layer_ids,
            max_k=max_k,
            done=recordings,
            keep=keep,
            begun_file=folder / "begun.npz",
            progress=self.progress,
        )
        self.answer(assignment)
        return self._of_stages([*self.earlier, *read_parts(folder)])

    def _of_stages(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Once each. An earlier run may have come further."""
        by_key = {each.answer.key: each for each in recordings if each.answer.conversation < len(self.conversations)}
        return list(by_key.values())

    def record(self, stage: Stage, *, layer_ids: tuple[int, ...], max_k: int, workers: Workers) -> Trace:
        """This worker's share. Its tensors lie in parts, in the stage's kept folder. It holds at least one state."""
        layer_ids = layer_ids or (FINAL,)
        folder = self.parts_folder(stage, layer_ids=layer_ids, max_k=max_k, workers=workers)
        for count in self.prompts.stage_ends:
            self._take(count)
            recordings = self.complete(folder, layer_ids=layer_ids, max_k=max_k, workers=workers)
            if self._ends_at(share := self._trace_of(recordings, layer_ids, max_k, workers), workers):
                break
        require_answers(sum(workers.gather(len(recordings))))
        return share

    def _trace_of(
        self, recordings: Sequence[Recording], layer_ids: tuple[int, ...], max_k: int, workers: Workers
    ) -> Trace:
        return Trace(
            identity=self.identity,
            layer_ids=layer_ids,
            max_k=max_k,
            target=self.target,
            recordings=_in_order(recordings),
            skipped=unanswered(workers.share(self.conversations), (recording.answer for recording in recordings)),
            details={**self.details, LOADED_TOKENIZER: self.loaded_tokenizer, **recorded_signature(self.target)},
        )

    @contextmanager
    def open(self, layer_ids: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        self.place = "temporary"
        with tempfile.TemporaryDirectory() as scratch, staged(Path(scratch, "trace")) as stage:
            trace = self.record(stage, layer_ids=tuple(sorted(set(layer_ids))), max_k=max_k, workers=workers)
            yield OpenTrace(trace=trace, path=None, requests=len(trace.recordings), reused=False)


def _in_order(recordings: Sequence[Recording]) -> tuple[Recording, ...]:
    return tuple(sorted(recordings, key=lambda recording: recording.answer.key))
