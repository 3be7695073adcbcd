"""The index of a trace: one line of numbers for each request, which says what it is and where its values lie.

Each kind of value is one tensor, which holds the requests from the shortest to the longest. A replay takes them in that
order too, and so reads the file from front to back."""

from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from eaglekit.io.tensors import Array
from eaglekit.trace.records import Answer, Likelihood

VALUES = {
    "tokens": "I32",
    "probabilities": "F32",
    "positions": "I32",
}  # a recording's tensors, but for its hidden states
_NONE = -1


@dataclass(frozen=True, slots=True)
class Label:
    """What an answer has besides numbers. Few differ, so each is stored once."""

    category: str
    question: str | None
    pieces: tuple[str, ...]
    unused_fields: tuple[str, ...]
    unrendered: tuple[str, ...]
    escapes_options: bool


class Line(NamedTuple):
    conversation: int
    turn: int
    label: int
    images: int
    prompt_tokens: int
    output_tokens: int
    known_tokens: int
    grammar_tokens: int
    # Of its `Likelihood`:
    fit_tokens: int
    likeliest: int
    surprise: float
    excess: float
    excess_squares: float
    is_greedy: int
    # How many of each of `VALUES` it has:
    tokens: int
    probabilities: int
    positions: int
    shared: int  # its first slots, which are those of another request
    parent: int  # the line of that one, which holds the last of them itself

    def answer(self, label: Label) -> Answer:
        fit = None
        if self.fit_tokens != _NONE:
            sums = (self.likeliest, self.surprise, self.excess, self.excess_squares)
            fit = Likelihood(self.fit_tokens, *sums, bool(self.is_greedy))
        return Answer(
            conversation=self.conversation,
            turn=self.turn,
            category=label.category,
            images=self.images,
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            question=label.question,
            pieces=label.pieces,
            unused_fields=label.unused_fields,
            unrendered=label.unrendered,
            escapes_options=label.escapes_options,
            known_tokens=None if self.known_tokens == _NONE else self.known_tokens,
            fit=fit,
            grammar_tokens=None if self.grammar_tokens == _NONE else self.grammar_tokens,
        )


LINE = np.dtype([(name, "<f8" if kind is float else "<i4") for name, kind in Line.__annotations__.items()])


def label_of(answer: Answer) -> Label:
    return Label(*(getattr(answer, name) for name in Label.__dataclass_fields__))


def numbers_of(answer: Answer, label: int) -> tuple[Any, ...]:
    """A line, up to its counts of values."""
    ends = (_NONE if each is None else each for each in (answer.known_tokens, answer.grammar_tokens))
    fit = astuple(answer.fit) if answer.fit else (_NONE, 0, 0, 0, 0, 0)
    return (*answer.key, label, answer.images, answer.prompt_tokens, answer.output_tokens, *ends, *fit)


def slot_counts(index: Array) -> Array:
    counts: Array = index["prompt_tokens"].astype(np.int64) + index["output_tokens"] - 2
    return counts


def storage_order(index: Array) -> Array:
    return np.argsort(slot_counts(index), kind="stable")


def starts(counts: Array, order: Array) -> Array:
    """Where each request's values begin, if it has so many."""
    places = np.empty(len(counts), np.int64)
    places[order] = np.cumsum(counts[order], dtype=np.int64) - counts[order]
    return places


def is_possible(index: Array, label_count: int) -> bool:
    """A parent shares less than its child, so that every chain of parents ends."""
    keys = (index["conversation"].astype(np.int64) << 32) + index["turn"]
    parents, slots, shared = index["parent"].clip(0, len(index) - 1), slot_counts(index), index["shared"]
    ends = (index["known_tokens"], index["grammar_tokens"])
    conditions = (
        np.diff(keys) > 0,
        *(index[name] >= 0 for name in ("conversation", "turn", "label", "images", "shared", *VALUES)),
        *(index[name] >= 1 for name in ("prompt_tokens", "output_tokens")),
        *((end == _NONE) | (end == 0) | (end >= index["output_tokens"]) for end in ends),
        (index["fit_tokens"] == _NONE) | (index["fit_tokens"] >= 1),
        (index["positions"] == 0) | (index["positions"] == 3 * index["prompt_tokens"].astype(np.int64)),
        index["label"] < label_count,
        index["parent"] == parents,
        shared <= np.minimum(slots, slots[parents]),
        (shared == 0) | (shared[parents] < shared),
    )
    return all(condition.all() for condition in conditions)
