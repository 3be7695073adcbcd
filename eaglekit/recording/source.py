"""The one interface to wherever a trace comes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Finding
from eaglekit.nn.device import Placement, choose_dtype, device_for, place
from eaglekit.options import Options
from eaglekit.recording.budget import Budget
from eaglekit.recording.stages import IsEnough
from eaglekit.recording.workers import Workers
from eaglekit.sampling import Sampling
from eaglekit.trace.identity import LOADED_TOKENIZER, Identity
from eaglekit.trace.records import Trace, TraceSummary
from eaglekit.version import versions


@dataclass(frozen=True, slots=True)
class OpenTrace:
    trace: Trace  # with only this worker's share of the recordings
    path: Path | str | None  # where it stays afterwards, which may be on the Hub
    requests: int
    reused: bool

    def summary(self) -> TraceSummary:
        return TraceSummary(
            path=str(self.path) if self.path else None,
            bytes=self.trace.bytes,
            requests=self.requests,
            boundaries=self.trace.layer_ids,
            max_k=self.trace.max_k,
            reused=self.reused,
            features=self.trace.features,
        )


class TraceSource(ABC):
    target: Target
    options: Options  # as the user gave them
    findings: Sequence[Finding] = ()  # doubts about whether it is what the user means
    self_check_findings: Sequence[Finding] = ()  # known only once it has recorded
    is_enough: IsEnough | None = None  # set by a run that may stop, before it opens the source

    @cached_property
    def budget(self) -> Budget:
        return Budget()

    @property
    @abstractmethod
    def identity(self) -> Identity: ...

    @property
    def prompt_count(self) -> int:
        """Of the whole set, also where only some are drawn."""
        return len(self.identity.prompts)

    @property
    def draw_seed(self) -> int:
        seed = self.options.decoding.seed
        return self.identity.settings.seed if seed is None else seed

    def place_of(self, conversation: int) -> int:
        """Its index in the whole set."""
        return conversation

    def input_fingerprints(self) -> dict[str, str]:
        """With the whole set of prompts."""
        return self.identity.fingerprints()

    @property
    def samplings(self) -> frozenset[Sampling]:
        """Those of its requests. No weights are read for them."""
        return self.identity.samplings

    @property
    def features(self) -> str:
        """How its hidden states are stored."""
        return self.options.runtime.features

    @property
    @abstractmethod
    def has_images(self) -> bool: ...

    @property
    @abstractmethod
    def details(self) -> Mapping[str, object]:
        """For reports: the target's revision, the prompts' name, and the versions that ran the target."""

    @property
    @abstractmethod
    def loaded_tokenizer(self) -> str | None:
        """A fingerprint of the tokenizer as it loads, if that is known. It may take transformers to find out."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The target's, or None if it is not at hand."""

    def question(self, conversation: int) -> str | None:
        """The text of the first message that the target answers, if that is at hand."""
        return None

    def has_tokenizer(self, fingerprints: Mapping[str, object]) -> bool:
        """Whether these stored ones are of its tokenizer, or of one that was only saved again."""
        if self.identity.goes_by("tokenizer", fingerprints.get("tokenizer")):
            return True
        return LOADED_TOKENIZER in fingerprints and fingerprints[LOADED_TOKENIZER] == self.loaded_tokenizer

    def fingerprints(self, opened: OpenTrace | None) -> dict[str, str]:
        """A trace holds that of the loaded tokenizer, which spares a replay loading it."""
        loaded = opened.trace.details.get(LOADED_TOKENIZER) if opened else self.loaded_tokenizer
        return self.input_fingerprints() | ({LOADED_TOKENIZER: loaded} if isinstance(loaded, str) else {})

    def versions(self) -> dict[str, str]:
        """Ours, and the transformers that ran the target."""
        found = versions("torch")
        recorded = self.details.get("versions")
        if isinstance(recorded, dict):
            found["transformers"] = str(recorded.get("transformers"))
        return found

    @abstractmethod
    def open(self, layer_ids: Sequence[int], max_k: int, workers: Workers) -> AbstractContextManager[OpenTrace]:
        """A trace, valid inside the block. A source that records covers these; a given file is as it is."""

    @property
    def replay_placement(self) -> Placement:
        """In the trace's dtype, except that a CPU takes float32 unless it is told otherwise."""
        runtime = self.options.runtime
        device = device_for(runtime)
        name = "float32" if device.type == "cpu" and runtime.dtype == "auto" else self.identity.settings.dtype
        return place(runtime, choose_dtype(name, device))
