"""The one interface to wherever a trace comes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.nn.device import Placement, choose_dtype, device_for
from eaglekit.options import DEFAULT_MAX_K, Options
from eaglekit.recording.workers import Workers
from eaglekit.trace.identity import LOADED_TOKENIZER, Identity
from eaglekit.trace.records import Trace

if TYPE_CHECKING:
    from eaglekit.recording.local import LocalTarget


@dataclass(frozen=True, slots=True)
class OpenTrace:
    trace: Trace  # with only this worker's share of the recordings
    path: Path | None  # where it stays afterwards
    requests: int
    reused: bool


class TraceSource(ABC):
    """Making one is cheap, so that a drafter can be checked against its target before anything is hashed or run."""

    target: Target
    options: Options
    findings: Sequence[Finding] = ()  # doubts about whether it is what the user means
    recorded: Trace | None = None  # the one that the user gave

    @property
    @abstractmethod
    def identity(self) -> Identity: ...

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

    @property
    def recorded_k(self) -> int | None:
        return self.recorded.max_k if self.recorded else None

    def has_tokenizer(self, fingerprints: Mapping[str, object]) -> bool:
        """Whether these stored ones are of its tokenizer, or of one that was only saved again."""
        if self.identity.goes_by("tokenizer", fingerprints.get("tokenizer")):
            return True
        return LOADED_TOKENIZER in fingerprints and fingerprints[LOADED_TOKENIZER] == self.loaded_tokenizer

    @abstractmethod
    def open(self, boundaries: Sequence[int], max_k: int, workers: Workers) -> AbstractContextManager[OpenTrace]:
        """A trace, valid inside the block. A source that records covers these; a given file is as it is."""

    def runnable(self) -> "LocalTarget":
        """For decoding with the target itself."""
        raise EaglekitError(Code.BAD_OPTION, "--live runs the target itself.", "Give --target, and no --trace.")

    @property
    def max_k(self) -> int:
        return self.options.decoding.lookahead(self.recorded_k or DEFAULT_MAX_K)

    @property
    def replay_placement(self) -> Placement:
        """In the trace's dtype, except that a CPU takes float32 unless it is told otherwise."""
        runtime = self.options.runtime
        device = device_for(runtime)
        name = "float32" if device.type == "cpu" and runtime.dtype == "auto" else self.identity.settings.dtype
        return Placement(device, choose_dtype(name, device))
