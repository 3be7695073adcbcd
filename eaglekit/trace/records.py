"""What a trace holds: the target's answers, with their hidden states."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.tensors import Tensor
from eaglekit.trace import int8
from eaglekit.trace.identity import Identity

RequestKey = tuple[int, int]  # a conversation's index, and the turn


@dataclass(frozen=True, slots=True)
class Likelihood:
    """How likely the target finds a sample of a logged answer's tokens. All but the flag are sums over those."""

    tokens: int
    likeliest: int  # those that are the target's first choice
    surprise: float  # their negative log-probability
    excess: float  # that less the target's entropy, which is what its own samples have on average
    excess_squares: float
    is_greedy: bool  # by the log


@dataclass(frozen=True, slots=True)
class Answer:
    """Only a trace of version 0.1.0 holds text: the `question` and the `pieces` of its first few."""

    conversation: int
    turn: int
    category: str
    images: int
    prompt_tokens: int
    output_tokens: int
    question: str | None = None
    pieces: tuple[str, ...] = ()  # the text of each output token
    unused_fields: tuple[str, ...] = ()  # of its record
    unrendered: tuple[str, ...] = ()  # fields that the chat template leaves out
    escapes_options: bool = False  # its prompt was raw, though a system prompt or a template was asked for
    known_tokens: int | None = None  # of a logged answer and its continuation; any later ones are only filling
    fit: Likelihood | None = None
    grammar_tokens: int | None = None  # those that its grammar takes, if that ends; no later draft is accepted

    @property
    def key(self) -> RequestKey:
        return self.conversation, self.turn

    @property
    def acceptable_tokens(self) -> int | None:
        """The output tokens beyond which a draft counts as rejected."""
        return min(filter(None, (self.known_tokens, self.grammar_tokens)), default=None)


@dataclass(frozen=True, slots=True)
class Recording:
    """An answer with its tensors, for P prompt tokens, A output tokens and a lookahead of K."""

    answer: Answer
    tokens: Tensor  # [P + A + K - 1]: generated through the stop token, since engines count before they truncate
    hidden_states: Tensor  # [layers, P + A - 2, size]: every slot from which a round can start, and those before
    probabilities: Tensor | None = None  # [A + K - 1]: with which each token was sampled, if that was done here
    positions: Tensor | None = None  # [3, P]: multimodal positions of the prompt

    @property
    def slot_count(self) -> int:
        return self.hidden_states.shape[1]

    def prompt_ids(self) -> list[int]:
        ids: list[int] = self.tokens.read(0, self.answer.prompt_tokens).tolist()
        return ids

    def output_ids(self) -> list[int]:
        start = self.answer.prompt_tokens
        ids: list[int] = self.tokens.read(start, start + self.answer.output_tokens).tolist()
        return ids

    def verify(self, rows: Iterable[int]) -> None:
        """Read these rows of the hidden states, and all the rest. A stored tensor raises if it is damaged."""
        for row in rows:
            self.hidden_states.read(row, row + 1)
        for tensor in filter(None, (self.tokens, self.probabilities, self.positions)):
            tensor.array()


def _layer_names(layer_ids: Iterable[int]) -> str:
    names = ("the final state" if each == FINAL else "the last streams" if each < 0 else each for each in layer_ids)
    return listing(dict.fromkeys(names), 12)


@dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    identity: Identity
    layer_ids: tuple[int, ...]
    max_k: int
    target: Target
    recordings: Sequence[Recording]  # by conversation and turn
    skipped: tuple[RequestKey, ...] = ()  # as too long
    details: Mapping[str, object] = field(default_factory=dict)  # the target's revision, the prompts' name, versions
    name: str = ""  # its file, for messages
    bytes: int = 0  # of its file

    @property
    def features(self) -> str:
        return "int8" if any(int8.is_quantized(each.hidden_states) for each in self.recordings[:1]) else "exact"

    @property
    def has_probabilities(self) -> bool:
        """Of its sampled answers. They are known only for those that were generated here."""
        return not (self.identity.settings.is_logged or "server" in self.details)

    @property
    def answers(self) -> list[Answer]:
        return [recording.answer for recording in self.recordings]

    def lacking(self, layer_ids: Iterable[int]) -> list[int]:
        return sorted(set(layer_ids) - set(self.layer_ids))

    def require(self, layer_ids: Sequence[int], max_k: int) -> None:
        if lacking := self.lacking(layer_ids):
            raise EaglekitError(
                Code.TRACE_MISMATCH,
                f"The drafter reads layers {_layer_names(lacking)}, which the trace lacks; "
                f"{self.name} holds layers {_layer_names(self.layer_ids)}.",
                "Record it again with this --draft, or with --taps all.",
            )
        if max_k > self.max_k:
            message = f"The trace {self.name} was recorded for k up to {self.max_k}, not {max_k}."
            raise EaglekitError(Code.TRACE_MISMATCH, message, f"Record it again with --max-k {max_k}.")

    def verify(self, layer_ids: Iterable[int]) -> None:
        """Raise now what reading the answers at these layers would raise later."""
        rows = [self.layer_ids.index(layer_id) for layer_id in set(layer_ids)]
        for recording in self.recordings:
            recording.verify(rows)

    def first(self, conversations: int) -> "Trace":
        identity = self.identity.first(conversations)
        kept = self.recordings[: bisect_left(self.recordings, conversations, key=lambda each: each.answer.conversation)]
        skipped = tuple(key for key in self.skipped if key[0] < conversations)
        return replace(self, identity=identity, recordings=kept, skipped=skipped)


@dataclass(frozen=True, slots=True)
class TraceSummary:
    path: str | None
    bytes: int
    requests: int
    boundaries: tuple[int, ...]
    max_k: int
    reused: bool
    features: str = "exact"
